"""A model's name follows its contents, and costs one reading of them at most."""

import hashlib
import os
import shutil
import time

import pytest
import torch
from support import models
from support.models import GREEDY, PROMPT, alone, tiny

import kvxferd
from kvxferd.engines._naming import digests as _digests
from kvxferd.engines._naming.checkpoints import Checkpoint
from kvxferd.engines._naming.names import model_name
from kvxferd.engines.transformers import PagedModel, load_model

daemon, attach = models.daemon, models.attach
SIZE = 1 << 16


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def reads(monkeypatch):
    """The files that have been read whole."""
    found, read = [], _digests._read
    monkeypatch.setattr(_digests, "_read", lambda *call: found.append(call[0]) or read(*call))
    return found


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for shard in range(3):
        (folder / f"{shard}.safetensors").write_bytes(bytes([shard]) * SIZE)
    return folder


def digest(folder, cache):
    return Checkpoint(str(folder), cache).digest()


def change_one_byte(path):
    """And hides it as far as a program can."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(12345)
        file.write(b"\xff")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_the_same_parts_keep_their_name_from_release_to_release():
    parts = {"weights": "00", "dtype": torch.bfloat16, "config": {"theta": 1e4}, "absent": None}
    assert model_name("llama", parts) == "llama@kv1-5519a6b1c995d5be198fc8481f7de3f0"


def test_files_are_read_once_and_again_when_one_byte_changes(folder, cache, reads):
    (checkpoint := Checkpoint(str(folder), cache)).read_ahead()
    first = checkpoint.digest()
    assert (digest(folder, cache), len(reads)) == (first, 3)
    change_one_byte(folder / "1.safetensors")
    assert digest(folder, cache) != first
    assert reads[3:] == [folder / "1.safetensors"]


def test_a_damaged_or_unwritable_cache_costs_only_time(folder, cache):
    first = digest(folder, cache)
    for entry in cache.glob("kvxferd/digests-1/*"):
        entry.write_bytes(b"\xff" * 70)
    assert digest(folder, cache) == digest(folder, cache) == first
    assert digest(folder, folder / "0.safetensors") == first


def test_a_download_from_the_hub_is_not_read_unless_it_was_edited(folder, cache, tmp_path, reads):
    repository = tmp_path / "hub" / "models--org--name"
    for name in ("blobs", "refs", "snapshots/abc"):
        (repository / name).mkdir(parents=True)
    (repository / "refs" / "main").write_text("abc")
    checkpoint = Checkpoint("org/name", cache, hub_cache=str(repository.parent))
    for path in folder.iterdir():
        blob = hashlib.sha256(path.read_bytes()).hexdigest()
        shutil.copy(path, repository / "blobs" / blob)
        (repository / "snapshots/abc" / path.name).symlink_to(f"../../blobs/{blob}")
    downloaded = checkpoint.digest()
    assert (digest(repository / "snapshots/abc", cache), reads) == (downloaded, [])
    assert digest(folder, cache) == downloaded
    time.sleep(0.02)  # a tick of the file system's clock
    change_one_byte(repository / "snapshots/abc/1.safetensors")
    assert digest(repository / "snapshots/abc", cache) != downloaded


@pytest.mark.parametrize("was_read", [False, True])
@pytest.mark.parametrize("how", ["written", "removed", "added", "link moved"])
def test_files_that_change_during_the_load_get_no_name(folder, cache, tmp_path, how, was_read):
    change_one_byte(shutil.copytree(folder, tmp_path / "next") / "1.safetensors")
    (link := tmp_path / "current").symlink_to(folder)
    time.sleep(0.02)  # a tick of the file system's clock
    checkpoint = Checkpoint(str(link), cache)
    if was_read:
        checkpoint.digest()
    if how == "written":
        change_one_byte(folder / "1.safetensors")
    elif how == "removed":
        (folder / "1.safetensors").unlink()
    elif how == "added":
        (folder / "3.safetensors").touch()
    else:
        link.unlink()
        link.symlink_to(tmp_path / "next")
    with pytest.raises(ValueError, match="changed while the model was loading"):
        checkpoint.digest()


def test_a_new_mode_is_no_change(folder, cache):
    first = (checkpoint := Checkpoint(str(folder), cache)).digest()
    (folder / "1.safetensors").chmod(0o400)
    assert checkpoint.digest() == first


def generated(paged):
    with paged.request("r", PROMPT) as request:
        return request.generate(**GREEDY), request.reused_tokens


def fine_tune(model):
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight[3] += 9
    return model


def test_a_loaded_model_hits_only_its_own_prefixes(daemon, tmp_path):
    def reused(path, **options):
        model, name = load_model(path, **options)
        with kvxferd.connect(daemon.socket, model=name, name=os.urandom(4).hex()) as engine:
            return generated(PagedModel(model, engine, 16))[1]

    tiny("llama").save_pretrained(path := tmp_path / "llama")
    assert [reused(path), reused(shutil.copytree(path, tmp_path / "copy"))] == [0, 48]
    assert reused(path, rms_norm_eps=0.1) == 0
    fine_tune(tiny("llama")).save_pretrained(path)
    assert [reused(path), reused(path)] == [0, 48]
    with pytest.raises(ValueError, match="with variant, load the model yourself"):
        load_model(path, variant="fp16")


def test_weights_that_change_in_memory_meet_no_earlier_kv(daemon, attach):
    one, other = tiny("llama"), tiny("llama")
    prefill, decode = attach(one), attach(other, "decode")
    generated(prefill)
    with prefill.request("early", PROMPT) as early:
        fine_tune(one)
        with pytest.raises(RuntimeError, match="weights have changed"):
            early.prefill()
    assert generated(prefill) == (alone(one, PROMPT), 0)

    def transferred(id):
        with decode.request(id, PROMPT) as request, prefill.request(id, PROMPT) as computed:
            request.receive(daemon.address)
            computed.prefill()
            return request.generate(**GREEDY)

    with pytest.raises(kvxferd.TransferError, match="version of the weights differs"):
        transferred("a")
    fine_tune(other)
    assert transferred("b") == alone(one, PROMPT)
