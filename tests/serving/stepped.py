"""Real vLLM engines on small random models, which a test steps by hand.

vLLM keeps its connector in a global, so each has a process. A fork server imports vLLM for all.
"""

import collections
import json
import multiprocessing
import os
import random
import time
import traceback
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from support.waiting import WAIT_SECONDS
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.config import KVTransferConfig
from vllm.model_executor.models import transformers as backend  # noqa: F401
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import Request
from vllm.v1.worker import cpu_worker  # noqa: F401

from kvxferd._cli.launch import die_with_parent
from serving.processes import BLOCK

NEW = 8
_ANSWER_SECONDS = 200
_TINY = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,  # so that the tokens depend on the whole prompt
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
}
_SLIDING = ["sliding_attention", "full_attention"] * 2
MODELS = {
    "plain": ("llama", {}),
    "one head": ("llama", {"num_key_value_heads": 1}),
    "windows": ("gemma3_text", {"sliding_window": 40, "layer_types": _SLIDING}),
    "state": (
        "lfm2",
        {"layer_types": ["conv", "full_attention"] * 2, "conv_dim": 128, "block_dim": 128},
    ),
    "buffer": ("llama", {}),
    "experts": ("mixtral", {"num_local_experts": 2, "num_experts_per_tok": 1}),
}


_numbers = random.Random(6)


def prompt_of(tokens):
    return [_numbers.randrange(3, 256) for _ in range(tokens)]


def save_model(folder, kind):
    model_type, options = MODELS[kind]
    path = folder / kind.replace(" ", "-")
    if not path.exists():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **_TINY | options)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
    return str(path)


