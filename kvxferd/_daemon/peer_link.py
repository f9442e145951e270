"""What both ends of a link between two daemons do: watch the other, and end the link once."""

from kvxferd import _native
from kvxferd._core import messages
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.liveness import Liveness, Verdict
from kvxferd._daemon import logs
from kvxferd._daemon.channel import Channel
from kvxferd._daemon.node import Node


class PeerLink:
    """One control connection, and the lanes that carry the frames."""

    def __init__(self, node: Node, peer: str) -> None:
        self.id = next(node.ids)
        self.peer = peer
        self.transport: str | None = None  # known once the link is established
        self._node = node
        self._channel: Channel | None = None
        self._native: _native.Link | None = None
        self._liveness = Liveness(node.patience.stall_seconds)
        self._closed = False

    def tick(self, now: float) -> None:
        if self._channel is None:
            return
        verdict = self._liveness.check(now, self._is_needed())
        if verdict is Verdict.ASK:
            self._channel.send(messages.Ping())
        elif verdict is Verdict.SILENT:
            seconds = self._node.patience.stall_seconds
            self.break_off(Failure(Reason.STALLED, f"no answer for {seconds:g} s"))

    def lane_failed(self, failure: Failure) -> None:
        if self._channel is not None:
            self._channel.catch_up()  # its last messages may settle transfers, or give the reason
        self.break_off(failure)

    def finish(self) -> None:
        """Starts an orderly close."""
        if self._channel is not None:
            self._channel.finish()

    def break_off(self, failure: Failure) -> None:
        if self._closed:
            return
        self._closed = True
        log = logs.warning if self._is_needed() else logs.debug
        log("peer link ended", peer=self.peer, reason=failure.reason.value, detail=failure.detail)
        self._on_lost(Failure(failure.reason, f"peer {self.peer}: {failure.detail}"))
        if self._channel is not None:
            self._channel.send(messages.Goodbye(failure))
            self._channel.close()
        if self._native is not None:
            self._native.close()

    def _establish(self, channel: Channel, transport: str, checksums: bool) -> _native.Link:
        if transport == "shm":
            carriage = _native.Carriage.REFERENCE
        else:
            carriage = _native.Carriage.CHECKED if checksums else _native.Carriage.UNCHECKED
        self.transport = transport
        self._channel = channel
        self._native = _native.Link(self._node.hub, self.id, carriage, (channel.version or 0) >= 3)
        channel.on_message, channel.on_broken = self._hear, self.break_off
        return self._native

    def _hear(self, message: messages.Message) -> None:
        assert self._channel is not None
        self._liveness.heard()
        if isinstance(message, messages.Ping):
            self._channel.send(messages.Pong())
        elif isinstance(message, messages.Goodbye):
            self._channel.close()
            self.break_off(message.failure)
        elif not isinstance(message, messages.Pong):
            self._on_message(message)

    def _on_message(self, message: messages.Message) -> None:
        raise NotImplementedError

    def _on_lost(self, failure: Failure) -> None:
        raise NotImplementedError

    def _is_needed(self) -> bool:
        """Whether some transfer waits on this peer."""
        raise NotImplementedError
