"""Every call that the operators make into torch_npu. Whoever has an NPU tensor has loaded it."""

import contextlib
import functools
import itertools
from collections.abc import Iterator

import torch

# The documented limits of npu_fusion_attention. For sequences its page gives both 1K and 2K.
_SEQUENCES_MAX = 1024
_TOKENS_MAX = 1 << 20
_HEADS_MAX = 256
_HEAD_SIZE_MAX = 768

_FULL, _CAUSAL_FROM_THE_END = 0, 3  # sparse modes
_MASK_SIDE = 2048  # whatever the lengths are
_UNLIMITED = (1 << 31) - 1


def check_attention(query: torch.Tensor, kv_lengths: list[int]) -> None:
    if query.dtype == torch.float64:
        raise ValueError("attention on an NPU takes float16, bfloat16 or float32, not float64")
    for what, found, limit in (
        ("sequences", len(kv_lengths), _SEQUENCES_MAX),
        ("KV tokens", sum(kv_lengths), _TOKENS_MAX),
        ("query heads", query.shape[1], _HEADS_MAX),
        ("elements in a head", query.shape[2], _HEAD_SIZE_MAX),
    ):
        if found > limit:
            raise ValueError(f"attention on an NPU takes at most {limit} {what}, not {found}")


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    query_lengths: list[int],
    kv_lengths: list[int],
    causal: bool,
    scale: float,
) -> torch.Tensor:
    import torch_npu

    output: torch.Tensor = torch_npu.npu_fusion_attention(
        query,
        key,
        value,
        head_num=query.shape[1],
        input_layout="TND",
        atten_mask=_causal_mask(query.device) if causal else None,
        scale=scale,
        next_tockens=0 if causal else _UNLIMITED,  # the vendor's spelling
        actual_seq_qlen=list(itertools.accumulate(query_lengths)),
        actual_seq_kvlen=list(itertools.accumulate(kv_lengths)),
        sparse_mode=_CAUSAL_FROM_THE_END if causal else _FULL,
    )[0]
    return output


@functools.cache
def _causal_mask(device: torch.device) -> torch.Tensor:
    """True hides a key. The one copy blocks, so that afterwards any stream may use the mask."""
    return torch.ones(_MASK_SIDE, _MASK_SIDE, dtype=torch.bool, device="cpu").triu_(1).to(device)


def prefetch(tensor: torch.Tensor, dependency: torch.Tensor | None, size: int, offset: int) -> None:
    import torch_npu

    # By position: the schema and the manual disagree about the first argument's name.
    torch_npu.npu_prefetch(tensor, dependency, size, offset)


class SideStream:
    """A stream that runs beside the current one, from a fork to the next join."""

    def __init__(self, device: torch.device) -> None:
        import torch_npu

        self._stream = torch_npu.npu.Stream(device)
        self.device: torch.device = self._stream.device  # with an index, unlike a plain "npu"
        self._forked = False

    @contextlib.contextmanager
    def fork(self) -> Iterator[None]:
        """What the block queues runs here, after all that the current stream has so far."""
        import torch_npu

        self._stream.wait_stream(torch_npu.npu.current_stream(self.device))
        self._forked = True
        with torch_npu.npu.stream(self._stream):
            yield

    def join(self) -> None:
        import torch_npu

        if self._forked:
            torch_npu.npu.current_stream(self.device).wait_stream(self._stream)
            self._forked = False
