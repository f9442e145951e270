"""SGLang's transfer manager: what the requests of one rank share, and the hooks that they need."""

import contextlib
import itertools
import weakref
from collections.abc import Callable
from http import HTTPStatus
from types import SimpleNamespace
from typing import Any

from sglang.srt.disaggregation.base.conn import BaseKVBootstrapServer, BaseKVManager, StateType
from sglang.srt.disaggregation.mode import FAKE_BOOTSTRAP_HOST
from sglang.srt.disaggregation.utils import is_aborted, prepare_abort

import kvxferd
from kvxferd.engines._sglang import caches, radix
from kvxferd.engines._sglang.releases import log
from kvxferd.engines._sglang.requests import Arrival, Receiver, Sender, sender_of
from kvxferd.engines._sglang.rows import Rows
from kvxferd.engines._sglang.worker import Worker, hook

_Tables = dict[str, list[int | None]]

_ROOM_MAX = (1 << 63) - 1  # and SGLang takes a row whose room is 0 for one that has not come
_PADDING_PAGE = 0  # which SGLang gives to no request
_NO_RECOMPUTE = "prefill cannot be asked to compute a request again after a pause: send it anew"


class BootstrapServer(BaseKVBootstrapServer):
    def __init__(self, host: str, port: int) -> None:
        """The daemon is the bootstrap server."""


class _Manager(BaseKVManager):
    _SIDE: type[Sender | Receiver]

    def __init__(self, args: Any, *_: object) -> None:
        self.kv_args, self.worker = args, Worker.current()
        self._scheduler = self.worker.scheduler
        self.arriving: Arrival | None = None  # until SGLang has made its sender or receiver
        self._admitted: weakref.WeakSet[Any] = weakref.WeakSet()
        self.worker.when_attached(self._attach)

    def register_to_bootstrap(self) -> None:
        pass

    def _attach(self) -> None:
        caches.check_whole(self.worker.layers, self.kv_args)
        self.rows = Rows(self._scheduler.disagg_metadata_buffers, self.kv_args)
        hook(self._scheduler.request_retirer, "release", self._release)

    def _has_other_side(self, req: Any) -> bool:
        return bool(req.bootstrap_host != FAKE_BOOTSTRAP_HOST)

    def _sources(self, req: Any) -> list[str]:
        """Prefill has none. Raises ValueError if the request's address is malformed."""
        return []

    def _arrival(self, req: Any) -> Arrival:
        """Raises ValueError if the request's address or room is malformed."""
        sources = self._sources(req)
        _check_room(req)
        tag, inputs = self.worker.naming.prompt(req)
        inputs["version of the weights"] = self.worker.updates.digest
        inputs["number of prefill daemons in sources"] = b"%d" % len(sources or self.worker.daemons)
        return Arrival(len(req.origin_input_ids), tag, inputs, sources)

    def _release(self, original: Callable[..., None], req: Any, **kwargs: Any) -> None:
        """If SGLang turns a request away, the other server need not wait for it."""
        if req not in self._admitted and self._has_other_side(req):
            with contextlib.suppress(ValueError):
                _check_room(req)
                # With no tag, since the prompt may be a stub by now.
                self.arriving = Arrival(len(req.origin_input_ids), None, {}, self._sources(req))
                self._SIDE(self, "", req.bootstrap_room).clear()
        original(req, **kwargs)

    def _refuse(self, req: Any, error: object, status: HTTPStatus) -> None:
        prepare_abort(req, f"kvxferd: {error}", status_code=status)
        self._scheduler.request_retirer.retire_unadmitted(req)


def _check_room(req: Any) -> None:
    if type(req.bootstrap_room) is not int or not 1 <= req.bootstrap_room <= _ROOM_MAX:
        raise ValueError(f"bootstrap_room must be an integer from 1 to {_ROOM_MAX}")


