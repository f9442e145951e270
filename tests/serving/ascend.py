"""Definitions from vllm-ascend's published source, run one by one, since it cannot be imported."""

import __future__

import ast

from vllm import envs, forward_context
from vllm.config import get_current_vllm_config_or_none
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.kv_cache_layout import KVCacheLayout

from serving.install import ASCEND

SOURCE = ASCEND / "vllm_ascend"


def _run(path, names, **scope):
    found = [
        n for n in ast.parse((SOURCE / path).read_text()).body if getattr(n, "name", 0) in names
    ]
    assert len(found) == len(names)
    for node in found:
        node.decorator_list = []
    flags = __future__.annotations.compiler_flag
    exec(compile(ast.Module(found, []), path, "exec", flags), scope)
    return [scope[name] for name in names]


def backend(kind):
    path, *names = {
        "GQA": ("attention_v1.py", "AscendAttentionBackend", "_uses_hnd_kv_cache"),
        "MLA": ("mla_v1.py", "AscendMLABackend"),
        "SFA": ("sfa_v1.py", "AscendSFABackend"),
    }[kind]
    return _run(
        f"attention/{path}",
        names,
        AttentionBackend=AttentionBackend,
        KVCacheLayout=KVCacheLayout,
        envs_vllm=envs,
        get_current_vllm_config_or_none=get_current_vllm_config_or_none,
    )[0]


def hooks(connector):
    """What its layers call: first, once their KV is written, and last."""
    names = [
        "wait_for_kv_layer_from_connector",
        "notify_kv_cache_written",
        "maybe_save_kv_layer_to_connector",
        "_kv_layer_transfer_connectors",
        "_supports_attention_prefetch_gate",
    ]
    return _run(
        "attention/utils.py",
        names,
        has_kv_transfer_group=lambda: True,
        is_v1_kv_transfer_group=lambda: True,
        get_kv_transfer_group=lambda: connector,
        get_forward_context=forward_context.get_forward_context,
    )[:3]
