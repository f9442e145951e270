"""The crews: for each data-parallel engine, its ranks on this node. See native/dp/crew.h."""

import os
from dataclasses import dataclass

from kvxferd import _native
from kvxferd._core.sizing import token_bytes
from kvxferd._daemon import logs
from kvxferd._daemon.config import Config
from kvxferd._daemon.resident import Resident
from kvxferd._memory import new_shared

_Key = tuple[str, str, int, bool]


@dataclass(eq=False)
class _Crew:
    native: _native.Crew
    commons_fd: int | None
    members: int = 0


class Crews:
    def __init__(self, config: Config) -> None:
        self._config = config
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

    def leave(self, resident: Resident) -> None:
        if resident.party.rank.dp_size == 1:
            return
        crew = self._crews[_key(resident)]
        crew.members -= 1
        if not crew.members:
            del self._crews[_key(resident)]
            if crew.commons_fd is not None:
                os.close(crew.commons_fd)

    def tick(self, hub: _native.Hub) -> None:
        for crew in self._crews.values():
            crew.native.reclaim(hub)

    def _form(self, staged: bool) -> _Crew:
        equal, size = self._config.dp.sizing == "equal", self._config.staging.shared_bytes
        if staged and size:
            try:
                fd, ring = _new_commons(size)
            except (MemoryError, OSError, RuntimeError) as error:
                logs.warning("an engine goes without staging.shared_bytes", detail=error)
            else:
                return _Crew(_native.Crew(equal, ring), fd)
        return _Crew(_native.Crew(equal, None), None)


def _key(resident: Resident) -> _Key:
    """Another user must not see the commons, and mapped ranks have no use for them."""
    return resident.party.model, resident.party.name, resident.uid, resident.staged


def _new_commons(size: int) -> tuple[int, _native.Ring]:
    use = _native.RingUse.COMMONS
    fd, _ = new_shared("shared staging", _native.ring_file_bytes(size, use))
    try:
        return fd, _native.Ring(fd, size, use)
    except BaseException:
        os.close(fd)
        raise
