# One engine on each 8-card node. Give it after values-nvidia.yaml. For values-ascend.yaml, change the
# resource's name below. It has not run on such a node, so the sizes are only a start.

model: /models/my-model
modelVolume:
  source:
    persistentVolumeClaim: {claimName: models}  # one that many nodes can read

sharedMemory: 32Gi

sidecar:
  resources:
    requests: {cpu: "8", memory: 2Gi}
    limits: {memory: 2Gi}

engine:
  options:
    served-model-name: my-model
    tensor-parallel-size: 8
    max-model-len: 32768
  resources:
    requests: {cpu: "32", memory: 256Gi}
    limits: {nvidia.com/gpu: 8}
  startupProbe:
    failureThreshold: 360       # an hour

prefill:
  replicas: 2
  engine:
    options:
      max-num-batched-tokens: 16384

decode:
  replicas: 2
  engine:
    options:
      max-num-seqs: 256
      shutdown-timeout: 120     # for long answers
