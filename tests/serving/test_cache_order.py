"""Which order of a block's axes vLLM chooses beside the connector."""

import copy

import pytest
from vllm import EngineArgs
from vllm.config import KVTransferConfig
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout

from serving.stepped import save_model

OURS = {"kv_connector": "KvxferdConnector", "kv_connector_module_path": "kvxferd.engines.vllm"}


@pytest.fixture(scope="module")
def config_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")

    def make(kind):
        arguments = EngineArgs(save_model(folder, kind), skip_tokenizer_init=True)
        config = arguments.create_engine_config()
        config.kv_transfer_config = KVTransferConfig(**OURS, kv_role="kv_both")
        return config

    return make


def chosen(config, supported=("LBNHC", "LBHNC")):
    return resolve_kv_cache_layout(copy.deepcopy(config), [list(supported)]).name


def test_a_plain_cache_has_its_heads_first_unless_its_backend_or_the_user_objects(
    config_of, monkeypatch
):
    config = config_of("plain")
    assert (chosen(config), chosen(config, ["LBNHC"])) == ("LBHNC", "LBNHC")
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", "NHD")
    assert chosen(config) == "LBNHC"


def test_packed_blocks_and_an_npu_keep_vllms_choice(config_of):
    packed, on_an_npu = config_of("plain"), config_of("plain")
    packed.cache_config.cache_dtype = "nvfp4"
    on_an_npu.device_config.device_type = "npu"
    assert chosen(packed) == chosen(on_an_npu) == "LBNHC"


def test_so_do_hybrid_models_and_mla(config_of, monkeypatch):
    assert chosen(config_of("state")) == "LBNHC"
    config = config_of("plain")
    monkeypatch.setattr(type(config.model_config), "use_mla", True)
    assert chosen(config) == "LBNHC"
