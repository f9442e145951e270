"""A tensor's memory, whichever library made it."""

from typing import NamedTuple


class Array(NamedTuple):
    address: int  # of element 0
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: str  # by torch's name, such as "bfloat16"
    item_bytes: int
    place: str  # "cpu", "cuda:0", "npu:1"
    writable: bool
    owner: object  # keeps the memory alive
