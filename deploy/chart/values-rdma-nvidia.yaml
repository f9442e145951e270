# The direct path on NVIDIA GPUs, through NIXL, which vLLM's image has. Give it after
# values-nvidia.yaml. It has not run on such a node. See docs/direct.md.

config:
  direct:
    library: nixl
    allow_open_ports: true

engine:
  resources:
    # The name is the one that your RDMA device plugin advertises. With SR-IOV, ask for one for each
    # card, and add their networks to podAnnotations.
    limits: {rdma/rdma_shared_device_a: 1}
  # Registering memory needs the right to lock it, which Kubernetes gives only to root. So the pods
  # need a namespace with the `privileged` standard. If your container runtime has
  # LimitMEMLOCK=infinity, leave this map out.
  securityContext:
    runAsNonRoot: false
    runAsUser: 0
    capabilities: {add: [IPC_LOCK]}

networkPolicy:
  allPortsBetweenPods: true     # the library chooses its own. No policy applies to RDMA itself
