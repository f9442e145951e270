"""A worker's place in its engine, and what it learns from the other pipeline stages at start."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

import torch
from vllm import distributed
from vllm.config import VllmConfig

import kvxferd

_Value = TypeVar("_Value")


def own_rank(config: VllmConfig) -> kvxferd.Rank:
    parallel = config.parallel_config
    return kvxferd.Rank(
        tp=distributed.get_tensor_model_parallel_rank(),
        tp_size=parallel.tensor_parallel_size,
        pp=own_stage(config),
        pp_size=parallel.pipeline_parallel_size,
        dp=parallel.data_parallel_rank,
        dp_size=parallel.data_parallel_size,
    )


def own_stage(config: VllmConfig) -> int:
    has_stages = config.parallel_config.pipeline_parallel_size > 1
    return distributed.get_pp_group().rank_in_group if has_stages else 0


def gather(config: VllmConfig, value: _Value) -> list[_Value]:
    """Each stage's value, in order. Every stage calls it."""
    values = [value] * config.parallel_config.pipeline_parallel_size
    if len(values) > 1:
        torch.distributed.all_gather_object(values, value, distributed.get_pp_group().cpu_group)
    return values


@contextlib.contextmanager
def failing_together(config: VllmConfig) -> Iterator[None]:
    """If one stage raises, all do. The others would wait for it in the next `gather`, and vLLM
    reports a worker's error only when the workers before it have answered."""
    try:
        yield
    except Exception as error:
        gather(config, str(error) or repr(error))
        raise
    for stage, problem in enumerate(gather(config, "")):
        if problem:
            raise RuntimeError(f"kvxferd: pipeline stage {stage} cannot start: {problem}")
