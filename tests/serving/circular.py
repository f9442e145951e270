"""A Llama with a circular buffer, which vLLM keeps as it does those of DeepSeek V4.1 and GLM.

Each token's embedding gets those of the tokens just before it added, from the buffer.
"""

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.models.transformers import TransformersForCausalLM
from vllm.v1.attention.backend import AttentionBackend, AttentionMetadataBuilder, MultipleOf
from vllm.v1.core.single_type_kv_cache_manager import CircularBufferManager
from vllm.v1.kv_cache_interface import AttentionSpec

_NAME = "model.layers.0.buffer"
_ROWS = 8  # vLLM raises it, until a block is as large as one of attention


class _Builder(AttentionMetadataBuilder):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class _Backend(AttentionBackend):
    get_name = staticmethod(lambda: "buffer")
    get_impl_cls = staticmethod(lambda: None)
    get_builder_cls = staticmethod(lambda: _Builder)
    get_supported_kernel_block_sizes = staticmethod(lambda *_, **__: [MultipleOf(1)])


class _Buffer(torch.nn.Module, AttentionLayerBase):
    def __init__(self, width):
        super().__init__()
        self._width = width

    def get_attn_backend(self):
        return _Backend

    def get_kv_cache_config(self, vllm_config):
        shape = {"num_kv_heads": 1, "max_tp_shards": 1, "head_size": self._width, "head_size_v": 0}
        spec = AttentionSpec(block_size=_ROWS, dtype=torch.float32, **shape)
        return CircularBufferManager.layer_config(spec)

    def forward(self, embeddings, positions):
        if not (batch := (get_forward_context().attn_metadata or {}).get(_NAME)):
            return embeddings
        mixed, starts = embeddings.clone(), batch.query_start_loc.tolist()
        for request in range(batch.num_reqs):
            rows = self.kv_cache[batch.block_table_tensor[request, 0], 0]
            for token in range(starts[request], starts[request + 1]):
                position = int(positions[token])
                mixed[token] += rows[:position].sum(0) / 4
                rows[position % len(rows)] = embeddings[token]
        return mixed


class LlamaWithBuffer(TransformersForCausalLM):
    def __init__(self, *, vllm_config, prefix=""):
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.buffer = _Buffer(self.text_config.hidden_size)
        vllm_config.compilation_config.static_forward_context[_NAME] = self.buffer

    def forward(self, input_ids, positions, intermediate_tensors=None, inputs_embeds=None, **rest):
        mixed = self.buffer(self.embed_input_ids(input_ids), positions)
        return super().forward(None, positions, intermediate_tensors, mixed, **rest)
