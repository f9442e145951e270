from kvxferd import _native
from kvxferd._daemon.transports.base import Abilities, Control, Endpoint, Transport


class TcpTransport(Transport):
    title = "TCP"
    abilities = Abilities(encrypts=True)

    def open_sending(self, control: Control, offer: str) -> Endpoint:
        return Endpoint(_native.TcpTransport())

    open_receiving = open_sending
