"""The crews: for each data-parallel engine, its ranks on this node. See native/dp/crew.h."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from kvxferd import _native
from kvxferd._core.sizing import token_bytes
from kvxferd._daemon import logs
from kvxferd._daemon.config import Config
from kvxferd._daemon.resident import Resident
from kvxferd._daemon.tasks import Tasks, in_thread
from kvxferd._memory import fill, new_unfilled
from kvxferd._wire import explain

_Key = tuple[str, str, int, bool]
_WHAT = "shared staging"


@dataclass(eq=False)
class _Crew:
    native: _native.Crew
    commons_fd: int | None
    members: int = 0
    filled: bool = False
    waiting: list[Callable[[int | None], None]] = field(default_factory=list)  # for that


class Crews:
    def __init__(self, config: Config, hub: _native.Hub) -> None:
        self._config = config
        self._hub = hub
        self._filling = Tasks()
        self._crews: dict[_Key, _Crew] = {}

    def join(self, resident: Resident) -> int | None:
        """Returns the descriptor of the commons, if the rank can use them. It stays ours."""
        party = resident.party
        if party.rank.dp_size == 1:
            return None
        key = _key(resident)
        crew = self._crews[key] = self._crews.get(key) or self._form(resident.staged)
        crew.members += 1
        resident.scheduler.join(crew.native, party.rank.dp, token_bytes(party) // party.layer_count)
        return crew.commons_fd

    def lend(self, resident: Resident, take: Callable[[int | None], None]) -> None:
        """Gives `take` that descriptor once the commons have their pages, or None."""
        crew = self._crews[_key(resident)]
        if crew.filled:
            take(crew.commons_fd)
            return
        crew.waiting.append(take)
        if len(crew.waiting) == 1:
            self._filling.start(self._fill(crew))

    def leave(self, resident: Resident) -> None:
        if resident.party.rank.dp_size == 1:
            return
        crew = self._crews[_key(resident)]
        crew.members -= 1
        if not crew.members:
            del self._crews[_key(resident)]
            if not crew.waiting:
                self._drop_commons(crew)

    def tick(self) -> None:
        for crew in self._crews.values():
            crew.native.reclaim(self._hub)

    async def _fill(self, crew: _Crew) -> None:
        assert crew.commons_fd is not None
        try:
            await in_thread(partial(fill, _WHAT, crew.commons_fd))
        except (MemoryError, OSError, RuntimeError) as error:
            _warn(error)
            self._drop_commons(crew)
        if not crew.members:
            self._drop_commons(crew)
        crew.filled = True
        while crew.waiting:
            crew.waiting.pop(0)(crew.commons_fd)

    def _drop_commons(self, crew: _Crew) -> None:
        """The mapping goes last, since that frees the pages away from the event loop."""
        if crew.commons_fd is not None:
            os.close(crew.commons_fd)
            crew.commons_fd = None
            crew.native.drop_commons(self._hub)

    def _form(self, staged: bool) -> _Crew:
        equal, size = self._config.dp.sizing == "equal", self._config.staging.shared_bytes
        if staged and size:
            try:
                fd, ring = _new_commons(size)
            except (MemoryError, OSError, RuntimeError) as error:
                _warn(error)
            else:
                return _Crew(_native.Crew(equal, ring), fd)
        return _Crew(_native.Crew(equal, None), None)


def _warn(error: Exception) -> None:
    detail = explain(error) if isinstance(error, OSError) else error
    logs.warning("an engine goes without staging.shared_bytes", detail=detail)


def _key(resident: Resident) -> _Key:
    """Another user must not see the commons, and mapped ranks have no use for them."""
    return resident.party.model, resident.party.name, resident.uid, resident.staged


def _new_commons(size: int) -> tuple[int, _native.Ring]:
    use = _native.RingUse.COMMONS
    fd = new_unfilled(_WHAT, _native.ring_file_bytes(size, use))
    try:
        return fd, _native.Ring(fd, size, use)
    except BaseException:
        os.close(fd)
        raise
