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


def test_the_error_names_a_way_out_that_works(build):
    with pytest.raises(ValueError, match="drop --kv-offloading-size"):
        build(kv_offloading_size=1)
    build(kv_offloading_size=None)


@pytest.mark.parametrize("flags", [{"hf_overrides": CHUNKED}, DCP])
def test_the_prefix_pool_takes_chunked_attention_and_dcp(build, flags):
    config = build({"prefix_pool": True}, **flags)
    assert config.kv_transfer_config.kv_connector_extra_config["prefix_pool"]


def test_dcp_is_refused_on_an_npu_and_across_kv_heads(build):
    config = build(**DCP)
    config.parallel_config.tensor_parallel_size = 1
    with pytest.raises(ValueError, match="above the number of ranks that share a KV head"):
        refusals.refuse_unsupported(config)
    config.device_config.device_type = "npu"
    with pytest.raises(ValueError, match="--decode-context-parallel-size with vllm-ascend"):
        refusals.refuse_unsupported(config)
