"""serve.py, with what SGLang's CPU paths lack for drafts, DP attention and sliding windows.

None of it is in the transfer's path.
"""

import sglang_serving.serve  # noqa: F401

# isort: split
from sglang.kernels.ops.kvcache import cache_move
from sglang.srt.layers.attention.torch_native_backend import IdSpaceKind, TorchNativeAttnBackend
from sglang.srt.layers.rotary_embedding.base import RotaryEmbedding

_rotate = RotaryEmbedding.forward_native

# A draft's pool copies KV with sgl_kernel. Choose the Triton kernel, for the interpreter.
cache_move._is_cpu = False

# DP attention pads its batches with this.
TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda backend: 1


def _rotate_unless_idle(embedding, positions, query, key, *args, **kwargs):
    """An idle DP rank has no tokens."""
    return (
        _rotate(embedding, positions, query, key, *args, **kwargs) if len(query) else (query, key)
    )


RotaryEmbedding.forward_native = _rotate_unless_idle


def _reading_window_pages(attend):
    """The back end writes a window's KV to the window's pages, but reads the full layers' pages."""

    def patched(backend, query, output, keys, values, table, *args, **kwargs):
        if kwargs["sliding_window_size"] and backend.use_sliding_window_kv_pool:
            table = backend.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, table.long())
        return attend(backend, query, output, keys, values, table, *args, **kwargs)

    return patched


for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
    setattr(
        TorchNativeAttnBackend, name, _reading_window_pages(getattr(TorchNativeAttnBackend, name))
    )

if __name__ == "__main__":
    from sglang.cli.main import main

    main()
