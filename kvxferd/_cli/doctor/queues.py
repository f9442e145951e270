"""Checks the SysV queues: the kernel's limits, the keys, and signals that nobody reads."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kvxferd._cli.doctor import logind
from kvxferd._cli.doctor.findings import Finding, failure, fine, warning
from kvxferd._cli.output import place
from kvxferd._core.layout.rank import Rank
from kvxferd._core.protocol.overview import Details, RankStatus
from kvxferd._daemon.config.keys import Config
from kvxferd._daemon.ranks.queue_keys import queue_key, shown

_SIGNAL_BYTES = 6152  # as an engine's own code sends it
_UNREAD_SECONDS = 1.1  # the kernel notes a queue's last read in whole seconds
_SPARE_QUEUES_MIN = 16
_KEYS_SHOWN_MAX = 16


class _Queue(NamedTuple):
    key: int
    messages: int
    size: int
    sender: int  # its process, or 0 if that is in another PID namespace
    read_at: int
    owner: int


def examine(config: Config, details: Details | None) -> Iterator[Finding]:
    try:
        queues = _queues()
    except OSError as error:
        yield warning(f"cannot list them: {error}", "Use a kernel with CONFIG_SYSVIPC, and /proc.")
        return
    ranks = [rank for rank in details.ranks if rank.queue_key is not None] if details else []
    external = [rank for rank in ranks if rank.signals == "external"]
    owners = [queues[rank.queue_key].owner for rank in ranks if rank.queue_key in queues]
    problems = [
        *logind.examine(owners or [os.geteuid()]),
        *_limits(len(queues), needed=bool(external)),
        *_keys(config, ranks, queues),
        *(_stray(config, queue, external) for queue in _unread(queues, ranks)),
    ]
    yield from problems or [
        fine("the limits suffice, and no queue holds signals that nobody reads")
    ]


def _queues() -> dict[int, _Queue]:
    heading, *rows = map(str.split, Path("/proc/sysvipc/msg").read_text().splitlines())
    columns = [heading.index(name) for name in ("key", "qnum", "cbytes", "lspid", "rtime", "uid")]
    return {int(row[0]): _Queue(*(int(row[column]) for column in columns)) for row in rows}


def _limits(queues: int, needed: bool) -> Iterator[Finding]:
    """`needed`: whether some engine sends signals of the full size."""
    wanted = (
        ("msgmax", _SIGNAL_BYTES, 8192, "an engine's own signal does not fit a message"),
        ("msgmnb", _SIGNAL_BYTES, 16384, "an engine's own signal does not fit a queue"),
        (
            "msgmni",
            queues + _SPARE_QUEUES_MIN,
            32000,
            f"{queues} queues exist; each rank needs one",
        ),
    )
    for name, least, default, text in wanted:
        if (value := int(Path(f"/proc/sys/kernel/{name}").read_text())) < least:
            broken = value <= queues if name == "msgmni" else needed
            fix = f"Run `sysctl kernel.{name}={max(default, 2 * value)}`."
            yield (failure if broken else warning)(f"kernel.{name} is {value}: {text}", fix)


def _keys(config: Config, ranks: list[RankStatus], queues: dict[int, _Queue]) -> Iterator[Finding]:
    try:
        queue_key(config.queue, Rank(), None)
    except ValueError as error:
        yield warning(error, 'For engines with signals="external", set queue.path or queue.keys.')
    lost = [rank for rank in ranks if rank.queue_key not in queues]
    if lost and len(lost) == len(ranks):
        yield warning(
            "the daemon's queues are not here: they were removed, or it has another IPC namespace",
            "Run this in the daemon's namespace. If it is, restart the engines and stop whatever "
            "removes queues, such as ipcrm or RemoveIPC.",
        )
    elif lost:
        yield failure(
            f"queues were removed: {_listed(lost)}",
            "Restart those engines, and stop whatever removes queues, such as ipcrm or RemoveIPC.",
        )


def _unread(queues: dict[int, _Queue], ranks: list[RankStatus]) -> list[_Queue]:
    """Those that hold only signals, and that neither our daemon nor anything else reads."""
    ours = {rank.queue_key for rank in ranks}
    suspects = [
        queue
        for queue in queues.values()
        if queue.key not in ours and 0 < queue.size == queue.messages * _SIGNAL_BYTES
    ]
    if not suspects:
        return []
    time.sleep(_UNREAD_SECONDS)
    later = _queues()
    return [
        later[queue.key]
        for queue in suspects
        if queue.key in later
        and later[queue.key].read_at == queue.read_at
        and later[queue.key].messages >= queue.messages
    ]


def _stray(config: Config, queue: _Queue, external: list[RankStatus]) -> Finding:
    key = shown(queue.key)
    writer = f"process {queue.sender}" if queue.sender else "an engine"
    text = f"{writer} has written {queue.messages} layer signals to queue {key}, which nobody reads"
    leftover = f"If that engine is gone, run `ipcrm -Q {key}`."
    if not external:
        fix = f'Its ranks must call connect(signals="external"), or it will stall. {leftover}'
        return warning(text, fix)
    return failure(
        f"{text}; the daemon reads {_listed(external)}",
        f"Mount one volume at the engine's /opt and at {config.queue.path} (queue.path), and match "
        f"queue.scheme to the engine's version. Or put {key} in queue.keys. {leftover}",
    )


def _listed(ranks: list[RankStatus]) -> str:
    keys = [f"{shown(rank.queue_key or 0)} ({place(rank.rank)})" for rank in ranks]
    return ", ".join(keys[:_KEYS_SHOWN_MAX]) + " and more" * (len(keys) > _KEYS_SHOWN_MAX)
