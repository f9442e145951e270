"""The DP groups: for each data-parallel engine, its ranks on this node. See
native/dp/dp_group.h."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from kvxferd import _native
from kvxferd._core.layout.sizing import token_bytes
from kvxferd._daemon.config.keys import Config
from kvxferd._daemon.ranks.attached_rank import AttachedRank
from kvxferd._daemon.runtime import logs
from kvxferd._daemon.runtime.tasks import Tasks, in_thread
from kvxferd._memory import fill, new_unfilled
from kvxferd._wire import explain

_Key = tuple[str, str, int, bool]
_WHAT = "shared staging"


@dataclass(eq=False)
class _DpGroup:
    native: _native.DpGroup
    shared_staging_fd: int | None
    members: int = 0
    filled: bool = False
    waiting: list[Callable[[int | None], None]] = field(default_factory=list)  # for that


class DpGroups:
    def __init__(self, config: Config, data_plane: _native.DataPlane) -> None:
        self._config = config
        self._data_plane = data_plane
        self._filling = Tasks()
        self._dp_groups: dict[_Key, _DpGroup] = {}

    def join(self, attached: AttachedRank) -> int | None:
        """Returns the descriptor of the shared staging, if the rank can use them. It stays ours."""
        rank_desc = attached.rank_desc
        if rank_desc.rank.dp_size == 1:
            return None
        key = _key(attached)
        dp_group = self._dp_groups[key] = self._dp_groups.get(key) or self._form(attached.staged)
        dp_group.members += 1
        attached.scheduler.join(
            dp_group.native, rank_desc.rank.dp, token_bytes(rank_desc) // rank_desc.layer_count
        )
        return dp_group.shared_staging_fd

    def lend(self, attached: AttachedRank, take: Callable[[int | None], None]) -> None:
        """Gives `take` that descriptor once the shared staging have their pages, or None."""
        dp_group = self._dp_groups[_key(attached)]
        if dp_group.filled:
            take(dp_group.shared_staging_fd)
            return
        dp_group.waiting.append(take)
        if len(dp_group.waiting) == 1:
            self._filling.start(self._fill(dp_group))

    def leave(self, attached: AttachedRank) -> None:
        if attached.rank_desc.rank.dp_size == 1:
            return
        dp_group = self._dp_groups[_key(attached)]
        dp_group.members -= 1
        if not dp_group.members:
            del self._dp_groups[_key(attached)]
            if not dp_group.waiting:
                self._drop_shared_staging(dp_group)

    def tick(self) -> None:
        for dp_group in self._dp_groups.values():
            dp_group.native.reclaim(self._data_plane)

    async def _fill(self, dp_group: _DpGroup) -> None:
        assert dp_group.shared_staging_fd is not None
        try:
            await in_thread(partial(fill, _WHAT, dp_group.shared_staging_fd))
        except (MemoryError, OSError, RuntimeError) as error:
            _warn(error)
            self._drop_shared_staging(dp_group)
        if not dp_group.members:
            self._drop_shared_staging(dp_group)
        dp_group.filled = True
        while dp_group.waiting:
            dp_group.waiting.pop(0)(dp_group.shared_staging_fd)

    def _drop_shared_staging(self, dp_group: _DpGroup) -> None:
        """The mapping goes last, since that frees the pages away from the event loop."""
        if dp_group.shared_staging_fd is not None:
            os.close(dp_group.shared_staging_fd)
            dp_group.shared_staging_fd = None
            dp_group.native.drop_shared_staging(self._data_plane)

    def _form(self, staged: bool) -> _DpGroup:
        equal, size = self._config.dp.sizing == "equal", self._config.staging.shared_bytes
        if staged and size:
            try:
                fd, ring = _new_shared_staging(size)
            except (MemoryError, OSError, RuntimeError) as error:
                _warn(error)
            else:
                return _DpGroup(_native.DpGroup(equal, ring), fd)
        return _DpGroup(_native.DpGroup(equal, None), None)


def _warn(error: Exception) -> None:
    detail = explain(error) if isinstance(error, OSError) else error
    logs.warning("an engine goes without staging.shared_bytes", detail=detail)


def _key(attached: AttachedRank) -> _Key:
    """Another user must not see the shared staging, and mapped ranks have no use for them."""
    return attached.rank_desc.model, attached.rank_desc.name, attached.uid, attached.staged


def _new_shared_staging(size: int) -> tuple[int, _native.Ring]:
    use = _native.RingUse.SHARED_STAGING
    fd = new_unfilled(_WHAT, _native.ring_file_bytes(size, use))
    try:
        return fd, _native.Ring(fd, size, use)
    except BaseException:
        os.close(fd)
        raise
