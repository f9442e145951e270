"""The adapter in one scheduler process: its connection to the daemon, and its hooks.

Each hook is on one object of this scheduler where it can be, so that nothing else is changed.
"""

import functools
import secrets
import socket
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.runtime_context import get_parallel, get_server_args

import kvxferd
from kvxferd.engines._naming.names import as_settings, fingerprint
from kvxferd.engines._sglang import caches
from kvxferd.engines._sglang.naming import Naming
from kvxferd.engines._sglang.options import read_options, refuse_encoder_decoder, refuse_unsupported
from kvxferd.engines._sglang.releases import log, moved
from kvxferd.engines._sglang.steps import Steps
from kvxferd.engines._sglang.updates import WeightUpdates

_Value = TypeVar("_Value")


def hook(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """From now on `owner.name(...)` is `around(the original, ...)`."""
    try:
        setattr(owner, name, functools.partial(around, getattr(owner, name)))
    except AttributeError:
        raise RuntimeError(moved(f"{type(owner).__name__}.{name}")) from None


def _hook_updater(name: str, around: Callable[..., Any]) -> None:
    """Its class has slots, and the scheduler binds its methods while it loads."""
    original = getattr(SchedulerWeightUpdaterManager, name)
    setattr(SchedulerWeightUpdaterManager, name, lambda *args: around(original, *args))


def _gather(value: _Value) -> list[_Value]:
    """Each of the server's workers calls it, and gets the values of all."""
    world = get_parallel().world_group
    values = [value] * world.world_size
    if len(values) > 1:
        torch.distributed.all_gather_object(values, value, world.cpu_group)
    return values


class _Report(NamedTuple):
    """What each of a server's workers tells the others at start."""

    server: str
    secret: str
    model: str
    planes: dict[caches.Key, list[kvxferd.Plane]]


class Worker:
    """Make it before the scheduler loads the model, and call `attach` afterwards."""

    _current: ClassVar["Worker | None"] = None

    engine: kvxferd.Engine
    steps: Steps
    layers: dict[caches.Key, dict[kvxferd.Plane, torch.Tensor]]  # of this pipeline stage
    layout: kvxferd.Layout

    def __init__(self, scheduler: Any) -> None:
        self.scheduler, self.options = scheduler, read_options()
        server_args = get_server_args()
        self.args = args = resolved_view(server_args)
        refuse_unsupported(args)
        self._config, self._draft = ModelConfig.from_server_args(server_args), None
        refuse_encoder_decoder(self._config)
        if args.speculative_algorithm and args.speculative_draft_model_path:
            self._draft = ModelConfig.from_server_args(
                server_args,
                model_path=args.speculative_draft_model_path,
                model_revision=args.speculative_draft_model_revision,
                is_draft_model=True,
            )
        self.naming = Naming(args, self._config, self._draft, self.options.model)
        self.updates = WeightUpdates()
        self._waiting: list[Callable[[], None]] = []
        hook(scheduler, "get_internal_state", self._tell_address)
        hook(scheduler, "record_weight_version_change", self.updates.recorded)
        _hook_updater("begin_weight_update", self.updates.session_begins)
        _hook_updater("_observe_weight_load", self.updates.loading)
        hook(scheduler, "_run_lora_update", self._loras_updated)
        Worker._current = self

    @classmethod
    def current(cls) -> "Worker":
        if cls._current is None:
            advice = "If you set SGLANG_PLUGINS, list kvxferd there"
            raise RuntimeError(f"{moved('Scheduler.__init__')}. {advice}")
        return cls._current

    def attach(self) -> None:
        parallel, runner = get_parallel(), self.scheduler.tp_worker.model_runner
        self.rank = kvxferd.Rank(
            tp=parallel.attn_tp_rank,
            tp_size=parallel.attn_tp_size,
            pp=parallel.pp_rank,
            pp_size=parallel.pp_size,
            dp=parallel.dp_rank or 0,
            dp_size=parallel.num_dp_ranks,
        )
        self.layers = dict(sorted(self._describe().items()))
        first, planes = self._meet_other_workers(self.naming.finish(runner.model))
        self._secret, order = first.secret, sorted(planes)
        start = order.index(next(iter(self.layers)))
        self.numbers = dict(zip(self.layers, range(start, len(order)), strict=False))
        self.page_size: int = self.scheduler.token_to_kv_pool_allocator.page_size
        self.layout = kvxferd.Layout.of([planes[key] for key in order], block_size=self.page_size)
        self.engine = kvxferd.connect(
            self.options.socket,
            model=first.model,
            name=first.server,
            rank=self.rank,
            settings=as_settings(self.naming.parts | self._shape_settings()),
            announces=True,
            wait_seconds=self.options.daemon_wait_seconds,
        )
        tensors = [{p.name: tensor for p, tensor in s.items()} for s in self.layers.values()]
        self.engine.register(self.layout, tensors, layers=range(start, start + len(tensors)))
        self.daemons = list(dict.fromkeys(_gather(self.engine.address)))
        log.info("kvxferd calls this model %s. Daemons: %s", first.model, ", ".join(self.daemons))
        if not self.naming.is_certain:
            log.warning(
                "kvxferd cannot read these weights, so it names them by their address and leaves "
                'the prefix pool alone. Set "model" in KVXFERD_SGLANG to a name that changes with '
                "them"
            )
        self._note_loras()
        self._first_loras = self.naming.all_loras()
        # With micro-batches, a layer's attention runs once for each.
        signals = {} if self.args.enable_two_batch_overlap else self.numbers
        self.steps = Steps(self.engine, self.rank, signals)
        hook(self.scheduler.model_worker, "forward_batch_generation", self.steps.forward)
        hook(runner.attn_backend, "forward", self.steps.attention)
        for action in self._waiting:
            action()

    def when_attached(self, action: Callable[[], None]) -> None:
        """SGLang makes the back end and the linker while it loads, and may make a linker later."""
        if hasattr(self, "steps"):
            action()
        else:
            self._waiting.append(action)

    def pool_salt(self) -> bytes:
        """SGLang's keys name neither an update of the weights, nor an adapter's contents."""
        update = self.updates.count and [self._secret, self.updates.count]
        return bytes.fromhex(fingerprint([update, self._first_loras]))

    def _describe(self) -> dict[caches.Key, dict[kvxferd.Plane, torch.Tensor]]:
        scheduler, tp_size = self.scheduler, self.rank.tp_size
        allocator = scheduler.token_to_kv_pool_allocator
        windows = kv_storage_of(scheduler.req_to_token_pool, allocator).retained_window_lengths()
        self.window: int | None = max(windows.values(), default=None)
        layers = caches.describe(allocator.get_kvcache(), self._config, tp_size, self.window)
        draft = scheduler.draft_worker and scheduler.draft_worker.primary_draft_kv_pool
        if draft is not None:
            layers |= caches.describe(
                draft, self._draft or self._config, tp_size, self.window, True
            )
        return layers

    def _meet_other_workers(
        self, model: str
    ) -> tuple[_Report, dict[caches.Key, list[kvxferd.Plane]]]:
        """Returns the first worker's report, and the planes of all pipeline stages."""
        server = f"{socket.gethostname()}:{self.args.port}"
        planes = {key: list(layer) for key, layer in self.layers.items()}
        reports = _gather(_Report(server, secrets.token_hex(16), model, planes))
        if any(report.model != model for report in reports):
            raise ValueError("kvxferd: this server's nodes have different files for the model")
        return reports[0], {key: each for r in reports for key, each in r.planes.items()}

    def _shape_settings(self) -> dict[str, Any]:
        """Those that may differ between the two sides, except with some caches."""
        found: dict[str, Any] = {"the sliding window": self.window}
        if any(key.state for key in self.layers):
            found["the attention's TP size"] = self.rank.tp_size
        if any(plane.name == "indexer" for layer in self.layers.values() for plane in layer):
            found["--page-size"] = self.page_size
        return found

    def _tell_address(self, original: Callable[..., Any], *args: Any) -> Any:
        """For `kvxferd route`, which reads it in /server_info."""
        reply = original(*args)
        reply.internal_state["kvxferd_source"] = self.engine.address
        return reply

    def _loras_updated(self, original: Callable[..., Any], *args: Any) -> Any:
        result = original(*args)
        self._note_loras()
        return result

    def _note_loras(self) -> None:
        if self.args.enable_lora:
            self.naming.loras_changed(self.scheduler.tp_worker.model_runner.lora_manager.lora_refs)
