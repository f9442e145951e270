"""What the connector makes of vLLM's releases, and of the internals that it uses."""

import inspect
import logging

import pytest
import vllm
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.scheduler import Scheduler

from kvxferd.engines._vllm import internals, releases, settings


@pytest.fixture
def warnings(monkeypatch):
    found, log = [], logging.getLogger("vllm.kvxferd")
    monkeypatch.setattr(log, "warning", lambda text, *arguments: found.append(text % arguments))
    return found


@pytest.mark.parametrize("release", ["0.35.0", "0.35.1+cpu", "0.36.0rc1", "0.36.2.dev4+g1234"])
def test_a_tested_series_is_taken_in_silence(warnings, release):
    releases.check(release)
    assert not warnings


@pytest.mark.parametrize("release", ["0.34.1", "0.4.0"])
def test_an_older_one_is_refused(release):
    with pytest.raises(ImportError, match=f"needs vLLM 0.35 or later, and this is {release}: pip"):
        releases.check(release)


@pytest.mark.parametrize("release", ["0.37.0", "0.100.0", "1.0.0"])
def test_a_newer_one_that_has_every_internal_gets_a_warning(warnings, release):
    releases.check(release)
    assert [f"This is {release}, which has all" in text for text in warnings] == [True]


def test_a_newer_one_that_lacks_some_is_refused_with_their_names(monkeypatch):
    monkeypatch.delattr(Scheduler, "_refresh_queued_workload")
    monkeypatch.setitem(releases.INTERNALS, "vllm.v1.request:Request", "_all_token")
    monkeypatch.setitem(releases.INTERNALS, "vllm.v1.gone:Thing", "part")
    names = "Scheduler._refresh_queued_workload, Request._all_token, vllm.v1.gone:Thing"
    with pytest.raises(ImportError, match=f"uses {names}, which vLLM 0.37.0 does not have"):
        releases.check("0.37.0")


def test_whether_vllm_numbers_a_lists_transfer_ids_is_found_in_its_source():
    assert releases.numbers_prompts() == (not vllm.__version__.startswith("0.35."))


def test_every_cache_manager_moves_or_has_advice():
    base = managers.SingleTypeKVCacheManager
    kinds = inspect.getmembers(managers, lambda k: isinstance(k, type) and issubclass(k, base))
    names = {name for name, kind in kinds if kind is not base and not name.startswith("_")}
    assert (
        settings.MOVED_MANAGERS <= names <= {*settings.MOVED_MANAGERS, *settings.REFUSED_MANAGERS}
    )


def test_an_engine_core_is_found_although_its_class_has_copies_of_its_methods():
    """As has the class that Ray makes of it for `--data-parallel-backend ray`."""

    class Core:
        def shake_hands(self):
            pass

    actor = type("Actor", (Core,), {"shake_hands": Core.shake_hands})()
    latest = internals._latest(Core, "shake_hands")
    actor.shake_hands()
    assert latest() is actor
