"""A real model's time to its first token, with most of the prompt in the prefix pool."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers

import kvxferd
from benchmarks.cluster_load import await_uploads, running_store
from kvxferd._cli.bench.rig import WrongBytesError
from kvxferd._cli.launch import LocalDaemon, private_daemon
from kvxferd._cli.main import DEMO_MODEL
from kvxferd.engines.transformers import PagedModel

_TOKENS, _BLOCK_TOKENS = 2048, 16
_POOLED_BLOCKS = int(0.9 * _TOKENS) // _BLOCK_TOKENS
_LOAD_SHARE = 0.8  # of the time that the rest of the prompt takes
_NEW_TOKENS = 8
_WAYS = ("resident", "overlapped", "loaded_first")


def measure(repeats: int) -> dict[str, float]:
    return _Bench().measure(repeats)


def from_another_node(repeats: int) -> dict[str, float]:
    return _Bench().from_another_node(repeats)


class _Bench:
    def __init__(self) -> None:
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            DEMO_MODEL, dtype=torch.float32
        )
        text = " ".join(f"Crate {n} holds {n * n % 97} pears." for n in range(400))
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(DEMO_MODEL)
        self._prompt = tokenizer(text)["input_ids"][:_TOKENS]
        config = self._model.config
        token_bytes = (
            config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 4
        )
        self._pooled_bytes = _POOLED_BLOCKS * _BLOCK_TOKENS * token_bytes

    def measure(self, repeats: int) -> dict[str, float]:
        pooled_bytes = self._pooled_bytes
        # The pool has room for the prefix alone, so every run finds the same share in it.
        with (
            private_daemon(pool={"host_bytes": pooled_bytes}) as daemon,
            kvxferd.connect(daemon.socket, model="bench") as engine,
        ):
            self._fill_pool(paged := self._paged(engine))
            compute = statistics.median(self._run(paged, "resident", 1)[0] for _ in range(repeats))
        rate = int(pooled_bytes / (_LOAD_SHARE * compute))
        pool = {"host_bytes": pooled_bytes, "load_rate_bytes_per_second": rate}
        with (
            private_daemon(pool=pool) as daemon,
            kvxferd.connect(daemon.socket, model="bench") as engine,
        ):
            self._fill_pool(paged := self._paged(engine))
            runs = [{way: self._run(paged, way, 1)[0] for way in _WAYS} for _ in range(repeats)]
            for layer in paged.cache:
                for plane in layer.values():
                    plane.zero_()
            self._check_tokens(paged)
        return {f"{way}_ms": statistics.median(run[way] for run in runs) * 1e3 for way in _WAYS}

    def from_another_node(self, repeats: int) -> dict[str, float]:
        """Each run is on a new node. Pools have room for the prefix alone, so the store never has
        more."""
        with running_store(4 * self._pooled_bytes) as (_, settings):
            settings["pool"] = {"host_bytes": self._pooled_bytes}

            @contextlib.contextmanager
            def new_node() -> Iterator[tuple[LocalDaemon, kvxferd.Engine]]:
                with (
                    private_daemon(**settings) as daemon,
                    kvxferd.connect(daemon.socket, model="bench") as engine,
                ):
                    yield daemon, engine

            with new_node() as (daemon, engine):
                self._fill_pool(self._paged(engine))
                await_uploads(daemon)
            shared, resident, full = [], [], []
            for _ in range(repeats):
                with new_node() as (_, engine):
                    paged = self._paged(engine)
                    shared.append(self._run(paged, "overlapped", 1)[0])
                    resident.append(self._run(paged, "resident", 1)[0])
                began = time.monotonic()
                self._plain_tokens(1)
                full.append(time.monotonic() - began)
            with new_node() as (_, engine):
                self._check_tokens(self._paged(engine))
        return {
            "shared_ms": statistics.median(shared) * 1e3,
            "resident_ms": statistics.median(resident) * 1e3,
            "full_ms": statistics.median(full) * 1e3,
        }

    def _check_tokens(self, paged: PagedModel) -> None:
        if self._run(paged, "overlapped", _NEW_TOKENS)[1] != self._plain_tokens(_NEW_TOKENS):
            raise WrongBytesError("the tokens differ from those of plain transformers")

    def _plain_tokens(self, count: int) -> list[int]:
        ids = torch.tensor([self._prompt])
        options = {"max_new_tokens": count, "do_sample": False}
        output = self._model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return list(output[0, _TOKENS:].tolist())

    def _paged(self, engine: kvxferd.Engine) -> PagedModel:
        return PagedModel(self._model, engine, _TOKENS // _BLOCK_TOKENS + 1, staged=True)

    def _fill_pool(self, paged: PagedModel) -> None:
        with paged.request("fill", self._prompt) as request:
            request.generate(max_new_tokens=1, do_sample=False)

    def _run(self, paged: PagedModel, way: str, new_tokens: int) -> tuple[float, list[int]]:
        with paged.request(way, self._prompt) as request:
            began = time.monotonic()
            if way != "overlapped" and (load := request.load_prefix()):
                load.result()
            if way == "resident":
                began = time.monotonic()
            tokens = request.generate(max_new_tokens=new_tokens, do_sample=False)
            seconds = time.monotonic() - began
            if request.reused_tokens != _POOLED_BLOCKS * _BLOCK_TOKENS:
                raise RuntimeError(f"the pool gave {request.reused_tokens} tokens")
        return seconds, tokens


if __name__ == "__main__":
    _Bench()  # fetches the model
