"""Starts the transports that the config allows, and picks one for a link that a peer opens."""

import contextlib
import pkgutil
import socket
from collections.abc import Mapping

from kvxferd._daemon.config.transports import DIRECT, TRANSPORTS
from kvxferd._daemon.runtime import logs, sockets
from kvxferd._daemon.runtime.errors import StartError
from kvxferd._daemon.runtime.helper import Helper
from kvxferd._daemon.transports.base import Resources, Transport, UnavailableError


class Transports:
    def __init__(self, resources: Resources) -> None:
        """Raises StartError."""
        config = resources.config
        kinds: dict[str, type[Transport]] = {
            name: pkgutil.resolve_name(path) for name, path in TRANSPORTS.items()
        }
        self.wanted = config.transport
        first = next(iter(kinds))
        self.common = kinds.pop(first)(first, resources)  # the one that every daemon has
        self.preferred: list[Transport] = []  # the others that are on, the best first
        self.why_off: list[str] = []  # for each that `auto` has left off
        self._started: list[Transport] = []
        for name, kind in kinds.items():
            if not self.allows(name):
                continue
            why = kind.why_not_automatic(config) if self.wanted == "auto" else None
            private = kind.abilities.encrypts or kind.abilities.same_host_only
            if why or (config.auth.tls_cert_file and not private):
                self._leave_off(kind.title, why or "it does not encrypt")
            else:
                self.preferred.append(kind(name, resources))
        self.preferred.sort(
            key=lambda t: (not t.abilities.same_host_only, not t.abilities.one_sided)
        )
        if config.direct.library != "none":
            name, path = DIRECT
            self.preferred.insert(0, pkgutil.resolve_name(path)(name, resources))

    def allows(self, name: str) -> bool:
        return self.wanted in ("auto", name) or name == DIRECT[0]

    async def start(self, stack: contextlib.AsyncExitStack) -> None:
        """Raises StartError."""
        for transport in (self.common, *self.preferred):
            try:
                await transport.start()
            except UnavailableError as error:
                self._leave_off(transport.title, str(error))
                self.preferred.remove(transport)
                logs.warning(f"going on without {transport.title}", detail=error)
            else:
                stack.push_async_callback(transport.close)
                self._started.append(transport)

    def _leave_off(self, title: str, why: str) -> None:
        if self.wanted != "auto":
            raise StartError(f"transport is {self.wanted}, but {why}") from None
        self.why_off.append(f"{title} is off here: {why}")

    def tick(self) -> None:
        for transport in self._started:
            transport.tick()

    def route_failed(self, id: int, detail: str) -> None:
        for transport in self._started:
            transport.route_failed(id, detail)

    def routes(self) -> list[bool]:
        return [on for transport in self._started for on in transport.routes()]

    def note_refusal(self, transport: Transport, peer: str, why: str) -> None:
        """Going without most transports is no news. An operator has asked for this one."""
        if transport.abilities.device_memory:
            logs.warning("transfers with a peer are staged", peer=peer, because=why)

    def helpers(self) -> dict[str, Helper]:
        return {label: helper for t in self._started for label, helper in t.helpers.items()}

    def local_addresses(self) -> list[str]:
        """The Unix sockets at which this daemon takes links, besides its port."""
        return [t.local_address(t.offer) for t in self.preferred if t.abilities.same_host_only]

    def offers(self) -> dict[str, str]:
        """For a hello."""
        return {t.name: t.offer for t in self.preferred if not t.abilities.same_host_only}

    def pick(self, sock: socket.socket, offers: Mapping[str, str]) -> Transport:
        """For a hello with these offers. Raises ProtocolError."""
        for transport in self.preferred:
            if transport.accepts(sock, offers.get(transport.name, "")):
                return transport
            if sock.family != socket.AF_UNIX and (why := transport.objection("")):
                self.note_refusal(transport, sockets.peer_name(sock), why)
        return self.common

    def answers(self, picked: Transport) -> dict[str, str]:
        """For a welcome. Only the receiver can find out whether it is on this host."""
        return {
            t.name: t.offer if t is picked or t.abilities.same_host_only else ""
            for t in self.preferred
        }
