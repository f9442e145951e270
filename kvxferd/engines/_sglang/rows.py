"""A request's row of SGLang's metadata buffers, as a transfer's payload.

The row has the first token, its logprobs and a drafter's inputs. The payload is MessagePack: the
format's version, a digest of the weights' version, and a list with the row's bytes in each buffer.
"""

from typing import Any

import msgspec
import torch

_FORMAT = 1
_BYTES_MAX = (128 << 10) - 256  # a payload's limit, less the digest and what MessagePack adds
_DECODER = msgspec.msgpack.Decoder(tuple[int, bytes, list[bytes]])
_SIZED_BY = (
    "--disaggregation-max-top-logprobs-num, --sampling-mask-max-tokens, "
    "SGLANG_ENABLE_DISAGG_SAMPLING_MASK and SGLANG_DISAGG_CUSTOMIZED_INFO_MAX_BYTES"
)


class Rows:
    def __init__(self, buffers: Any, kv_args: Any) -> None:
        tensors = {t.data_ptr(): t for t in vars(buffers).values() if isinstance(t, torch.Tensor)}
        if not all(tensor.is_cpu for tensor in tensors.values()):
            raise ValueError(
                "kvxferd needs SGLang's metadata in host memory: unset "
                "SGLANG_MOONCAKE_CUSTOM_MEM_POOL"
            )
        buffers = [tensors[p].view(torch.uint8).numpy() for p in kv_args.aux_data_ptrs]
        self._buffers = [buffer.reshape(-1).data for buffer in buffers]
        self._sizes = [buffer.shape[1] for buffer in buffers]
        if sum(self._sizes) > _BYTES_MAX:
            raise ValueError(
                f"kvxferd carries {_BYTES_MAX} bytes of metadata with a request, and this server "
                f"has {sum(self._sizes)}: lower {_SIZED_BY}"
            )

    def read(self, row: int, weights: bytes) -> bytes:
        return msgspec.msgpack.encode((_FORMAT, weights, self._parts(row)))

    def write(self, row: int, payload: bytes, weights: bytes) -> None:
        """Raises ValueError, with nothing written, unless it fits these buffers and weights."""
        version, theirs, parts = _DECODER.decode(payload)
        if (version, list(map(len, parts))) != (_FORMAT, self._sizes):
            raise ValueError(
                f"prefill's metadata does not fit decode's. Give both the same releases, "
                f"{_SIZED_BY}"
            )
        if theirs != weights:
            raise ValueError("version of the weights differs: an update came while it waited")
        for own, part in zip(self._parts(row), parts, strict=True):
            own[:] = part

    def _parts(self, row: int) -> list[memoryview]:
        pairs = zip(self._buffers, self._sizes, strict=True)
        return [buffer[row * size : (row + 1) * size] for buffer, size in pairs]
