# yaml-language-server: $schema=schema.json
# kvxferd on a prefill node: kvxferd serve --config configs/prefill.yaml
#
# As it stands, this runs beside configs/decode.yaml on one machine, without root.
# Every key has a default; docs/configuration.md lists them all.

# Engines on this node pass this path to kvxferd.connect(). Under systemd or Kubernetes, use the
# default, /run/kvxferd/kvxferd.sock.
socket: /tmp/kvxferd-prefill.sock
socket_mode: 0660               # socket_group names the group; by default it is the daemon's

# Decode daemons dial this port. To serve other machines:
#   listen: 0.0.0.0:7440
#   advertise: 10.0.0.1:7440
listen: 127.0.0.1:7440

# Any address but loopback needs a secret or TLS, on decode nodes too; see docs/security.md.
# auth:
#   secret_file: /etc/kvxferd/secret      # or, to encrypt as well:
#   tls_cert_file: /etc/kvxferd/tls.crt
#   tls_key_file: /etc/kvxferd/tls.key
#   tls_ca_file: /etc/kvxferd/ca.crt

transport: auto                 # shared memory to daemons on this host, TCP to the others
send_rate_bytes_per_second: 0   # a cap such as 2GiB leaves room on a shared link; 0 is no cap

stall_timeout_seconds: 30       # bytes are ready and do not move
wait_timeout_seconds: 300       # decode has not called, or the engine has not computed

# Prefixes that engines save, shared by this node's ranks. The daemon takes all of it at start.
pool:
  host_bytes: 256MiB            # 0 turns it off

# For engines that keep KV in their own tensors. Each rank pins one ring.
staging:
  ring_bytes: 64MiB
  shared_bytes: 0               # more, which an engine's DP ranks borrow by need; 0 turns it off

# How DP ranks share gate windows, staging memory and links; see docs/dp.md.
dp:
  sizing: auto                  # auto | equal

# Within a step, gated copies run only during attention; see docs/gate.md.
gate:
  loads: true
  saves: true
  sends: false                  # true where KV and collectives share a link
  window_bytes: 0               # what that link carries in one layer's attention; 0 is no limit
  prefetch_layers: 2
  deadline_seconds: 0.25

# Only for engines that write to the signal queue themselves (signals="external").
queue:
  path: /opt/                   # must be the same directory for the engine and the daemon
  scheme: ftok                  # ftok | custom | custom_shift; see docs/signals.md

metrics:
  listen: 127.0.0.1:9440        # /metrics, /healthz, /readyz

log:
  format: text                  # text | json
