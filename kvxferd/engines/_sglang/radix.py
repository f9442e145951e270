"""Keeps a transfer's pages safe when its request enters the radix cache.

The cache gives the request its own pages for the tokens that it has already, and frees the
request's.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.mem_cache.unified_cache.cache_action import FreeDeviceKVFullOnly

from kvxferd.engines._sglang.requests import sender_of
from kvxferd.engines._sglang.worker import Worker, hook


class DeferredFrees:
    """On prefill, a send may not have read those pages yet. After the last chunk they stay until it
    ends. Before, the request could need that room to finish, so its send starts over."""

    def __init__(self, scheduler: Any) -> None:
        self._cache = cache = scheduler.tree_cache
        self._frees: list[Any] | None = None  # during a sender's checkpoint
        if not hasattr(cache, "defer_device_frees"):
            kind = type(cache).__name__
            raise ValueError(f"kvxferd cannot send from a {kind}: add --disable-radix-cache")
        hook(scheduler, "checkpoint_disagg_prefill", self._checkpoint)
        hook(cache, "insert", self._insert)
        hook(cache.kv_storage(), "release_rehomed_owner_rows", self._release)

    def _checkpoint(self, original: Callable[..., None], req: Any) -> None:
        if (sender := sender_of(req)) is None:
            original(req)
            return
        self._frees = sender.held_frees
        try:
            original(req)
        finally:
            self._frees = None
        if sender.held_frees and sender.reached < sender.tokens:
            sender.restart()

    def _insert(self, original: Callable[..., Any], *args: Any) -> Any:
        if self._frees is None:
            return original(*args)
        with self._cache.defer_device_frees(self._frees):
            return original(*args)

    def _release(self, original: Callable[..., None], places: Any) -> None:
        """Of full pages whose windows the cache has taken. SGLang does not defer these itself."""
        if self._frees is None:
            original(places)
        else:
            self._frees.append(FreeDeviceKVFullOnly([places]))


def keep_own_windows(worker: Worker) -> None:
    """On decode, only a window's own tokens come, so the cache has first pages that are not whole.
    No request may read them: a hit must end before the window, and a request enters the cache only
    when it has finished."""
    queue = worker.scheduler.disagg_decode_prealloc_queue
    hits_end_early = queue._uses_swa_tail_prealloc()  # noqa: SLF001
    if not hits_end_early or "state" in worker.layout.groups:
        raise ValueError(
            "kvxferd serves --disaggregation-decode-enable-radix-cache with sliding windows only "
            "for a --page-size above 1, and a model with no recurrent state: raise the size, or "
            "drop that flag"
        )
    hook(worker.scheduler.tree_cache, "checkpoint", _checkpoint_if_finished)


def _checkpoint_if_finished(original: Callable[..., None], req: Any, **kwargs: Any) -> None:
    if req.finished():
        original(req, **kwargs)
