"""For each data-parallel engine, its ranks on this node. See native/ranks/dp_group.h."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from kvxferd import _native
from kvxferd._core.layout.rank_descriptor import token_bytes
from kvxferd._daemon.config.keys import Config
from kvxferd._daemon.ranks.attached_rank import AttachedRank
from kvxferd._daemon.runtime import logs
from kvxferd._daemon.runtime.tasks import Tasks, in_thread
from kvxferd._memory import fill, new_unfilled
from kvxferd._wire import explain

_WHAT = "shared staging"


@dataclass(eq=False)
class _Group:
    native: _native.DpGroup
    staging_fd: int | None  # of its shared staging
    members: int = 0
    filled: bool = False  # the shared staging has its pages
    waiting: list[Callable[[int | None], None]] = field(default_factory=list)  # for that


class DpGroups:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._filling = Tasks()
        self._groups: dict[tuple[str, str, int, bool], _Group] = {}

    def join(self, attached: AttachedRank) -> None:
        desc, key = attached.rank_desc, _key(attached)
        if desc.rank.dp_size > 1:
            group = self._groups[key] = self._groups.get(key) or self._form(attached.staged)
            group.members += 1
            attached.thread.join(group.native, desc.rank.dp, token_bytes(desc) // desc.layer_count)

    def share_staging(self, attached: AttachedRank, take: Callable[[int | None], None]) -> None:
        """Calls `take` with the descriptor of the rank's shared staging once that has its pages,
        or with None. The descriptor stays ours."""
        group = self._group_of(attached)
        if group is None or group.staging_fd is None or group.filled:
            take(group.staging_fd if group else None)
            return
        group.waiting.append(take)
        if len(group.waiting) == 1:
            self._filling.start(self._fill(group, group.staging_fd))

    def leave(self, attached: AttachedRank) -> None:
        if group := self._group_of(attached):
            group.members -= 1
            if not group.members:
                del self._groups[_key(attached)]
                if not group.waiting:
                    self._drop_staging(group)

    def tick(self) -> None:
        for group in self._groups.values():
            group.native.reclaim()

    def _group_of(self, attached: AttachedRank) -> _Group | None:
        return self._groups[_key(attached)] if attached.rank_desc.rank.dp_size > 1 else None

    async def _fill(self, group: _Group, fd: int) -> None:
        try:
            await in_thread(partial(fill, _WHAT, fd))
        except (MemoryError, OSError, RuntimeError) as error:
            _warn(error)
            self._drop_staging(group)
        if not group.members:
            self._drop_staging(group)
        group.filled = True
        while group.waiting:
            group.waiting.pop(0)(group.staging_fd)

    def _drop_staging(self, group: _Group) -> None:
        """The mapping goes last, since that frees the pages away from the event loop."""
        if group.staging_fd is not None:
            os.close(group.staging_fd)
            group.staging_fd = None
            group.native.drop_shared_staging()

    def _form(self, staged: bool) -> _Group:
        fd, ring = None, None
        if staged and (size := self._config.staging.shared_bytes):
            try:
                fd, ring = _new_shared_staging(size)
            except (MemoryError, OSError, RuntimeError) as error:
                _warn(error)
        dp = self._config.dp
        return _Group(_native.DpGroup(dp.sizing == "equal", ring, dp.across_nodes), fd)


def _warn(error: Exception) -> None:
    detail = explain(error) if isinstance(error, OSError) else error
    logs.warning("an engine goes without staging.shared_bytes", detail=detail)


def _key(attached: AttachedRank) -> tuple[str, str, int, bool]:
    """Another user must not see the shared staging, and mapped ranks have no use for it."""
    return attached.rank_desc.model, attached.rank_desc.name, attached.uid, attached.staged


def _new_shared_staging(size: int) -> tuple[int, _native.Ring]:
    use = _native.RingUse.SHARED_STAGING
    fd = new_unfilled(_WHAT, _native.ring_file_bytes(size, use))
    try:
        return fd, _native.Ring(fd, size, use)
    except BaseException:
        os.close(fd)
        raise
