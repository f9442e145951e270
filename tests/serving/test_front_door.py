"""The chart's commands, read by the real parsers of vllm-router and vLLM."""

import pytest
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm_router.launch_router import parse_router_args

from deploy.chart import TP8, command_of, render


def test_the_router_takes_its_options():
    options = {"policy": "random", "enable-igw": False, "request-id-headers": ["a", "b"]}
    _, *words = command_of(render({"router": {"options": options}}), "router")
    router = parse_router_args(words)
    assert {name: getattr(router, name.replace("-", "_")) for name in options} == options


@pytest.mark.parametrize("vendor", ["nvidia", "ascend"])
def test_vllm_takes_the_example_and_options_of_every_kind(vendor):
    options = {
        "enable-prefix-caching": False,
        "gpu-memory-utilization": 0.8,
        "served-model-name": ["a", "b"],
        "kv-transfer-config": {"kv_connector_extra_config": {"bootstrap": "0.0.0.0:8998"}},
    }
    things = render({"prefill": {"engine": {"options": options}}}, vendor, *TP8)
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    prefill, decode = (parser.parse_args(command_of(things, r)[1:]) for r in ("prefill", "decode"))
    assert (prefill.enable_prefix_caching, prefill.gpu_memory_utilization) == (False, 0.8)
    assert (prefill.served_model_name, decode.served_model_name) == (["a", "b"], ["my-model"])
    assert (prefill.shutdown_timeout, decode.shutdown_timeout) == (30, 120)
    assert prefill.kv_transfer_config.kv_connector_extra_config == {"bootstrap": "0.0.0.0:8998"}
    assert decode.kv_transfer_config.kv_load_failure_policy == "recompute"
    for engine, role in ((prefill, "kv_producer"), (decode, "kv_consumer")):
        assert (engine.model_tag, engine.port, engine.tensor_parallel_size) == ("org/name", 8000, 8)
        assert engine.kv_transfer_config.kv_role == role
