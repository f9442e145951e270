"""Leads a model's attention over cached tokens to `ops.prefill_attention`.

A transformers Cache hands out K and V but never sees the query, and choosing another attention
function would change the model for all who share it. So the cache hands out tensors that are still
in their blocks. If they reach torch's attention with a plain causal mask, the operator runs in its
place. Any other use reads them from the blocks, and goes on as with any tensor.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from transformers import PreTrainedModel

from kvxferd import ops

_Pair = tuple[torch.Tensor, torch.Tensor]

_PROPERTIES = ("shape", "ndim", "dtype", "device")
_METADATA = [getattr(torch.Tensor, name).__get__ for name in _PROPERTIES] + [torch.Tensor.size]
_AXIS_AFTER_HEADS = (slice(None), slice(None), None, slice(None), slice(None))


class PagedAttention:
    """For one request."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._config = model.config.get_text_config(decoder=True)
        self._verdicts: list[tuple[weakref.ref[torch.Tensor], bool]] = []

    def states(
        self, planes: _Pair, table: list[int], rows: torch.Tensor, new: torch.Tensor
    ) -> _Pair:
        """A layer's K and V as [1, heads, tokens, head size]. `new` is the step's own K."""
        if (
            torch.compiler.is_compiling()
            or not 1 < new.shape[2] < len(rows)
            or self._config._attn_implementation != "sdpa"  # noqa: SLF001
            or (new.device, new.dtype) != (planes[0].device, planes[0].dtype)
        ):
            return _read(planes[0], rows, new), _read(planes[1], rows, new)
        shape = (1, new.shape[1], len(rows), new.shape[3])
        key, value = (_Unread.of(_Source(self, plane, table, rows), shape) for plane in planes)
        return key, value

    def is_causal(self, mask: torch.Tensor, new: int, total: int) -> bool:
        """Layers share their masks, and reading one waits for its device: each is read once."""
        if mask.dtype != torch.bool or mask.shape != (1, 1, new, total):
            return False
        self._verdicts = [entry for entry in self._verdicts if entry[0]() is not None]
        for known, verdict in self._verdicts:
            if known() is mask:
                return verdict
        history, own = mask[0, 0].split_with_sizes([total - new, new], dim=1)
        verdict = bool(history.all() & (own == own.new_ones(new, new).tril_()).all())
        self._verdicts.append((weakref.ref(mask), verdict))
        return verdict


@dataclass
class _Source:
    attention: PagedAttention
    plane: torch.Tensor
    table: list[int]
    rows: torch.Tensor


class _Unread(torch.Tensor):
    """A sequence's K or V, perhaps with each head repeated. It has a shape but no values yet."""

    source: _Source

    @staticmethod
    def of(source: _Source, shape: tuple[int, ...]) -> "_Unread":
        unread = source.plane.new_empty(()).expand(shape).as_subclass(_Unread)
        unread.source = source
        return unread

    @functools.cached_property
    def dense(self) -> torch.Tensor:
        states = _read(self.source.plane, self.source.rows, self.source.plane)
        repeats = self.shape.numel() // states.numel()
        return states[:, :, None].expand(-1, -1, repeats, -1, -1).reshape(self.shape)

    @property
    def untouched(self) -> bool:
        """Once it has been read, the model may have written to the copy."""
        return "dense" not in vars(self)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if func is functional.scaled_dot_product_attention:
            if (output := _attend(*args, **kwargs)) is not None:
                return output
        elif not kwargs and _is_unread(args[0]) and (shape := _repeated(func, *args)):
            return cls.of(args[0].source, shape)
        return func(*_dense(args), **{name: _dense(value) for name, value in kwargs.items()})


def _read(plane: torch.Tensor, rows: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return plane.flatten(0, 1).index_select(0, rows).transpose(0, 1)[None].to(like).contiguous()


def _dense(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_dense, value))
    return value.dense if isinstance(value, _Unread) else value


def _is_unread(value: Any) -> bool:
    return isinstance(value, _Unread) and value.untouched


def _repeated(func: Callable[..., Any], states: _Unread, *args: Any) -> tuple[int, ...] | None:
    """The shape after one of the three steps of transformers' `repeat_kv`, if this is one."""
    shape = tuple(states.shape)
    if func is torch.Tensor.__getitem__ and len(shape) == 4:
        return (*shape[:2], 1, *shape[2:]) if args == (_AXIS_AFTER_HEADS,) else None
    if len(shape) != 5:
        return None
    if func is torch.Tensor.expand and args[:2] + args[3:] == shape[:2] + shape[3:]:
        return args if shape[2] == 1 <= args[2] else None
    if func is torch.Tensor.reshape and args == (1, shape[1] * shape[2], *shape[3:]):
        return args
    return None


def _attend(
    query: torch.Tensor,
    key: Any,
    value: Any,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor | None:
    """`scaled_dot_product_attention` by the operator, or None where that would differ."""
    if not (_is_unread(key) and _is_unread(value)) or attn_mask is None or dropout_p or is_causal:
        return None
    if query.requires_grad or torch.is_autocast_enabled(query.device.type):
        return None
    if query.ndim != 4 or key.ndim != 4 or len(query) != 1:
        return None
    source, new, total = key.source, query.shape[2], key.shape[2]
    if new > total or not source.attention.is_causal(attn_mask, new, total):
        return None
    try:
        output = ops.prefill_attention(
            query[0].transpose(0, 1),
            source.plane,
            value.source.plane,
            [new],
            kv_lengths=[total],
            block_table=torch.tensor([source.table], device="cpu"),
            scale=scale,
        )
    except ValueError:  # beyond its limits, which on an NPU are narrower than torch's
        return None
    return output.transpose(0, 1)[None]