class _Driver:
    def __init__(self, model, transfer, environment=(), **options):
        os.environ.update(environment)
        defaults = {
            "dtype": "float32",
            "enforce_eager": True,
            "skip_tokenizer_init": True,
            "compilation_config": {"custom_ops": ["none"]},
            "block_size": BLOCK,
            "kv_cache_memory_bytes": 8 << 20,
            "max_model_len": 512,
            "max_num_seqs": 8,
            "max_num_batched_tokens": 2 * BLOCK,
            "kv_transfer_config": transfer and KVTransferConfig(**transfer),
        }
        if Path(model).name == "buffer":  # with a prefix hit, it would lack the last tokens
            classes = {"LlamaForCausalLM": "serving.circular:LlamaWithBuffer"}
            defaults |= {"model_class_overrides": classes, "enable_prefix_caching": False}
        self.engine = LLMEngine.from_engine_args(EngineArgs(model, **defaults | options))
        self.scheduler = self.engine.engine_core.engine_core.scheduler
        self.outputs = {}
        self._outcomes = collections.Counter()
        self._count_outcomes()

    def add(self, id, prompt, new=NEW, params=None, **options):
        extra = None if params is None else {"kv_transfer_params": params}
        options = {"temperature": 0, "ignore_eos": True, "max_tokens": new, **options}
        self.outputs.pop(id, None)
        sampling = SamplingParams(extra_args=extra, **options)
        self.engine.add_request(id, {"prompt_token_ids": prompt}, sampling)

    def step(self, times=1):
        for _ in range(times):
            self.outputs |= {out.request_id: out for out in self.engine.step() if out.finished}

    def finish(self, id):
        """Its tokens, or None after an error; how many it did not compute; its params."""
        self._step_until(lambda: id in self.outputs)
        out = self.outputs[id]
        tokens = None if out.outputs[0].finish_reason == "error" else list(out.outputs[0].token_ids)
        return tokens, out.num_cached_tokens, out.kv_transfer_params

    def logprobs(self, id):
        """By token, for each place in a finished request's prompt and answer."""
        out = self.outputs[id]
        places = [*out.prompt_logprobs, *out.outputs[0].logprobs]
        return [{token: each.logprob for token, each in (p or {}).items()} for p in places]

    def run(self, seconds):
        """Steps for that long. Returns the ids of all requests that have finished."""
        end = time.monotonic() + seconds
        self._step_until(lambda: time.monotonic() > end)
        return set(self.outputs)

    def reject(self, params, id="rejected", prompt=(0,)):
        """As vLLM's HTTP server does for a request to decode that gets no answer. With its own
        prompt, as a paused engine does."""
        core = self.engine.engine_core.engine_core
        sampling = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": params})
        core.add_request(Request(id, list(prompt), sampling, None, abort_immediately=True))

    def pause(self, paused):
        """Returns whether the engine still has work, which vLLM's /pause would wait for."""
        self.scheduler.set_pause_state(PauseState.PAUSED_ALL if paused else PauseState.UNPAUSED)
        self.step(3)
        return self.scheduler.has_requests()

    def until_idle(self):
        """What vLLM's /pause and /sleep wait for."""
        self._step_until(lambda: not self.scheduler.has_requests())

    def set_can_prefill(self, can):
        """As on an Ascend device, for the scheduler."""
        self.scheduler.connector._settings.can_prefill = can

    def set_chunked_prefill(self, enabled):
        self.scheduler.scheduler_config.enable_chunked_prefill = enabled

    def outcomes(self):
        """What the connector has counted since the last call."""
        taken, self._outcomes = self._outcomes, collections.Counter()
        return dict(taken)

    def abort(self, id):
        self.engine.abort_request([id])

    def preempt(self):
        while self.scheduler.running:
            self.scheduler._preempt_request(self.scheduler.running.pop(), time.monotonic())

    def spoil_free_blocks(self):
        """As later requests would."""
        pool = self.scheduler.kv_cache_manager.block_pool
        free = [block.block_id for block in pool.free_block_queue.get_all_free_blocks()]
        pool.evict_blocks(set(free))
        runner = self.engine.model_executor.driver_worker.worker.model_runner
        with torch.inference_mode():
            for cache in runner.kv_caches:
                cache[free] = 3

    def skip_layer_hooks(self):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        get_kv_transfer_group().has_connector_metadata = lambda: False

    def forget_prefixes(self, pool_too=False):
        assert self.engine.reset_prefix_cache(reset_connector=pool_too)

    def model_name(self):
        connector = self.scheduler.connector
        children = getattr(connector, "sub_connectors", [connector])
        return next(child._settings.name.model for child in children if hasattr(child, "_settings"))

    def call_engine(self, method, *arguments, **options):
        getattr(self.engine, method)(*arguments, **options)

    def used_blocks(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

    def drain(self):
        self.until_idle()
        return self.used_blocks()

    def _count_outcomes(self):
        update = self.scheduler.update_from_output

        def counting(scheduled, output):
            if stats := getattr(output.kv_connector_output, "kv_connector_stats", None):
                ours = stats.data.get("KvxferdConnector", stats)  # as a child, or alone
                self._outcomes.update({key: len(times) for key, times in ours.data.items()})
            return update(scheduled, output)

        self.scheduler.update_from_output = counting

    def _step_until(self, condition):
        deadline = time.monotonic() + WAIT_SECONDS
        while not condition():
            assert time.monotonic() < deadline, "the engine is stuck"
            self.step()
            time.sleep(0.001)


def _serve(pipe, arguments, options):
    die_with_parent()
    try:
        driver = _Driver(*arguments, **options)
        pipe.send((None, None))
        while call := pipe.recv():
            pipe.send((getattr(driver, call[0])(*call[1], **call[2]), None))
        driver.engine.engine_core.shutdown()
    except BaseException:  # noqa: BLE001
        pipe.send((None, traceback.format_exc()))
    os._exit(0)


class Stepped:
    """Has the methods of `_Driver`. The first call waits for the engine's start."""

    def __init__(self, *arguments, **options):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, arguments, options))
        self._process.start()
        theirs.close()
        self._starting = True

    def __getattr__(self, name):
        def call(*arguments, **options):
            self.ready()._pipe.send((name, arguments, options))
            return self._answer()

        return call

    def ready(self):
        if self._starting:
            self._starting = False
            self._answer()
        return self

    def close(self):
        if self._process.is_alive():
            self._pipe.send(None)
        self._process.join(WAIT_SECONDS)
        self._process.kill()
        self._pipe.close()

    def _answer(self):
        assert self._pipe.poll(_ANSWER_SECONDS), "the engine does not answer"
        value, error = self._pipe.recv()
        if error is not None:
            self._process.join()
            raise RuntimeError(error)
        return value


def fine_tune(folder):
    """One row of one matrix, in place."""
    path = Path(folder, "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    weights["model.layers.0.self_attn.v_proj.weight"][17] += 9
    save_file(weights, path, {"format": "pt"})


def save_adapter(folder, seed, prefix="model"):
    folder.mkdir(exist_ok=True)
    torch.manual_seed(seed)
    name = f"base_model.model.{prefix}.layers.0.self_attn.v_proj.lora_{{}}.weight"
    weights = {name.format("A"): torch.randn(8, 128), name.format("B"): torch.randn(64, 8)}
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)
