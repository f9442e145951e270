"""The registry of transports: the values of the key `transport`, and the class behind each."""

# The first needs no offer in the greeting, so it is the one that any two daemons have in common.
TRANSPORTS = {
    "tcp": "kvxferd._daemon.transports.tcp.transport:TcpTransport",
    "shm": "kvxferd._daemon.transports.shm.transport:ShmTransport",
    "mooncake": "kvxferd._daemon.transports.mooncake.transport:MooncakeTransport",
}
# This one is turned on by `direct.library`, and then comes before all others.
DIRECT = "direct", "kvxferd._daemon.transports.direct.transport:DirectTransport"


def names() -> tuple[str, ...]:
    return (*TRANSPORTS, DIRECT[0])
