# yaml-language-server: $schema=schema.json
# kvxferd on a decode node: kvxferd serve --config configs/decode.yaml
#
# As it stands, this runs beside configs/prefill.yaml on one machine, without root.
# Every key has a default; docs/configuration.md lists them all.

# Engines on this node pass this path to kvxferd.connect().
socket: /tmp/kvxferd-decode.sock

# A daemon that only receives does the dialling, so this can stay on loopback in a cluster too.
listen: 127.0.0.1:7441

# The prefill nodes' secret, or a certificate from their authority; see docs/security.md.
# auth:
#   secret_file: /etc/kvxferd/secret

# Sources may come in a request's body. This lists those that the daemon may dial.
# allowed_sources: [10.8.0.0/16:7440]

transport: auto                 # shared memory from daemons on this host, TCP from the others
connections_per_peer: auto      # data connections to each prefill daemon
data_threads: auto              # both grow with the attached ranks
checksums: true                 # on if either side has it on

stall_timeout_seconds: 30       # the prefill daemon does not answer
wait_timeout_seconds: 300       # no KV has come for this long

metrics:
  listen: 127.0.0.1:9441        # /metrics, /healthz, /readyz

log:
  format: text                  # text | json
