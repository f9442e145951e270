"""The SysV key under which an engine's own code looks for a rank's queue."""

import os

from kvxferd._core.layout.rank import Rank
from kvxferd._daemon.config.keys import QueueConfig

_BASE_ID = 1024


def queue_key(config: QueueConfig, rank: Rank, explicit: int | None) -> int:
    """Returns a signed key_t. Raises ValueError if the config cannot give this rank one."""
    index = local_index(config, rank)
    if explicit is not None:
        key = explicit
    elif config.keys:
        key = _entry(config.keys, index, "queue.keys", "node-local rank")
    else:
        key = _scheme_key(config, index // rank.tp_size, index)
    key &= 0xFFFFFFFF
    if key == 0:
        raise ValueError("the queue key is 0, which means a private queue; choose another")
    return key - (1 << 32) if key >> 31 else key


def local_index(config: QueueConfig, rank: Rank) -> int:
    """The rank's number on its node."""
    local_dp = rank.dp % config.dp_ranks_per_node if config.dp_ranks_per_node else rank.dp
    return local_dp * rank.tp_size + rank.tp


def shown(key: int) -> str:
    """As `ipcs -q` prints it."""
    return f"0x{key & 0xFFFFFFFF:08x}"


def _scheme_key(config: QueueConfig, local_dp: int, index: int) -> int:
    try:
        status = os.stat(config.path)
    except OSError as error:
        raise ValueError(
            f"queue.path {config.path} gives no key ({error.strerror}): create it or pass queue_key"
        ) from None
    id = _scheme_id(config, local_dp, index)
    if config.scheme.startswith("ftok"):
        return (id & 0xFF) << 24 | (status.st_dev & 0xFF) << 16 | status.st_ino & 0xFFFF
    return (status.st_dev & 0x0F) << 28 | (status.st_ino & 0xFF) << 20 | id & 0xFFFFF


def _scheme_id(config: QueueConfig, local_dp: int, index: int) -> int:
    if config.scheme == "ftok_device":
        device = config.devices[index % len(config.devices)] if config.devices else index
        return _BASE_ID + 1000 * device + index
    if not config.scheme.endswith("_shift"):
        return _BASE_ID + index
    base = _BASE_ID
    if config.base_ids:
        base = _entry(config.base_ids, local_dp, "queue.base_ids", "node-local DP rank")
    return base << (4 + index)  # the rank is part of the shift count in the engine too


def _entry(values: tuple[int, ...], index: int, key: str, what: str) -> int:
    if index >= len(values):
        raise ValueError(f"{key} lists {len(values)} entries and has none for {what} {index}")
    return values[index]