class PrefillManager(_Manager):
    _SIDE = Sender
    deferred_bootstrap = None
    kv_shard_size, enable_all_cp_ranks_for_transfer = 1, False
    is_hybrid_mla_backend = False

    def new_slot(self) -> int:
        return next(self._slots) % (1 << 31)

    def free(self, held: list[Any]) -> None:
        if held:
            self._scheduler.tree_cache.apply_deferred_frees(held)
            held.clear()

    def window_pages(self, req: Any, known: int, reached: int, tokens: int) -> list[int | None]:
        """What a step adds to a table of `known` pages. Only the last window waits for a device."""
        size, window = self.worker.page_size, self.worker.window or 0
        end = -(-reached // size)
        first = min(max(known, (tokens - window) // size), end)
        row = self._scheduler.req_to_token_pool.req_to_token[req.kv.req_pool_idx]
        allocator, pages = self._scheduler.token_to_kv_pool_allocator, []
        if first < end:
            places = allocator.translate_swa_indices_for_transfer(
                row[first * size : reached : size]
            )
            pages = (places // size).tolist()
        return [*[None] * (first - known), *pages]

    def _attach(self) -> None:
        super()._attach()
        scheduler, rank = self._scheduler, self.worker.rank
        self.sends_rows = (rank.tp, rank.pp) == (0, rank.pp_size - 1)
        self._slots = itertools.count()
        self.worker.steps.enter = self._enter
        hook(scheduler.disagg_prefill_bootstrap_queue, "add", self._add)
        hook(scheduler, "optimistic_release_and_requeue", self._requeue)
        if not scheduler.tree_cache.disable:
            radix.DeferredFrees(scheduler)

    def _has_other_side(self, req: Any) -> bool:
        """Without a host, prefill answers by itself."""
        return req.bootstrap_host is not None and super()._has_other_side(req)

    def _add(self, original: Callable[..., None], req: Any, *args: Any) -> None:
        if self._has_other_side(req):
            try:
                self.arriving = self._arrival(req)
            except ValueError as error:
                if not is_aborted(req):
                    return self._refuse(req, error, HTTPStatus.BAD_REQUEST)
        original(req, *args)
        return self._admitted.add(req)

    def _enter(self, batch: Any, metadata: SimpleNamespace) -> kvxferd.Step:
        senders = [sender_of(req) for req in batch.reqs]
        if any(senders):
            try:
                with self.worker.engine.batch():
                    return self._enter_with(senders, batch, metadata)
            except ValueError as error:
                log.error("A step's sends are cancelled: %s", error)
                for sender in filter(None, senders):
                    sender.fail(f"kvxferd: {error}")
        return self.worker.engine.step([], metadata).__enter__()

    def _enter_with(
        self, senders: list[Sender | None], batch: Any, metadata: SimpleNamespace
    ) -> kvxferd.Step:
        """The client reads the pages when the device has got this far, and nothing waits."""
        pool, groups = self._scheduler.req_to_token_pool, self.worker.layout.groups
        lengths = list(map(sum, zip(batch.prefix_lens, batch.extend_lens, strict=True)))
        for sender, length in zip(senders, lengths, strict=True):
            if sender:
                sender.reach(length)
        for sender, req in zip(senders, batch.reqs, strict=True):
            if sender and sender.is_open and "window" in groups:
                sender.extend_window(req)
        rows, size = batch.req_pool_indices, self.worker.page_size
        metadata.kv_seq_lens_host_values = lengths
        metadata.q_seq_lens_host_values = batch.extend_lens
        if "full" in groups:
            places = pool.req_to_token[rows, : max(lengths) : size]  # a copy
            metadata.block_table = places.floor_divide_(size)
        if "state" in groups:
            metadata.linear_state_indices = pool.req_index_to_mamba_index_mapping[rows]
        slots = [sender.slot if sender else None for sender in senders]
        return self.worker.engine.step(metadata=metadata, slots=slots).__enter__()

    def _requeue(self, original: Callable[..., None], req: Any) -> None:
        if sender := sender_of(req):
            sender.restart()
        original(req)


class _OneRank:
    """For any prefill server, since a daemon finds a request on whichever DP rank has it."""

    dp_size = 1

    def get(self, address: str) -> "_OneRank":
        return self


class DecodeManager(_Manager):
    _SIDE = Receiver
    prefill_info_table = _OneRank()

    def tables(self, pages: Any, states: list[Any], tokens: int, have: int) -> tuple[_Tables, int]:
        """A receive's `blocks` and `have`. SGLang gives only the pages that are to be written."""
        count = -(-tokens // self.worker.page_size)
        tables: _Tables = {"full": [_PADDING_PAGE] * (count - len(pages)) + pages.tolist()}
        if have == tokens and "state" in self.worker.layout.groups:
            # The radix cache has every page, but the state must come, and does so only with
            # tokens. So the last page's go to the padding page, which no other entry may name.
            have = (count - 1) * self.worker.page_size
            tables["full"] = [*[_PADDING_PAGE + 1] * (count - 1), _PADDING_PAGE]
        for kind, given in zip(self.kv_args.state_types, states, strict=True):
            if kind == StateType.SWA:
                tables["window"] = [None] * (count - len(given)) + given.tolist()
            elif kind == StateType.MAMBA:
                tables["state"] = [int(given[0])]
        return {group: tables[group] for group in self.worker.layout.groups}, have

    def _attach(self) -> None:
        super()._attach()
        hook(self._scheduler.disagg_decode_prealloc_queue, "add", self._add)
        if self.worker.window and self.worker.args.disaggregation_decode_enable_radix_cache:
            radix.keep_own_windows(self.worker)

    def _add(self, original: Callable[..., None], req: Any, **kinds: bool) -> None:
        # A request that was retracted for lack of room comes back from SGLang's own copy.
        if self._has_other_side(req) and not kinds.get("is_retracted"):
            if kinds.get("is_rebootstrap"):
                return self._refuse(req, _NO_RECOMPUTE, HTTPStatus.SERVICE_UNAVAILABLE)
            try:
                self.arriving = self._arrival(req)
            except ValueError as error:
                return self._refuse(req, error, HTTPStatus.BAD_REQUEST)
        original(req, **kinds)
        return self._admitted.add(req)

    def _sources(self, req: Any) -> list[str]:
        host, port = req.bootstrap_host, req.bootstrap_port
        try:
            if not isinstance(host, str) or type(port) is not int:
                raise ValueError("they must be a string and an integer")
            bracketed = f"[{host}]" if ":" in host and not host.startswith("[") else host
            sources = kvxferd.parse_sources(f"{bracketed}:{port}")
        except ValueError as error:
            raise ValueError(f"bootstrap_host and bootstrap_port: {error}") from None
        return self.worker.options.sources.get(sources[0], sources)


def _manager(args: Any, mode: Any, *_: object) -> _Manager:
    return (PrefillManager if mode.value == "prefill" else DecodeManager)(args)


CLASSES = {
    "MANAGER": _manager,
    "SENDER": Sender,
    "RECEIVER": Receiver,
    "BOOTSTRAP_SERVER": BootstrapServer,
}
