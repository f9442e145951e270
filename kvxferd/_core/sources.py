"""Which source addresses a daemon may dial. Sources may come from a request's body."""

import ipaddress
import re
from collections.abc import Sequence
from typing import NamedTuple

from kvxferd._core.address import Address
from kvxferd._core.checks import brief

_FORM = re.compile(r"(?:\[(?P<v6>[^]]+)\]|(?P<host>[^:]+))(?::(?P<port>\d{1,5}))?", re.ASCII)
_NAME = re.compile(r"(\*\.)?([\w-]{1,63}\.){0,126}[\w-]*[a-z][\w-]*", re.ASCII)


class SourceRule(NamedTuple):
    """A network admits only addresses, and a name only names: nothing is resolved to check it."""

    hosts: ipaddress.IPv4Network | ipaddress.IPv6Network | str
    port: int | None

    @classmethod
    def parse(cls, text: str) -> "SourceRule":
        bare_v6 = text.count(":") > 1 and "[" not in text
        match = _FORM.fullmatch(f"[{text}]" if bare_v6 else text.lower())
        try:
            if match is None or not 0 < int(match["port"] or 1) <= 65535:
                raise ValueError
            hosts, port = match["v6"] or match["host"], match["port"] and int(match["port"])
            return cls(
                hosts if _NAME.fullmatch(hosts) else ipaddress.ip_network(hosts), port or None
            )
        except ValueError:
            raise ValueError(
                f"{brief(text)} will not do; give a network, address or name, with a port or "
                f'without, such as 10.0.0.0/16:7440, "[fd00::/8]:7440" or "*.prefill.svc"'
            ) from None

    def admits(self, source: Address) -> bool:
        if self.port not in (None, source.port):
            return False
        if isinstance(self.hosts, str):
            wildcard = self.hosts.startswith("*")
            return source.host.endswith(self.hosts[1:]) if wildcard else source.host == self.hosts
        try:
            return ipaddress.ip_address(source.host) in self.hosts
        except ValueError:
            return False


def is_allowed(source: str, rules: Sequence[SourceRule]) -> bool:
    """Without rules, any is."""
    return not rules or any(rule.admits(Address.parse_dialable(source)) for rule in rules)
