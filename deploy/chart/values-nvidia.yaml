# vLLM on NVIDIA GPUs, through the device plugin. It has not run on one. Set `model`, and set
# engine.image to deploy/Dockerfile.engine built on vllm/vllm-openai.

engine:
  command: [vllm, serve]
  env:
    - {name: HOME, value: /home/engine}
    - {name: USER, value: engine}
  resources:
    limits: {nvidia.com/gpu: 1}
  volumeMounts:
    - {name: home, mountPath: /home/engine}
  startupProbe:
    httpGet: {path: /health, port: engine}
    periodSeconds: 10
    timeoutSeconds: 5
    failureThreshold: 180
  readinessProbe:
    httpGet: {path: /health, port: engine}
    timeoutSeconds: 5           # a busy server can miss the default of 1

pod:
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  volumes:
    - {name: home, emptyDir: {}}

prefill:
  engine:
    args:
      - $(MODEL)
      - --host=$(ENGINE_HOST)
      - --port=$(ENGINE_PORT)
      - --shutdown-timeout=30
      - --kv-transfer-config
      - >-
        {"kv_connector": "KvxferdConnector", "kv_connector_module_path": "kvxferd.engines.vllm",
        "kv_role": "kv_producer"}

decode:
  engine:
    args:
      - $(MODEL)
      - --host=$(ENGINE_HOST)
      - --port=$(ENGINE_PORT)
      - --shutdown-timeout=30
      - --kv-transfer-config
      - >-
        {"kv_connector": "KvxferdConnector", "kv_connector_module_path": "kvxferd.engines.vllm",
        "kv_role": "kv_consumer", "kv_load_failure_policy": "recompute"}
