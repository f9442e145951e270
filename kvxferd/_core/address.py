"""`host:port`, with IPv6 hosts in brackets."""

import ipaddress
import re
from typing import Any, NamedTuple

from kvxferd._core.checks import brief

_FORM = re.compile(
    r"(?:\[(?P<v6>[0-9A-Fa-f:.]{2,45}(?:%[\w.-]{1,15})?)\]|(?P<name>\w[\w.-]{0,252}))"
    r":(?P<port>\d{1,5})",
    re.ASCII,
)

DEFAULT_SOCKET = "/run/kvxferd/kvxferd.sock"


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: Any) -> "Address":
        match = _FORM.fullmatch(text) if isinstance(text, str) else None
        if match is None or int(match["port"]) > 65535:
            raise ValueError(
                f"{brief(text)} is not an address: write host:port, such as 10.0.0.1:7440 or "
                f"[::1]:7440, with a port up to 65535"
            )
        if match["v6"]:
            return cls(str(ipaddress.IPv6Address(match["v6"])), int(match["port"]))
        return cls(match["name"].lower(), int(match["port"]))

    @classmethod
    def parse_dialable(cls, text: Any) -> "Address":
        address = cls.parse(text)
        if address.is_wildcard or address.port == 0:
            raise ValueError(f"{address} cannot be dialled: name one host and one port")
        return address

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"
