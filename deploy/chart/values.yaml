# See docs/deployment.md. values-nvidia.yaml and values-ascend.yaml fill in vLLM for each vendor,
# values-sglang.yaml fills in SGLang, and values-tp8.yaml is an example for nodes with eight cards.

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

framework: vllm                 # or sglang; it decides the router's flags and the names of jobs
model: ""                       # the engine gets it as $MODEL, and its args as $(MODEL)
ipv6: false                     # whether a pod's first address is IPv6

# Mounted in the engines, if it has a source.
modelVolume:
  source: {}                    # as in a pod's volumes: {persistentVolumeClaim: {claimName: models}}
  mountPath: /models
  readOnly: true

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

# Fields of the engine's container. The vendors' files set `args` and `env`. The chart adds `options`
# and then `extraArgs` to the first, and `extraEnv` to the second.
engine:
  image: ""                     # built from deploy/Dockerfile.engine
  options: {}                   # flags by name, such as {max-model-len: 32768, enforce-eager: true}
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}
    seccompProfile: {type: RuntimeDefault}

# Fields of the pod's spec, such as nodeSelector, tolerations, imagePullSecrets and volumes. Unless
# you set terminationGracePeriodSeconds, it is the sum of leaveSeconds, the engine's
# --shutdown-timeout, the daemon's drain_timeout_seconds, and 10 to exit.
pod:
  automountServiceAccountToken: false
  securityContext:
    fsGroup: 7440               # lets the engine open the socket, and the sidecar read its secret
    fsGroupChangePolicy: OnRootMismatch

# A rollout stops a pod before it starts its successor, so that it needs no spare accelerator. It
# counts as failed after the role's `progressDeadlineSeconds`: by default what the two startup probes
# allow, and 600 more for the images. A role without `replicas` starts with one pod, and upgrades
# leave its number to you or to an autoscaler.
prefill:
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
decode:
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}

# How long a terminating pod's engine still takes requests. The router has to hear of the pod's end,
# and the requests that it has already given to a decode pod have to get through prefill.
leaveSeconds: 15

# vllm-router, the one endpoint for clients.
router:
  enabled: true
  replicas: 2                   # null leaves the number to an autoscaler
  # For callers from outside the cluster, also add their ipBlock to networkPolicy.routerFrom.
  service: {type: ClusterIP, port: 8000, annotations: {}}
  # Its flags by name. The chart sets the addresses, the connector and discovery.
  options:
    policy: power_of_two
    health-check-interval-secs: 2
    # While it waits for a new pod's /health, it hears of no other pod. Keep this below leaveSeconds.
    worker-startup-timeout-secs: 10
    worker-startup-check-interval: 1
  # Fields of its container and of its pod's spec. It also gets decode's imagePullSecrets, its
  # tolerations, and the kubernetes.io/arch of its nodeSelector.
  container:
    image: ""                   # decode's engine.image
    command: [vllm-router]
    resources:
      requests: {cpu: "1", memory: 512Mi}
    securityContext:
      runAsNonRoot: true
      runAsUser: 1000
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
      seccompProfile: {type: RuntimeDefault}
    startupProbe:
      httpGet: {path: /liveness, port: router}
      periodSeconds: 1
      timeoutSeconds: 3
      failureThreshold: 120
    readinessProbe:             # passes while it has a healthy pod of each role
      httpGet: {path: /readiness, port: router}
      periodSeconds: 2
      timeoutSeconds: 3
    livenessProbe:
      httpGet: {path: /liveness, port: router}
      timeoutSeconds: 3
    lifecycle:                  # it leaves the Service before it stops listening
      preStop: {exec: {command: [sleep, "10"]}}
  pod:
    terminationGracePeriodSeconds: 300  # it exits as soon as its last answer has ended

# The next three are for all pods. `prefill`, `decode` and `router` can each have their own as well.
podLabels: {}
podAnnotations: {}
disruptionBudget:
  enabled: true                 # with maxUnavailable: 1, unless you set that or minAvailable

enginePort: 8000                # the Services lead to it; the engine gets $ENGINE_HOST and $ENGINE_PORT
sharedMemory: 8Gi               # the limit of /dev/shm

# For an engine with signals="external": the path that it gives to ftok, such as /opt. The volume
# that is mounted there hides what the engine's image has at that path.
queueKeyPath: ""

networkPolicy:
  enabled: true
  # Decode pods may reach prefill's port for KV, and the router may reach the engines. These lists
  # say who else is admitted; an empty one admits nobody. `routerFrom` is the list for the router's
  # port, and is the same as engineFrom unless you set it.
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
  # The PodMonitor scrapes vLLM too. Its metrics share its API's port, so that opens to metricsFrom.
  engineMetrics: true
  labels: {}                    # on every object above, for your Prometheus's selectors
