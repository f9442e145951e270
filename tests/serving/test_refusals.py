"""What the connector cannot serve is refused while vLLM builds its config, so before it loads."""

import types

import pytest
from vllm.config import KVTransferConfig

from kvxferd.engines._vllm import refusals
from serving.on_device import engine_config
from serving.processes import connector
from serving.stepped import save_model

CHUNKED = {"attention_chunk_size": 32, "layer_types": ["chunked_attention", "full_attention"] * 2}
DCP = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    model = save_model(tmp_path_factory.mktemp("models"), "one head")

    def build(options=(), **flags):
        transfer = connector("kv_both", types.SimpleNamespace(socket="none"), **dict(options))
        return engine_config(model, kv_transfer_config=KVTransferConfig(**transfer), **flags)

    return build


@pytest.mark.parametrize(
    ("flags", "advice", "followed"),
    [
        (
            {"hf_overrides": CHUNKED, "options": {"prefix_pool": True}},
            'drop "prefix_pool"',
            {"options": {}},
        ),
        ({"kv_offloading_size": 1}, "drop --kv-offloading-size", {"kv_offloading_size": None}),
        (
            {**DCP, "options": {"prefix_pool": True}},
            'DCP or .* drop "prefix_pool"',
            {"options": {}},
        ),
    ],
)
def test_the_error_names_a_way_out_that_works(build, flags, advice, followed):
    with pytest.raises(ValueError, match=advice):
        build(**flags)
    build(**flags | followed)


def test_dcp_is_refused_on_an_npu_and_across_kv_heads(build):
    config = build(**DCP)
    config.parallel_config.tensor_parallel_size = 1
    with pytest.raises(ValueError, match="above the number of ranks that share a KV head"):
        refusals.refuse_unsupported(config)
    config.device_config.device_type = "npu"
    with pytest.raises(ValueError, match="--decode-context-parallel-size with vllm-ascend"):
        refusals.refuse_unsupported(config)
