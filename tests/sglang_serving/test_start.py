"""What the plugin does at a server's start, and what it refuses there."""

import json
import subprocess
import sys

import pytest
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.server_args import ServerArgs

from kvxferd.engines._sglang import backend, options, releases, worker


def after_plugins(code, *arguments, before=""):
    start = f"{before}\nfrom sglang.srt.plugins import load_plugins\nload_plugins()"
    command = [
        sys.executable,
        "-P",
        "-c",
        f"import sglang_serving.serve\n{start}\n{code}",
        *arguments,
    ]
    return subprocess.run(command, capture_output=True, text=True)


def test_unless_it_is_chosen_the_plugin_changes_no_back_end_and_imports_no_adapter():
    done = after_plugins(
        "import sys\n"
        "from sglang.srt.disaggregation.utils import *\n"
        "assert 'kvxferd' not in [member.value for member in TransferBackend]\n"
        "print(get_kv_class(TransferBackend('fake'), KVClassType.SENDER).__name__)\n"
        "print(*sorted(name.split('.')[-1] for name in sys.modules if '_sglang.' in name))\n"
        "print(TransferBackend('kvxferd').value)\n"
        "TransferBackend('other')"
    )
    assert done.stdout.split()[-4:] == ["FakeKVSender", "plugin", "releases", "kvxferd"], (
        done.stderr
    )
    assert "'other' is not a valid TransferBackend" in done.stderr


def test_a_release_without_the_entry_hooks_stops_a_start_that_has_chosen_kvxferd():
    before = "from sglang.srt.disaggregation import utils\ndel utils.get_kv_class"
    done = after_plugins("", "--disaggregation-transfer-backend=kvxferd", before=before)
    assert done.returncode == 1
    assert "get_kv_class" in done.stderr
    assert "pip install 'sglang==1.0.*'" in done.stderr


def test_a_release_whose_internals_have_moved_is_refused_with_their_names(monkeypatch):
    releases.check()
    monkeypatch.delattr(Scheduler, "_run_lora_update")
    monkeypatch.setitem(releases.INTERNALS, "sglang.srt.gone:Thing", "part")
    names = "Scheduler._run_lora_update, sglang.srt.gone:Thing"
    with pytest.raises(ImportError, match=f"uses {names}, which it cannot find .* pip install"):
        releases.check()


def test_a_hook_that_is_not_in_place_is_refused_by_name():
    with pytest.raises(
        RuntimeError, match=r"uses Scheduler.__init__, which it cannot find or hook"
    ):
        backend.PrefillManager(None)
    with pytest.raises(RuntimeError, match=r"uses object.run, which it cannot find or hook"):
        worker.hook(object(), "run", print)


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ("{", "truncated"),
        ('{"sockt": "x"}', "unknown field `sockt`"),
        ('{"daemon_wait_seconds": -1}', "daemon_wait_seconds"),
        ('{"sources": {"a:1": ["b"]}}', "'b' is not an address"),
    ],
)
def test_wrong_options_are_named(monkeypatch, given, problem):
    monkeypatch.setenv("KVXFERD_SGLANG", given)
    with pytest.raises(ValueError, match=f"KVXFERD_SGLANG: .*{problem}.* its keys are socket"):
        options.read_options()


def test_unified_memory_is_refused_and_with_it_fused_drafts(llama):
    """Such a draft would ask the linker for CUDA events."""
    args = ServerArgs(model_path=str(llama), device="cpu", enable_unified_memory=True)
    with pytest.raises(ValueError, match="cannot serve --enable-unified-memory: start without it"):
        options.refuse_unsupported(args)


def test_an_encoder_decoder_model_is_refused(llama):
    options.refuse_encoder_decoder(ModelConfig(str(llama)))
    whisper = json.dumps({"architectures": ["WhisperForConditionalGeneration"]})
    with pytest.raises(ValueError, match="cannot serve an encoder-decoder model"):
        options.refuse_encoder_decoder(ModelConfig(str(llama), model_override_args=whisper))


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--disaggregation-enable-kv-checksum", "cannot serve --disaggregation-enable-kv-checksum"),
        ("", "no kvxferd daemon is running"),
    ],
)
def test_a_server_that_cannot_work_does_not_start(site, llama, flags, problem):
    given = {"socket": str(site.folder / "none.sock"), "daemon_wait_seconds": 0}
    server = site.server(llama, "prefill", flags, environment={"KVXFERD_SGLANG": json.dumps(given)})
    with pytest.raises(RuntimeError, match="did not start"):
        server.ready()
    assert problem in server.log()
    assert ("Load weight begin" in server.log()) == (not flags)
