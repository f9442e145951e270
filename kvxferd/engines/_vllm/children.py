"""Finds the connector in an engine's config, where it may be a child of a `MultiConnector`."""

import copy
from collections.abc import Iterator

from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

# They would act on the same `kv_transfer_params`, and vLLM's engine dies if two of them answer.
_FOR_PREFILL_AND_DECODE = "Nixl", "MoRIIO", "MooncakeConnector", "MooncakePull", "MooncakeLayerwise"


def config_for(kind: type, config: VllmConfig) -> VllmConfig | None:
    """The config that vLLM will give a connector of that class, if the engine has one."""
    leaves = list(_leaves(config.kv_transfer_config))
    ours = [leaf for leaf in leaves if _is_of(kind, leaf)]
    if not ours:
        return None
    for leaf in leaves:
        is_rival = leaf in ours or leaf.kv_connector.startswith(_FOR_PREFILL_AND_DECODE)
        if is_rival and leaf is not ours[0]:
            raise ValueError(
                f"kvxferd: a MultiConnector takes one connector that moves KV from prefill to "
                f"decode; drop the {leaf.kv_connector}"
            )
    own = copy.copy(config)
    own.kv_transfer_config = ours[0]
    return own


def is_child(connector: object) -> bool:
    """In a worker."""
    return has_kv_transfer_group() and get_kv_transfer_group() is not connector


def _leaves(chosen: KVTransferConfig | None) -> Iterator[KVTransferConfig]:
    if chosen is None or chosen.kv_connector is None:
        return
    if (children := chosen.kv_connector_extra_config.get("connectors")) is None:
        yield chosen
    for child in children or ():
        yield from _leaves(KVTransferConfig(**{"engine_id": chosen.engine_id, **child}))


def _is_of(kind: type, leaf: KVTransferConfig) -> bool:
    return issubclass(KVConnectorFactory.get_connector_class(leaf), kind)
