"""Runs vLLM's own slot mapping kernel, with numpy in place of Triton."""

import types

import numpy as np
from vllm.v1.worker.gpu import block_table


class _Pointer:
    def __init__(self, values, offset=0):
        self.values, self.offset = np.asarray(values), offset

    def __add__(self, offset):
        return _Pointer(self.values, self.offset + offset)


def _load(pointer, mask=True, other=0):
    if mask is True:
        return pointer.values[pointer.offset]
    return np.where(mask, pointer.values[np.where(mask, pointer.offset, 0)], other)


def _store(pointer, values, mask):
    pointer.values[pointer.offset[mask]] = values[mask]


_LANGUAGE = types.SimpleNamespace(
    program_id=lambda _: 0,
    num_programs=lambda _: 2,
    load=_load,
    store=_store,
    arange=np.arange,
    where=np.where,
    int32=None,
)
_kernel = types.FunctionType(
    block_table._compute_slot_mappings_kernel.__code__,
    {"tl": _LANGUAGE, "_load_ptr": lambda pointer, _: pointer},
)


def slots_of(positions, table, group, parallel, rank):
    """For one request in one cache group. It is -1 where another rank holds the token."""
    slots, ranks = np.empty(len(positions), np.int64), parallel.decode_context_parallel_size
    inputs = [0], [0, len(slots)], positions, table, [0], [group.block_size], [True]
    pointers = map(_Pointer, (*inputs, [group.dcp_sharded], slots))
    constants = ranks, parallel.cp_kv_cache_interleave_size, -1, 1024
    _kernel(len(slots), *pointers, 0, rank % ranks, *constants)
    return slots
