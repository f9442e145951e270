"""Describes vLLM's cache tensors as a layout, and hands them to the daemon.

Each of vLLM's cache names is one layer. A block is taken apart by tokens only where its backend is
known to store them plainly. Any other moves whole, and only to the same backend.
"""

import contextlib
import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

import kvxferd
from kvxferd import Plane
from kvxferd.engines._vllm import stages, states
from kvxferd.engines._vllm.settings import Group, Settings

_PLAIN_BACKENDS = {
    *("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION"),
    *("FLASHMLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "TRITON_MLA", "CUTLASS_MLA"),
}
# vllm-ascend's, which name its GQA backend either way. Quantised, they are packed as NZ.
_PLAIN_ASCEND_BACKENDS = {"ASCEND", "CUSTOM", "ASCEND_MLA", "ASCEND_SFA"}
_UNQUANTISED = torch.float16, torch.bfloat16, torch.float32
# Both sides number the layers by their names, and a stage must hold one range of those numbers.
_UNORDERED_STAGES = (
    "kvxferd: the pipeline stages do not hold this model's caches in the order of their names, and "
    'then the drafter\'s; drop "draft_layers_last": false, or --pipeline-parallel-size'
)


class Layer(NamedTuple):
    name: str
    cache: Any  # as vLLM gave it: a tensor, or vllm-ascend's tuple of them
    planes: dict[Plane, torch.Tensor]
    written_before_hook: bool


def attach(
    engine: kvxferd.Engine, settings: Settings, caches: Mapping[str, Any], shared: bool
) -> dict[int, Layer]:
    """Returns this pipeline stage's layers, by their numbers in the whole model. Caches that are
    `shared` with another connector stay where they are, since it may have views of them."""
    specs = {
        name: (group, spec)
        for group in settings.groups
        for name, spec in settings.caches.kv_cache_groups[group.number].kv_cache_specs.items()
    }
    order = _Order(settings, specs)
    layers = _describe(settings, specs, order, caches)
    by_stage = stages.gather(settings.config, {layer.name: list(layer.planes) for layer in layers})
    planes = {name: each for stage in by_stage for name, each in stage.items()}
    if list(planes) != sorted(planes, key=order.names.index):
        raise ValueError(_UNORDERED_STAGES)
    first = sum(map(len, by_stage[: stages.own_stage(settings.config)]))
    own = range(first, first + len(layers))
    layout = _layout(settings, list(planes.values()))
    movable = (
        len(settings.caches.kv_cache_groups) == 1 and not shared and not engine.has_direct_path
    )
    if movable and all(_can_move(layer, settings) for layer in layers):
        _move(layers, partial(engine.allocate, layout, settings.caches.num_blocks, layers=own))
    else:
        engine.register(
            layout, [{p.name: t for p, t in s.planes.items()} for s in layers], layers=own
        )
    return dict(zip(own, layers, strict=True))


def _layout(settings: Settings, layers: list[list[Plane]]) -> kvxferd.Layout:
    paged = [group for group in settings.groups if not group.state]
    interleave = settings.config.parallel_config.cp_kv_cache_interleave_size
    return kvxferd.Layout.of(
        layers,
        block_size={group.name: group.block_size // group.dcp_size for group in paged} or 1,
        dcp_size={group.name: group.dcp_size for group in paged},
        # vLLM leaves a loaded block unzeroed. With 1, one that has no token yet comes too.
        dcp_interleave=1 if settings.caches.needs_kv_cache_zeroing else interleave,
        chunked=[group.name for group in paged if group.chunked],
    )


class _Order:
    """Of all stages' layers. It goes by the numbers in their names, as in every release. But some
    drafters count from 0 again, and the last stage holds them, so they can be put last."""

    def __init__(self, settings: Settings, own: Iterable[str]) -> None:
        drafts = {name: getattr(_module(settings, name), "is_draft_layer", False) for name in own}
        drafts = dict(ChainMap(*stages.gather(settings.config, drafts)))
        self.names = by_name = sorted(drafts, key=_by_numbers)
        if settings.draft_layers_last:
            self.names = sorted(by_name, key=drafts.__getitem__)
        self.moved = {name for name in drafts if drafts[name] and self.names != by_name}


def _describe(
    settings: Settings,
    specs: Mapping[str, tuple[Group, Any]],
    order: _Order,
    caches: Mapping[str, Any],
) -> list[Layer]:
    shapes = {(s.num_kv_heads, s.head_size) for _, s in specs.values() if hasattr(s, "head_size")}
    # Else the model's count of heads may not be that of each layer.
    alike = len(set().union(*stages.gather(settings.config, shapes))) == 1
    alike = alike and settings.config.speculative_config is None
    layers: dict[int, Layer] = {}  # a layer that shares an earlier one's KV has the same object
    with stages.failing_together(settings.config):
        for name in sorted(specs, key=order.names.index):
            if id(caches[name]) not in layers:
                describer = _Describer(settings, name, *specs[name], alike)
                layers[id(caches[name])] = describer.layer(caches[name], name in order.moved)
    return list(layers.values())


def _by_numbers(name: str) -> tuple[list[int], str]:
    return [int(number) for number in re.findall(r"\d+", name)], name


def _module(settings: Settings, name: str) -> Any:
    return settings.config.compilation_config.static_forward_context.get(name)


class _Describer:
    def __init__(self, settings: Settings, name: str, group: Group, spec: Any, alike: bool) -> None:
        self._is_like_all_layers = alike
        self._settings, self._name, self._group, self._spec = settings, name, group, spec
        self._module = _module(settings, name)
        self._backend = self._module.get_attn_backend() if self._module else None
        self._backend_name: str = self._backend.get_name() if self._backend else "unknown"
        self._tp_size: int = settings.config.parallel_config.tensor_parallel_size

    def layer(self, cache: Any, moved: bool) -> Layer:
        """The planes of one that was `moved` fit no engine that has it in the other place."""
        ascend = isinstance(cache, tuple | list)
        tensors = [t for t in cache if t is not None and t.numel()] if ascend else [cache]
        dtype = self._settings.config.cache_config.cache_dtype
        if not ascend and (planes := self._split_state()) is not None:
            return Layer(self._name, cache, planes, written_before_hook=False)
        planes = dict(
            self._plane(
                f"{'draft' if moved else 'kv'}{index} {dtype}", tensor, tensors if ascend else None
            )
            for index, tensor in enumerate(tensors)
        )
        early = not (ascend or self._group.state) and not getattr(
            self._backend, "forward_includes_kv_cache_update", True
        )
        return Layer(self._name, cache, planes, early)

    def _split_state(self) -> dict[Plane, torch.Tensor] | None:
        group = self._group
        wanted = self._settings.options.reshard_state and group.state and not group.circular
        if not wanted or self._spec.tp_replicated:
            return None
        return states.split_planes(self._module, group.name, self._tp_size)

    def _plane(
        self, name: str, tensor: torch.Tensor, siblings: list[torch.Tensor] | None
    ) -> tuple[Plane, torch.Tensor]:
        group, blocks = self._group, self._settings.caches.num_blocks
        common: dict[str, Any] = {"dtype": tensor.dtype, "group": group.name}
        if group.state and not group.circular:
            # Its sections are split over the ranks each by itself, so only equal TP sizes fit.
            view, copies = tensor[:blocks], self._spec.tp_replicated
            parts = [(1 if copies else self._tp_size, view.shape[1])]
            shape = (parts[0][0] * view.shape[1], *view.shape[2:])
            return Plane.state(name, shape=shape, parts=parts, **common), view
        if tensor.shape[0] % blocks:
            raise ValueError(
                f"kvxferd: the cache of {self._name} has the shape {list(tensor.shape)}, whose "
                f"first axis does not count its {blocks} blocks; choose another attention backend"
            )
        if group.circular:
            # One block for each request. Unless every rank has a copy, only equal TP sizes fit.
            view, order = _in_memory_order(tensor, blocks)
            shards = min(self._spec.max_tp_shards or self._tp_size, self._tp_size)
            parts = [(shards, view.shape[1])]
            shape = (shards * view.shape[1], *view.shape[2:])
            return Plane.state(f"{name} {order}", shape=shape, parts=parts, **common), view
        heads, shards = self._spec.num_kv_heads, self._shards()
        common["window"] = group.window
        if (grid := self._as_grid(tensor, siblings)) is not None:
            order = "NHD" if heads == 1 or grid.stride(2) > grid.stride(1) else "HND"
            common |= {"kv_heads": heads * shards, "head_dim": grid.shape[3], "order": order}
            return Plane.per_token(name, **common), grid.transpose(1, 2) if order == "NHD" else grid
        packing = f"{self._backend_name} {getattr(self._module, 'isa', '')}".strip()
        packing += self._fixed_sharding()
        by_head = tensor.shape[:2] == (blocks, heads) and tensor[0].is_contiguous()
        if self._backend_name == "CPU_ATTN" and by_head:
            view = tensor.flatten(2)
            common |= {"kv_heads": heads * shards, "head_dim": view.shape[2]}
            return Plane.per_block(f"{name} {packing}", **common), view
        if siblings is None and (rows := self._as_rows_of_heads(tensor)) is not None:
            common |= {"kv_heads": heads * shards, "head_dim": rows.shape[3], "rows": rows.shape[1]}
            return Plane.per_block(f"{name} {packing}", **common), rows.squeeze(1)
        view, order = _in_memory_order(tensor, blocks)
        common |= {"shape": view.shape[1:], "format": f"{packing} {order}", "shards": shards}
        return Plane.opaque(name, **common), view

    def _fixed_sharding(self) -> str:
        """For blocks that are not just their own tokens' KV, and so fit only an equal DCP."""
        ranks, parallel = self._group.dcp_size, self._settings.config.parallel_config
        is_plain = self._spec.tokens_per_state == 1
        if ranks == 1 or (is_plain and not self._settings.caches.needs_kv_cache_zeroing):
            return ""
        return f" DCP {ranks}x{parallel.cp_kv_cache_interleave_size}"

    def _shards(self) -> int:
        """How many TP ranks hold different heads."""
        shards: int = self._spec.max_tp_shards or self._tp_size
        if self._spec.num_kv_heads == 1 and not self._spec.max_tp_shards:
            model = self._settings.config.model_config
            is_main = model.get_num_kv_heads(self._settings.config.parallel_config) == 1
            if is_main and self._is_like_all_layers:
                shards = model.get_total_num_kv_heads()
        return min(shards, self._tp_size // self._group.dcp_size)

    @property
    def _is_plain(self) -> bool:
        plain = self._backend_name in _PLAIN_BACKENDS and self._spec.state_content_bytes is None
        return plain and self._spec.kv_quant_mode.name in ("NONE", "FP8_PER_TENSOR")

    def _as_rows_of_heads(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """As [blocks, rows, heads, content], for the whole blocks beside a state that reshards. A
        row is a token, or else one of the blocks that a kernel has split a block in."""
        wanted = self._settings.options.reshard_state and self._is_plain
        if not (wanted and tensor.dim() == 4 and tensor.shape[1] == self._spec.num_kv_heads):
            return None
        view = torch.unflatten(tensor, 0, (self._settings.caches.num_blocks, -1))
        blocks, split, heads, tokens, content = view.shape
        # The strides do not tell, where a rank has one head.
        order = self._settings.config.cache_config.get_resolved_kv_cache_layout().name
        with contextlib.suppress(RuntimeError):  # padding lies between those that it would join
            if order.index("H") < order.index("N"):
                return view.view(blocks, split, heads, tokens * content)
            return view.transpose(2, 3).view(blocks, split * tokens, heads, content)
        return None

    def _as_grid(
        self, tensor: torch.Tensor, siblings: list[torch.Tensor] | None
    ) -> torch.Tensor | None:
        """As [blocks, heads, tokens, content], if a token's bytes are known to lie so."""
        spec, caches = self._spec, self._settings.caches
        grid = caches.num_blocks, spec.num_kv_heads, self._group.block_size // self._group.dcp_size
        # vLLM leaves a loaded block unzeroed, so its unused end must come from prefill too.
        if tensor.dim() != 4 or caches.needs_kv_cache_zeroing:
            return None
        if siblings is None:
            return tensor if self._is_plain and tensor.shape[:3] == grid else None
        plain = self._backend_name in _PLAIN_ASCEND_BACKENDS and grid[1] != grid[2]
        if plain and all(sibling.dtype in _UNQUANTISED for sibling in siblings):
            for view in (tensor.transpose(1, 2), tensor):
                if view.shape[:3] == grid:
                    return view
        return None


def _in_memory_order(tensor: torch.Tensor, blocks: int) -> tuple[torch.Tensor, str]:
    """Whole blocks, which a kernel may split in several, and the order of their axes. The axes go
    as they lie in memory, for long runs."""
    view = torch.unflatten(tensor, 0, (blocks, -1))
    axes = sorted(
        range(1, view.dim()), key=lambda axis: (view.shape[axis] > 1, -view.stride()[axis])
    )
    return view.permute(0, *axes), "".join(map(str, axes))


def _can_move(layer: Layer, settings: Settings) -> bool:
    """Whether it is in host memory, and the model reads it only through this one tensor."""
    return (
        getattr(_module(settings, layer.name), "kv_cache", None) is layer.cache
        and isinstance(layer.cache, torch.Tensor)
        and layer.cache.device.type == "cpu"
        and all(view.is_contiguous() for view in layer.planes.values())
    )


def _move(layers: list[Layer], allocate: Callable[[], kvxferd.Cache]) -> None:
    """Puts the tensors, which hold nothing yet, on memory that the daemon maps."""
    for layer in layers:
        layer.cache.untyped_storage().resize_(0)  # first, or the cache would have to fit twice
    for layer, planes in zip(layers, allocate(), strict=True):
        (shared,), tensor = planes.values(), layer.cache
        with torch.inference_mode(tensor.is_inference()):
            tensor.set_(shared.untyped_storage(), 0, tensor.shape, tensor.stride())
