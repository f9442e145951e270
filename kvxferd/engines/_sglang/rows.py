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
        self._buffers = [tensors[p].view(torch.uint8).numpy() for p in kv_args.aux_data_ptrs]
        self._sizes = [buffer.shape[1] for buffer in self._buffers]
        if sum(self._sizes) > _BYTES_MAX:
            raise ValueError(
                f"kvxferd carries {_BYTES_MAX} bytes of metadata with a request, and this server "
                f"has {sum(self._sizes)}: lower {_SIZED_BY}"
            )

    def read(self, row: int, weights: bytes) -> bytes:
        parts = [buffer[row].data for buffer in self._buffers]
        return msgspec.msgpack.encode((_FORMAT, weights, parts))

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
        for buffer, part in zip(self._buffers, parts, strict=True):
            buffer[row] = memoryview(part)
