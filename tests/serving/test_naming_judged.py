"""Every setting and request field of vLLM has a verdict in judged.yaml, and the names follow it."""

import copy
import dataclasses
import importlib
import inspect
import json
import pickle
import pkgutil
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import vllm.config
import yaml
from vllm import EngineArgs, PoolingParams, SamplingParams
from vllm.config import DiffusionConfig, KVTransferConfig, MultiModalConfig
from vllm.config.quantization import QuantizationConfigArgs
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader import _LOAD_FORMAT_TO_MODEL_LOADER, DefaultModelLoader
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.request import Request
from vllm.v1.worker.gpu_worker import Worker

from kvxferd.engines._vllm import ascend, naming, weight_updates
from serving.ascend import SOURCE
from serving.processes import connector, multi
from serving.stepped import fine_tune, save_model

pytestmark = pytest.mark.timeout(300)

_FILES = ["judged.yaml", *([] if vllm.__version__.startswith("0.35.") else ["judged-0.36.yaml"])]
JUDGED = [
    (kind, field, verdict)
    for name in _FILES
    for kind, by_verdict in yaml.safe_load(Path(__file__).with_name(name).read_text()).items()
    for verdict, fields in by_verdict.items()
    for field in fields.split()
]
_NO_DAEMON = types.SimpleNamespace(socket="/unused")
_OURS = connector("kv_both", _NO_DAEMON)


def with_verdict(verdict):
    return {(kind, field) for kind, field, given in JUDGED if given == verdict}


def fields_of_vllm():
    found = {"Request": list(inspect.signature(Request).parameters)}
    for kind in (EngineCoreRequest, SamplingParams, PoolingParams, LoRARequest):
        found[kind.__name__] = list(kind.__struct_fields__)
    kinds = [MultiModalFeatureSpec, PlaceholderRange]
    for module in pkgutil.iter_modules(vllm.config.__path__, "vllm.config."):
        members = vars(importlib.import_module(module.name)).values()
        kinds += [k for k in members if isinstance(k, type) and k.__module__ == module.name]
    for kind in filter(dataclasses.is_dataclass, kinds):
        found[kind.__name__] = [field.name for field in dataclasses.fields(kind)]
    return found


def config_of(model, role="kv_both", extra=(), **options):
    transfer = KVTransferConfig(**connector(role, _NO_DAEMON, **dict(extra)))
    options = {"skip_tokenizer_init": True, "kv_transfer_config": transfer, **options}
    return EngineArgs(str(model), **options).create_engine_config()


def add_drafter(config, **options):
    """Afterwards, since vLLM would refuse it on this CPU."""
    config.speculative_config = vllm.config.SpeculativeConfig(
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
        **options,
    )


def name_of(config):
    return naming.Naming(config, None).finish(config)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Path(save_model(tmp_path_factory.mktemp("models"), "plain"))


@pytest.fixture(scope="module")
def plain(folder):
    return config_of(folder)


def edited(folder, to, **changes):
    path = shutil.copytree(folder, to) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return to


def test_every_field_has_one_verdict():
    judged = [(kind, field) for kind, field, _ in JUDGED]
    present = [(kind, field) for kind, fields in fields_of_vllm().items() for field in fields]
    assert set(present) - set(judged) == set(), "do these change KV? Say so in judged.yaml"
    assert sorted(judged) == sorted(present)


def test_every_load_format_and_call_about_weights_is_known():
    unseen = {"ipc_cache", "modelexpress", "tensorizer"}
    formats = set(_LOAD_FORMAT_TO_MODEL_LOADER) - {"model_share"}  # unseen too, from 0.36 on
    assert formats == {*naming._KINDS, "dummy", *unseen}
    calls = {name for name in dir(Worker) if "weight" in name and not name.startswith("_")}
    assert calls - weight_updates.READS_WEIGHTS == {
        *("reload_weights", "reset_weights", "update_weights"),
        *("start_weight_update", "start_draft_weight_update", "finish_weight_update"),
    }


