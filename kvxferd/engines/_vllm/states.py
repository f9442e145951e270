"""Describes a layer's recurrent state by the sections that vLLM splits over the TP ranks."""

from typing import Any

import torch
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from kvxferd import Plane


def split_planes(layer: Any, group: str, tp_size: int) -> dict[Plane, torch.Tensor] | None:
    """None for a kind of layer whose sections are not known."""
    kinds, states = {kind.__name__ for kind in type(layer).__mro__}, layer.kv_cache
    axis = 0 if is_conv_state_dim_first() else 1
    if "ShortConv" in kinds and len(states) == 1:
        sections = [states[0].shape[1 + axis]]
    elif kinds & {"MambaMixer2", "GatedDeltaNetAttention"} and len(states) == 2:
        values = states[1].shape[1] * states[1].shape[2]
        keys = (states[0].shape[1 + axis] - values) // 2
        # x, B and C; or Q, K and V. Where ranks hold copies of B and C, only equal TP sizes fit.
        sections = [values, keys, keys] if "MambaMixer2" in kinds else [keys, keys, values]
    else:
        return None

    def plane(name: str, state: torch.Tensor, axis: int, sections: list[int]) -> Plane:
        shape, parts = list(state.shape[1:]), [size * tp_size for size in sections]
        shape[axis] *= tp_size
        return Plane.state(
            name, shape=shape, dtype=state.dtype, axis=axis, parts=parts, group=group
        )

    planes = {plane("conv", states[0], axis, sections): states[0]}
    return planes | {plane("temporal", state, 0, [state.shape[1]]): state for state in states[1:]}
