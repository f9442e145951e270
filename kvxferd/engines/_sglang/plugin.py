"""What SGLang runs in each of its processes, whether or not kvxferd is chosen.

SGLang has no registry of transfer back ends, so three hooks add ours. Each only passes the call on
unless it is about kvxferd, and the rest of the adapter is imported only then.
"""

import functools
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from kvxferd.engines._sglang import releases

NAME = "kvxferd"

_UTILS = "sglang.srt.disaggregation.utils"
_SCHEDULER = "sglang.srt.managers.scheduler"


def register() -> None:
    """The entry point. SGLang only logs an exception from here, but an exit stops the start."""
    hooks: dict[str, Callable[..., Any]] = {
        f"{_UTILS}.TransferBackend._missing_": _add_member,
        f"{_UTILS}.get_kv_class": _add_classes,
    }
    if _SCHEDULER in sys.modules:  # or else this process will have no scheduler
        hooks[f"{_SCHEDULER}.Scheduler.__init__"] = _add_worker
    try:
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType
        from sglang.srt.server_args import add_disagg_transfer_backend_choices

        for target, hook in hooks.items():
            pkgutil.resolve_name(target)
            HookRegistry.register(target, hook, HookType.AROUND)
    except (ImportError, AttributeError) as error:
        problem = releases.moved(f"an internal ({error})")
        if any(word.rpartition("=")[2] == NAME for word in sys.argv[1:]):
            sys.exit(problem)
        releases.log.warning("%s", problem)
    else:
        add_disagg_transfer_backend_choices([NAME])


def _add_member(original: Callable[..., Any], value: object) -> Any:
    """`TransferBackend` is a closed enum."""
    return _member() if value == NAME else original(value)


@functools.cache
def _member() -> Any:
    member = object.__new__(pkgutil.resolve_name(f"{_UTILS}:TransferBackend"))
    vars(member).update(_name_=NAME.upper(), _value_=NAME)
    return member


def _add_classes(original: Callable[..., Any], transfer_backend: Any, class_type: Any) -> Any:
    if transfer_backend.value != NAME or class_type.name == "KVARGS":
        return original(transfer_backend, class_type)
    from kvxferd.engines._sglang.backend import CLASSES

    return CLASSES[class_type.name]


def _add_worker(original: Callable[..., None], scheduler: Any, *args: Any, **kwargs: Any) -> None:
    from sglang.srt.runtime_context import get_disagg, get_memory

    disagg, memory = get_disagg(), get_memory()
    transfers = (
        disagg.disaggregation_transfer_backend == NAME and disagg.disaggregation_mode != "null"
    )
    linker = (memory.unified_cache_external_linker_config or {}).get("linker_module_path")
    load = functools.partial(original, scheduler, *args, **kwargs)
    if transfers or linker == "kvxferd.engines.sglang":
        _start(load, scheduler)
    else:
        load()


def _start(load: Callable[[], None], scheduler: Any) -> None:
    releases.check()  # before anything imports what may have moved
    from kvxferd.engines._sglang.worker import Worker

    worker = Worker(scheduler)
    load()
    worker.attach()