_SECTIONS = {
    "VllmConfig": lambda config: config,
    "ModelConfig": lambda config: config.model_config,
    "CacheConfig": lambda config: config.cache_config,
    "AttentionConfig": lambda config: config.attention_config,
    "DiffusionConfig": lambda config: config.diffusion_config,
    "LoadConfig": lambda config: config.load_config,
    "MultiModalConfig": lambda config: config.model_config.multimodal_config,
    "SpeculativeConfig": lambda config: config.speculative_config,
}
_OTHER_VALUES = {
    "additional_config": {"enable_sparse_sfa_c8": True},
    "dtype": torch.float16,
    "quantization": "fp8",
    "quantization_config": QuantizationConfigArgs(ignore=["lm_head"]),
    "model_class_overrides": {"LlamaForCausalLM": "mine:Llama"},
    "cache_dtype": "fp8",
    "kv_cache_dtype": "fp8",
    "kv_cache_dtype_skip_layers": ["0"],
    "mamba_cache_dtype": "float16",
    "mamba_ssm_cache_dtype": "float16",
    "sliding_window": 64,
    "sliding_window_cache_dtype": "fp8",
    "indexer_kv_dtype": "mxfp4",
    "use_non_causal": True,
    "canvas_length": 64,
    "model_options": {"a": 1},
    "load_format": "dummy",
    "mm_processor_kwargs": {"max_pixels": 1},
    "media_io_kwargs": {"video": {"num_frames": 2}},
    "video_pruning_rate": 0.5,
    "video_pruning_method": "another",
    "mm_encoder_attn_dtype": "fp8",
    "mm_encoder_fp8_scale_path": __file__,
    "method": "eagle3",
    "custom_method": "mine",
    "speculator_options": {"a": 1},
}
# These take effect while vLLM makes its config.
_OTHER_FLAGS = {
    "hf_overrides": {"rms_norm_eps": 0.1},
    "runner": "pooling",
    "convert": "classify",
    "model_impl": "transformers",
}
_TESTED_BELOW = "max_model_len", "seed", "disable_sliding_window"


@pytest.mark.parametrize(
    ("kind", "field"),
    sorted(pair for pair in with_verdict("model") if pair[1] not in _TESTED_BELOW),
)
def test_a_setting_that_changes_kv_changes_the_name(folder, plain, kind, field):
    if field in _OTHER_FLAGS:
        common = {"runner": "pooling"} if field == "convert" else {}
        other = config_of(folder, **common | {field: _OTHER_FLAGS[field]})
        assert name_of(other).model != name_of(config_of(folder, **common)).model
        return
    config = copy.deepcopy(plain)
    config.model_config.multimodal_config = MultiModalConfig()
    config.diffusion_config = DiffusionConfig(canvas_length=32)
    drafting = dict.fromkeys(f.name for f in dataclasses.fields(vllm.config.SpeculativeConfig))
    drafting |= {"method": "eagle", "draft_model_config": copy.deepcopy(plain.model_config)}
    config.speculative_config = types.SimpleNamespace(**drafting)
    before = name_of(config).model
    vars(_SECTIONS[kind](config))[field] = _OTHER_VALUES[field]
    assert name_of(config).model != before


def test_what_may_differ_between_prefill_and_decode_does_not(folder, plain, tmp_path):
    (tmp_path / "link").symlink_to(shutil.copytree(folder, tmp_path / "copy"))
    other = config_of(
        tmp_path / "link",
        "kv_consumer",
        served_model_name="other",
        tensor_parallel_size=2,
        block_size=64,
        max_model_len=300,
        max_num_seqs=3,
        max_num_batched_tokens=512,
        enable_prefix_caching=False,
        enforce_eager=True,
        seed=5,
        dtype="bfloat16",
        load_format="safetensors",
    )
    add_drafter(other, method="ngram", num_speculative_tokens=2)
    assert name_of(other).model == name_of(plain).model


def test_a_hub_name_its_offline_snapshot_and_a_copy_are_one_model(folder, plain, tmp_path):
    snapshot = shutil.copytree(folder, tmp_path / "models--org--name" / "snapshots" / ("a" * 40))
    by_name = copy.deepcopy(plain)
    vars(by_name.model_config).update(model="org/name", revision="a" * 40)
    by_name.load_config.download_dir = str(tmp_path)
    assert name_of(by_name).model == name_of(config_of(snapshot)).model == name_of(plain).model


def test_other_weights_or_another_config_at_the_same_path(folder, tmp_path):
    names = {name_of(config_of(path := edited(folder, tmp_path / "model"))).model}
    fine_tune(path)
    names.add(name_of(config_of(path)).model)
    text = (path / "config.json").read_text()
    (path / "config.json").write_text(text.replace("10000.0", "20000.0"))
    names.add(name_of(config_of(path)).model)
    assert len(names) == 3


