"""A vLLM plugin with plain PyTorch in place of the CPU kernels that the official wheel lacks.

It serves sampling and logprobs, but no drafts. All else, from HTTP to the connector's hooks, is
vLLM's.
"""

import inspect
import os

import numpy as np
import torch

_KERNELS = {}


def install():
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    # This selects the model runner that needs no Triton.
    CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
    CpuPlatform.uses_standalone_cpu_model_runner = classmethod(lambda _: True)
    # With a topology, the NIXL connector pins the workers of every server to one core.
    CpuPlatform.discover_numa_topology = classmethod(lambda _: [])
    update = CpuPlatform.check_and_update_config

    def update_and_fork(_, config):
        """As on a GPU. Each spawned process would take ten seconds to import vLLM again."""
        update(config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    CpuPlatform.check_and_update_config = classmethod(update_and_fork)
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _gather_rows, _scatter_rows
    for name, function in _KERNELS.items():
        setattr(torch.ops._C, name, function)
    CpuPlatform.validate_request = staticmethod(_refuse_long_lists)
    _sample_without_compiling()


def _refuse_long_lists(_, params):
    """vLLM checks these only in the worker, which dies of it."""
    from vllm.exceptions import VLLMValidationError
    from vllm.v1.worker.cpu import logits_processors as limits

    most = {
        "allowed_token_ids": limits.MAX_NUM_ALLOWED_TOKEN_IDS,
        "logit_bias": limits.MAX_NUM_LOGIT_BIAS_TOKENS,
    }
    if getattr(params, "min_tokens", 0):  # half of the room is left for the model's own
        most["stop_token_ids"] = limits.MAX_NUM_STOP_TOKEN_IDS // 2
    for name, count in most.items():
        if len(getattr(params, name, None) or ()) > count:
            raise VLLMValidationError(f"{name} may have at most {count} tokens", parameter=name)


def _sample_without_compiling():
    """vLLM compiles these even in eager mode, which needs a C++ compiler and a long wait."""
    from vllm.v1.worker.cpu import logprob, sampler

    for module in (logprob, sampler):
        for name, value in list(vars(module).items()):
            if inspect.isfunction(value) and hasattr(value, "_torchdynamo_orig_callable"):
                setattr(module, name, inspect.unwrap(value))


def _gather_rows(group, rows, dim, sizes):
    """For experts over DP ranks, which vLLM has for GPUs only."""
    if isinstance(rows, list):
        return [_gather_rows(group, part, dim, sizes) for part in rows]
    every = rows.new_zeros(sum(sizes), *rows.shape[1:])
    every.split(list(sizes))[group.rank_in_group].copy_(rows)
    return group.all_reduce(every)


def _scatter_rows(group, every, dim, sizes):
    return group.all_reduce(every.clone()).split(list(sizes), dim)[group.rank_in_group]


def _kernel(function):
    _KERNELS[function.__name__] = function
    return function


def _sequences(states, starts):
    """Each sequence's row in the batch, its row in the runner's state, and its tokens."""
    starts = starts.tolist()
    return [(row, s, slice(starts[row], starts[row + 1])) for row, s in enumerate(states.tolist())]


@_kernel
def init_cpu_memory_env(*_):
    pass


@_kernel
def get_scheduler_metadata(*_):
    return torch.empty(0)


def _packed_keys(cache):
    """As [blocks, heads, tokens, dim]. Like vLLM's own kernels, it stores them transposed."""
    blocks, heads, tokens, dim = cache.shape
    return cache.view(blocks, heads, dim, tokens).transpose(2, 3)


@_kernel
def cpu_attn_reshape_and_cache(key, value, keys, values, slots, *_):
    (real,) = torch.nonzero(slots >= 0, as_tuple=True)
    blocks, offsets = slots[real] // keys.shape[2], slots[real] % keys.shape[2]
    _packed_keys(keys)[blocks, :, offsets] = key[real]
    values[blocks, :, offsets] = value[real]


@_kernel
def cpu_attention_with_kv_cache(
    query, keys, values, output, starts, lengths, scale, causal, alibi, window, tables, cap, *_
):
    assert (bool(causal), alibi, cap) == (True, None, 0)
    for row, length, new in _sequences(lengths, starts):
        places = torch.arange(length)
        distances = places[length - (new.stop - new.start) :, None] - places
        seen = (distances >= 0) & (distances < (window if window > 0 else length))
        places, seen = places[seen.any(0)], seen[:, seen.any(0)]
        blocks, offsets = tables[row, places // keys.shape[2]], places % keys.shape[2]
        inputs = query[new], _packed_keys(keys)[blocks, :, offsets], values[blocks, :, offsets]
        output[new] = torch.nn.functional.scaled_dot_product_attention(
            *(part.transpose(0, 1)[None] for part in inputs), seen, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)


@_kernel
def causal_conv1d_update_cpu_vec(inputs, states, weight, bias, activation, rows, *_):
    assert (inputs.dim(), bias, activation) == (2, None, None)
    window = torch.cat([states[rows], inputs[..., None]], -1)
    states[rows] = window[..., 1:]
    return (window * weight).sum(-1)


@_kernel
def prepack_moe_weight(weight, output, _):
    output.copy_(weight)


@_kernel
def cpu_fused_moe(output, inputs, ups, downs, up_bias, down_bias, weights, experts, skip, kind, _):
    assert (up_bias, down_bias, skip, kind) == (None, None, False, "silu")
    output.zero_()
    for expert, (up, down) in enumerate(zip(ups, downs, strict=True)):
        gate, values = (inputs @ up.T).chunk(2, -1)
        share = (weights * (experts == expert)).sum(-1, keepdim=True)
        output += share * ((torch.nn.functional.silu(gate) * values) @ down.T)


@_kernel
def apply_logit_bias_cpu(logits, states, positions, *tables):
    allowed, allowed_ids, biased, biased_ids, biases, min_lengths, stops, may_stop, stop_ids, _ = (
        tables
    )
    tokens = torch.arange(logits.shape[1])
    for row, state, position in zip(logits, states.tolist(), positions.tolist(), strict=True):
        if allowed[state]:
            row[~torch.isin(tokens, allowed_ids[state, : allowed[state]])] = -torch.inf
        row.index_add_(0, biased_ids[state, : biased[state]], biases[state, : biased[state]])
        if position + 1 < min_lengths[state]:
            stop = torch.isin(tokens, stop_ids[state, : stops[state]])
            # A grammar that is complete leaves no other token.
            if not may_stop[state] or row[~stop].isfinite().any():
                row[stop] = -torch.inf


@_kernel
def gumbel_sample_cpu(logits, states, temperatures, seeds, positions, unscaled, *_):
    """A token's noise depends only on its request's seed and its position, not on the batch."""
    sampled, temperatures = logits.argmax(-1), temperatures.tolist()
    for row, state in enumerate(states.tolist()):
        if state >= 0 and (temperature := temperatures[state]):
            numbers = np.random.default_rng([int(seeds[state]) % 2**64, int(positions[row])])
            noise = torch.from_numpy(numbers.gumbel(size=logits.shape[1]))
            sampled[row] = (logits[row] / (temperature if unscaled else 1) + noise).argmax()
    return sampled


@_kernel
def get_prompt_logprobs_token_ids_cpu(count, starts, states, computed, tokens):
    """Each token's successor. A sequence's last has none, and vLLM drops its row."""
    successors = torch.zeros(count, dtype=torch.int64)
    for _, state, new in _sequences(states, starts):
        following = tokens[state, computed[state] + 1 :][: new.stop - new.start]
        successors[new][: len(following)] = following
    return successors


@_kernel
def gather_block_table_cpu(tables, output, states, lengths, _):
    for row, state in enumerate(states.tolist()):
        output[row, : lengths[state]] = tables[state, : lengths[state]]


@_kernel
def compute_slot_mapping_cpu(tables, slots, states, starts, positions, size, enabled, padding):
    slots.fill_(padding)
    for _, state, new in _sequences(states, starts) if enabled else ():
        slots[new] = tables[state, positions[new] // size] * size + positions[new] % size


@_kernel
def prepare_prefill_inputs_cpu(inputs, _, states, starts, tokens, prompt_lengths, computed):
    for _, state, new in _sequences(states, starts):
        if (first := int(computed[state])) < prompt_lengths[state]:
            inputs[new] = tokens[state, first : first + new.stop - new.start]


@_kernel
def prepare_pos_seq_lens_cpu(states, starts, computed, positions, lengths):
    lengths.zero_()
    for row, state, new in _sequences(states, starts):
        lengths[row] = computed[state] + new.stop - new.start
        positions[new] = torch.arange(computed[state], lengths[row])


@_kernel
def combine_sampled_and_draft_tokens_cpu(inputs, states, last, starts, lengths, prompt_lengths, *_):
    for row, state, new in _sequences(states, starts):
        if lengths[row] > prompt_lengths[state]:
            inputs[new.stop - 1] = last[state].item()
    return starts[1 : len(states) + 1].long() - 1


@_kernel
def post_update_cpu(states, computed, last, _, sampled, counts, rejected, starts, tokens, totals):
    for row, state in enumerate(states.tolist()):
        if state < 0:
            continue
        if counts[row]:
            last[state] = tokens[state, totals[state]] = sampled[row, 0]
            totals[state] += 1
        if starts is not None:
            computed[state] += starts[row + 1] - starts[row] - rejected[row]
