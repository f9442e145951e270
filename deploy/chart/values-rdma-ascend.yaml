# The direct path on Ascend NPUs, through Mooncake's Ascend transport, which vllm-ascend's image has.
# Give it after values-ascend.yaml. It has not run on such a node. See docs/direct.md.

config:
  direct:
    library: mooncake
    allow_open_ports: true

# Each NPU has its own RoCE port, which comes with the card. So there is no other resource to ask for.
engine:
  volumeMounts:
    - {name: home, mountPath: /home/engine}
    - {name: hccn, mountPath: /etc/hccn.conf, readOnly: true}
  # Registering memory needs the right to lock it, which Kubernetes gives only to root. With that and
  # the host's file, the pods need a namespace with the `privileged` standard.
  securityContext:
    runAsNonRoot: false
    runAsUser: 0
    capabilities: {add: [IPC_LOCK]}

pod:
  volumes:
    - {name: home, emptyDir: {}}
    - {name: hccn, hostPath: {path: /etc/hccn.conf, type: File}}  # the addresses of those ports

networkPolicy:
  allPortsBetweenPods: true     # the library chooses its own. No policy applies to RDMA itself