def test_settings_that_count_only_for_some_models(folder, tmp_path):
    def classes(path, flag, values, **options):
        names = [name_of(config_of(path, **options, **{flag: value})).model for value in values]
        return [names.index(name) for name in names]

    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 256}
    rope |= {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    long = edited(folder, tmp_path / "long", rope_parameters=rope)
    assert classes(long, "max_model_len", [128, 256, 257, 1024]) == [0, 0, 2, 2]
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    dynamic = edited(folder, tmp_path / "dynamic", rope_parameters=rope)
    assert classes(dynamic, "max_model_len", [512, 1024, 2048, 4096]) == [0, 0, 2, 3]
    assert classes(folder, "seed", [1, 1, 2], load_format="dummy") == [0, 0, 2]
    windowed = edited(folder, tmp_path / "windowed", sliding_window=64)
    assert classes(windowed, "disable_sliding_window", [False, True]) == [0, 1]


def test_a_draft_model_counts_by_its_contents(folder, plain, tmp_path):
    def drafted(draft, tokens):
        config = copy.deepcopy(plain)
        add_drafter(config, method="draft_model", model=str(draft), num_speculative_tokens=tokens)
        return name_of(config).model

    one, other = (edited(folder, tmp_path / name) for name in "ab")
    assert drafted(one, 1) == drafted(other, 3) != name_of(plain).model
    fine_tune(other)
    assert drafted(one, 1) != drafted(other, 1)


def test_weights_that_are_replaced_during_the_start_get_no_name(folder, tmp_path):
    config = config_of(path := edited(folder, tmp_path / "model"))
    in_worker = pickle.loads(pickle.dumps(config))
    fine_tune(path)
    with pytest.raises(ValueError, match="changed while the model was loading"):
        naming.Naming.of(in_worker, None).finish(in_worker)


@pytest.mark.parametrize(
    ("section", "change"),
    [("load_config", {"load_format": "tensorizer"}), ("model_config", {"model_weights": "s3://a"})],
)
def test_weights_that_cannot_be_read_get_no_certain_name(plain, section, change):
    vars(getattr(config := copy.deepcopy(plain), section)).update(change)
    assert (name_of(plain).is_certain, name_of(config).is_certain) == (True, False)


@pytest.mark.parametrize(
    "files",
    [
        ["model.safetensors", "pytorch_model.bin"],
        ["a.safetensors", "b.safetensors", "stray.safetensors", "model.safetensors.index.json"],
        ["consolidated.safetensors", "model.safetensors"],
        ["pytorch_model.bin", "training_args.bin", "optimizer.pt"],
        ["model.pt", "scheduler.pt"],
    ],
)
def test_the_files_that_count_are_those_that_vllm_loads(plain, tmp_path, files):
    index = {"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}
    for name in files:
        (tmp_path / name).write_text(json.dumps(index))
    loader = DefaultModelLoader(plain.load_config)
    loaded = loader._prepare_weights(str(tmp_path), None, None, True, None)[1]
    ours = naming.checkpoint_of(str(tmp_path), None, plain.load_config).files()
    assert ours == sorted(map(Path, loaded))


def test_the_former_name_is_that_of_the_first_release(folder, plain):
    assert name_of(plain).former == str(folder)
    model = copy.deepcopy(plain.model_config)
    vars(model).update(model="org/name", revision="v2", quantization="fp8", hf_overrides={"a": 1})
    assert naming.former_name(model) == "org/name@v2@fp8@f9d86028c6e0d64e"
    assert naming.Naming(plain, "mine").finish(plain)[:2] == ("mine", None)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"kv_offloading_size": 1}, "drop --kv-offloading-size, and list OffloadingConnector"),
        ({"additional_config": {"enable_kv_nz": True}}, "does not support enable_kv_nz"),
        ({"extra": {"sokcet": "a"}}, "unknown field `sokcet`"),
        ({"scheduler_cls": "builtins.object"}, "--scheduler-cls must be"),
        ({"data_parallel_size": 2, "extra": {"bootstrap": "127.0.0.1:1"}}, "bootstrap_ranks"),
    ],
)
def test_what_is_unsupported_is_refused_before_anything_loads(folder, options, advice):
    with pytest.raises(ValueError, match=advice):
        config_of(folder, **options)


