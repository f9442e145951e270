"""Makes a rank's sends and saves wait for the loads that are filling their blocks."""

from collections import OrderedDict
from collections.abc import Callable

from kvxferd import _native
from kvxferd._core.errors import Failure, failed_load

# Ends a reader. It does nothing if that has ended, or is on another attempt by now.
FailReader = Callable[[Failure], None]


class Loads:
    """One rank's loads, by the handles under which its client names them."""

    def __init__(self) -> None:
        self._open: dict[int, tuple[_native.Inbound, list[FailReader]]] = {}
        # A client names a load until it has read of its end, and till then the load has a control
        # entry.
        self._failed: OrderedDict[int, Failure] = OrderedDict()

    def opened(self, handle: int, stream: _native.Inbound) -> None:
        self._open[handle] = stream, []

    def precede(self, handle: int, reader: _native.Outbound, fail: FailReader) -> None:
        if handle in self._open:
            stream, readers = self._open[handle]
            stream.precede(reader)
            readers.append(fail)
        elif handle in self._failed:
            fail(self._failed[handle])

    def ended(self, handle: int, failure: Failure | None) -> None:
        _, readers = self._open.pop(handle, (None, []))
        if failure is None:
            return
        self._failed[handle] = failure = failed_load(failure)
        if len(self._failed) > _native.CONTROL_ENTRY_COUNT:
            self._failed.popitem(last=False)
        for fail in readers:
            fail(failure)
