# See docs/deployment.md. values-nvidia.yaml and values-ascend.yaml fill in vLLM for each vendor.

# The sidecar's image, built from deploy/Dockerfile and pushed to your registry.
image:
  repository: kvxferd
  tag: ""                       # the chart's appVersion
  pullPolicy: IfNotPresent

auth:
  # A Secret with the key `secret`. Without one, the chart makes a random secret and keeps it across
  # upgrades. That needs a cluster to look at, so name one if you deploy from `helm template`.
  existingSecret: ""
  # Mutual TLS in place of a shared secret. existingSecret then has tls.crt, tls.key and ca.crt.
  tls: false

model: ""                       # the engine gets it as $MODEL, and its args as $(MODEL)
ipv6: false                     # whether a pod's first address is IPv6

# The next four are for both roles. A role's own `config`, `sidecar`, `engine` and `pod` are merged
# over them: maps key by key, while a list replaces a list.

# Keys of docs/configuration.md. The chart sets the socket, the addresses and queue.path.
config:
  log:
    format: json

# Fields of the sidecar's container. Add pool.host_bytes and staging.shared_bytes to its memory.
sidecar:
  resources:
    requests: {cpu: "2", memory: 512Mi}
    limits: {memory: 512Mi}
  securityContext:
    runAsNonRoot: true
    runAsUser: 7440
    runAsGroup: 7440
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
    seccompProfile: {type: RuntimeDefault}
  startupProbe:                 # it takes every page of the prefix pool first
    httpGet: {path: /readyz, port: kvxferd-metrics}
    periodSeconds: 1
    timeoutSeconds: 3
    failureThreshold: 600
  readinessProbe:
    httpGet: {path: /readyz, port: kvxferd-metrics}
    periodSeconds: 5
    timeoutSeconds: 3
  livenessProbe:
    httpGet: {path: /healthz, port: kvxferd-metrics}
    periodSeconds: 5
    timeoutSeconds: 3

# Fields of the engine's container. Its image needs the kvxferd package. `extraArgs` and `extraEnv`
# are added after `args` and `env`, which the vendors' files set.
engine:
  image: ""
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}
    seccompProfile: {type: RuntimeDefault}

# Fields of the pod's spec, such as nodeSelector, tolerations, imagePullSecrets and volumes.
pod:
  automountServiceAccountToken: false
  # The engine's --shutdown-timeout, then the daemon's drain_timeout_seconds, and 10 to exit.
  terminationGracePeriodSeconds: 60
  securityContext:
    fsGroup: 7440               # lets the engine open the socket, and the sidecar read its secret
    fsGroupChangePolicy: OnRootMismatch

# A rollout stops a pod before it starts its successor, so that it needs no spare accelerator. It
# counts as failed after the role's `progressDeadlineSeconds`: by default what the two startup probes
# allow, and 600 more for the images.
prefill:
  replicas: 1
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
decode:
  replicas: 1
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}

enginePort: 8000                # the Services lead to it; the engine gets $ENGINE_HOST and $ENGINE_PORT
sharedMemory: 8Gi               # the limit of /dev/shm

# For an engine with signals="external": the path that it gives to ftok, such as /opt. The volume
# that is mounted there hides what the engine's image has at that path.
queueKeyPath: ""

networkPolicy:
  enabled: true
  # Decode pods may reach prefill's port for KV. These lists say who may reach the other ports; an
  # empty one admits nobody.
  engineFrom:
    - podSelector: {}
  metricsFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # Opens all ports between the release's pods, for Mooncake or an engine that spans pods.
  allPortsBetweenPods: false

monitoring:
  podMonitor: false             # these two need the Prometheus Operator
  alerts: false
  dashboard: false              # a ConfigMap that Grafana's dashboard sidecar picks up
  labels: {}                    # on all three, for your Prometheus's selectors
