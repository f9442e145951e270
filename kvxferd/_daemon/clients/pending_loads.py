"""A send or save of blocks that a load is still filling waits for each layer, and fails with it.

The client knows the block tables, so it finds each such pair and names it in the later of the two
calls: `loads` in a send, extend or save, and `readers` in a load. The daemon then has the load's
stream hold back each layer of the reader's until it has filled that layer.

A layer's signal can overtake a load's message. So the client first counts the load in each reader's
control entry, which stops that reader until the daemon has counted the load off again.
"""

from collections import OrderedDict

from kvxferd import _native
from kvxferd._core.errors import Failure, failed_load
from kvxferd._core.protocol import client
from kvxferd._daemon.ranks.attached_rank import AttachedRank

_Reader = tuple[int, _native.Outbound]  # its handle, and the attempt that waits


class PendingLoads:
    """One rank's loads, by handle."""

    def __init__(self, attached: AttachedRank) -> None:
        self._attached = attached
        self._open: dict[int, tuple[_native.Inbound, list[_Reader]]] = {}
        # A client names a load until it has read of its end. Until then the load takes a control
        # entry, so no more than that many failures matter.
        self._failed: OrderedDict[int, Failure] = OrderedDict()

    def add(self, call: client.Load, stream: _native.Inbound | None) -> None:
        """A load without a stream has failed already."""
        if stream is not None:
            self._open[call.handle] = stream, []
        for reader in call.readers:
            self.hold_back(reader, [call.handle])
            if attempt := self._attached.outbound.find(reader):
                attempt.hear_of_load()

    def hold_back(self, reader: int, loads: list[int]) -> None:
        for load in loads if self._attached.outbound.find(reader) else ():
            if load in self._failed:
                self._attached.cancel(reader, self._failed[load])
            elif load in self._open and (attempt := self._attached.outbound.find(reader)):
                stream, readers = self._open[load]
                stream.precede(attempt)
                readers.append((reader, attempt))

    def end(self, load: int, failure: Failure | None) -> None:
        _, readers = self._open.pop(load, (None, []))
        if failure is None:
            return
        self._failed[load] = failure = failed_load(failure)
        if len(self._failed) > _native.CONTROL_ENTRY_COUNT:
            self._failed.popitem(last=False)
        for reader, attempt in readers:
            if self._attached.outbound.find(reader) is attempt:  # and not one that has restarted
                self._attached.cancel(reader, failure)