@pytest.mark.parametrize(
    ("children", "advice"),
    [
        (
            [_OURS, {"kv_connector": "NixlConnector", "kv_role": "kv_both"}],
            "drop the NixlConnector",
        ),
        ([_OURS, _OURS], "drop the KvxferdConnector"),
        ([connector("kv_both", _NO_DAEMON, sokcet="a")], "unknown field `sokcet`"),
    ],
)
def test_so_are_such_children_of_a_multiconnector(folder, children, advice):
    with pytest.raises(ValueError, match=advice):
        config_of(folder, kv_transfer_config=KVTransferConfig(**multi(*children)))


def test_so_is_a_pool_for_a_state_without_prefix_caching(tmp_path):
    model = save_model(tmp_path, "state")
    with pytest.raises(ValueError, match="no recurrent state without prefix caching"):
        config_of(model, extra={"prefix_pool": True}, enable_prefix_caching=False)
    config_of(model, extra={"prefix_pool": True}, enable_prefix_caching=True)


@pytest.fixture
def on_ascend(plain, monkeypatch):
    """A decode of a quantised MLA model, on a card without FP8 attention."""
    config, warnings = copy.deepcopy(plain), []
    config.device_config.device_type = "npu"
    config.kv_transfer_config = KVTransferConfig(**connector("kv_consumer", _NO_DAEMON))
    config.scheduler_config.max_num_batched_tokens = 1024
    config.model_config.quantization = "ascend"
    monkeypatch.setattr(type(config.model_config), "use_mla", True)
    monkeypatch.setattr(ascend, "_has_fp8_attention", lambda: False)
    monkeypatch.setattr(ascend.log, "warning_once", lambda text, *a: warnings.append(text % a))
    return config, warnings


def test_an_mla_decode_on_ascend_must_keep_its_prefill_weights(on_ascend):
    config, warnings = on_ascend
    with pytest.raises(ValueError, match=r"drops its prefill weights.*mlapo_keep_prefill_weights"):
        ascend.check(config)
    for keep, count in ((True, 0), (False, 1)):
        config.additional_config = {"mlapo_keep_prefill_weights": keep}
        ascend.check(config)
        assert len(warnings) == count


@pytest.mark.parametrize("kind", ["C8", "FA"])
def test_kv_whose_dtype_follows_the_role_is_reported(on_ascend, kind):
    config, warnings = on_ascend
    config.additional_config = {"mlapo_keep_prefill_weights": True}
    config.cache_config.cache_dtype = "int8"
    config.quant_config = types.SimpleNamespace(**{f"enable_{kind.lower()}_quant": True})
    ascend.check(config)
    assert f"{kind} quantisation, prefill holds bf16 and decode holds int8" in warnings[0]


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("attention/utils.py", f"MLAPO_MAX_SUPPORTED_TOKENS = {ascend._MLAPO_TOKENS_MAX}\n"),
        ("attention/mla_v1.py", "and not ascend_config.mlapo_keep_prefill_weights"),
        ("ascend_config.py", "enable_mlapo: bool = True"),
        *(("ascend_config.py", f"enable_sparse_{kind}: bool") for kind in naming._OF_VLLM_ASCEND),
        ("device/hardware_profile.py", "def get_current_hardware_profile()"),
        ("quantization/utils.py", "if not is_kv_consumer and not get_current_hardware_profile()"),
        ("quantization/methods/kv_cache/kv_c8.py", "if not self.is_kv_producer:"),
    ],
)
def test_vllm_ascend_still_says_so(path, words):
    assert words in (SOURCE / path).read_text()


def test_naming_begins_once_for_each_engine(folder, tmp_path):
    config = config_of(folder)
    begun, transfer = naming.Naming.of(config, None), config.kv_transfer_config
    config.__post_init__()  # as the engine core does
    config.with_hf_config(config.model_config.hf_config)
    vllm.config.replace(config, cache_config=vllm.config.replace(config.cache_config))  # a draft's
    assert naming.Naming.of(config, None) is begun
    other = config_of(edited(folder, tmp_path / "model"), kv_transfer_config=transfer)
    assert naming.Naming.of(other, None) is not begun


@pytest.mark.long
def test_a_process_that_is_given_the_config_finds_its_worker(plain):
    script = (
        "import pickle, sys; config = pickle.load(sys.stdin.buffer);"
        "from vllm.v1.worker.worker_base import WorkerBase;"
        "worker = WorkerBase(config, 0, 0, '');"
        "from kvxferd.engines._vllm import internals; assert internals.worker() is worker"
    )
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(plain), check=True)
