# SGLang on NVIDIA GPUs, behind sglang-router. It has not run on one. Set `model`, and set
# engine.image to deploy/Dockerfile.engine built on SGLang's image, with sglang-router.

framework: sglang

engine:
  command: [sglang, serve]
  args:
    - --model-path=$(MODEL)
    - --host=$(ENGINE_HOST)
    - --port=$(ENGINE_PORT)
    - --disaggregation-transfer-backend=kvxferd
    - --page-size=64
    - --enable-metrics
  env:
    - {name: HOME, value: /home/engine}
    - {name: USER, value: engine}
  resources:
    limits: {nvidia.com/gpu: 1}
  volumeMounts:
    - {name: home, mountPath: /home/engine}
  startupProbe:                 # /health would generate a token
    httpGet: {path: /ready, port: engine}
    periodSeconds: 10
    timeoutSeconds: 5
    failureThreshold: 180
  readinessProbe:
    httpGet: {path: /ready, port: engine}
    timeoutSeconds: 5

pod:
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  volumes:
    - {name: home, emptyDir: {}}

prefill:
  engine:
    options: {disaggregation-mode: prefill}
  podAnnotations:
    sglang.ai/bootstrap-port: "7440"  # the router gives decode the port of this pod's daemon

decode:
  engine:
    options: {disaggregation-mode: decode}

router:
  options:
    health-check-endpoint: /ready
  container:
    command: [python3, -m, sglang_router.launch_router]
