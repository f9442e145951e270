# vLLM on Ascend NPUs, through the device plugin and Ascend Docker Runtime, which mounts the driver.
# It has not run on one. Set `model`, and set engine.image to deploy/Dockerfile.engine built on
# vllm-ascend's image. The resource's name depends on the chip.

# It has no `command`, so that the image's entry point can set up CANN.
engine:
  env:
    - {name: HOME, value: /home/engine}
    - {name: USER, value: engine}
  resources:
    limits: {huawei.com/Ascend910: 1}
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
  securityContext:
    supplementalGroups: [1000]  # the group that owns /dev/davinci* on your hosts
  volumes:
    - {name: home, emptyDir: {}}

prefill:
  engine:
    args:
      - vllm
      - serve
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
      - vllm
      - serve
      - $(MODEL)
      - --host=$(ENGINE_HOST)
      - --port=$(ENGINE_PORT)
      - --shutdown-timeout=30
      - --kv-transfer-config
      - >-
        {"kv_connector": "KvxferdConnector", "kv_connector_module_path": "kvxferd.engines.vllm",
        "kv_role": "kv_consumer", "kv_load_failure_policy": "recompute"}
