"""The crews: for each data-parallel engine, its ranks on this node. See native/dp/crew.h."""

import os
from dataclasses import dataclass

from kvxferd import _native
from kvxferd._core.sizing import token_bytes
from kvxferd._daemon import logs
from kvxferd._daemon.config import Config
from kvxferd._daemon.resident import Resident
from kvxferd._memory import new_shared


@dataclass(eq=False)
class _Crew:
    native: _native.Crew
    commons_fd: int | None
    members: int = 0


class Crews:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._crews: dict[tuple[str, str], _Crew] = {}

    def join(self, resident: Resident) -> int | None:
        """Returns the descriptor of the commons, if the rank can use them. It stays ours."""
        party = resident.party
        if party.rank.dp_size == 1:
            return None
        key = party.model, party.name
        crew = self._crews[key] = self._crews.get(key) or self._form(resident.staged)
        crew.members += 1
        resident.scheduler.join(crew.native, party.rank.dp, token_bytes(party) // party.layer_count)
        return crew.commons_fd if resident.staged else None

    def leave(self, resident: Resident) -> None:
        party = resident.party
        if party.rank.dp_size == 1:
            return
        crew = self._crews[party.model, party.name]
        crew.members -= 1
        if not crew.members:
            del self._crews[party.model, party.name]
            if crew.commons_fd is not None:
                os.close(crew.commons_fd)

    def _form(self, staged: bool) -> _Crew:
        equal, size = self._config.dp.sizing == "equal", self._config.staging.shared_bytes
        if staged and size:
            use = _native.RingUse.COMMONS
            try:
                fd, _ = new_shared("shared staging", _native.ring_file_bytes(size, use))
            except MemoryError as error:
                logs.warning("an engine goes without staging.shared_bytes", detail=error)
            else:
                return _Crew(_native.Crew(equal, _native.Ring(fd, size, use)), fd)
        return _Crew(_native.Crew(equal, None), None)
