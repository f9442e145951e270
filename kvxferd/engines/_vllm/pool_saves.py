"""Turns vLLM's block tables into the workers' saves to the prefix pool."""

from collections.abc import Iterable, Mapping

from kvxferd.engines._vllm import metadata
from kvxferd.engines._vllm.handoffs import BlockIds
from kvxferd.engines._vllm.open_transfers import OpenTransfers
from kvxferd.engines._vllm.settings import Settings

State = tuple[int, int, int]  # vLLM's number of a group, a block, and the tokens that it has seen


def paged_tables(settings: Settings, block_ids: BlockIds, keys: range) -> metadata.Tables:
    """For these keys of a request. What vLLM has freed behind a window is None."""
    tables: metadata.Tables = {}
    for group in settings.groups:
        if not group.state:
            each = settings.key_tokens // group.block_size
            ids = block_ids[group.number][keys.start * each : keys.stop * each]
            tables[group.name] = [id or None for id in ids]
    return tables


class PoolSaves:
    def __init__(self, settings: Settings, transfers: OpenTransfers) -> None:
        self._settings, self._transfers = settings, transfers
        self._states = {group.number: group for group in settings.groups if group.state}
        self._next_step: list[metadata.Save] = []

    def begin_step(self) -> None:
        for save in self._next_step:
            self._transfers.call(save)
        self._next_step = []

    def save(
        self, keys: list[bytes], part: range, tables: metadata.Tables, slot: int | None
    ) -> None:
        if any(map(any, tables.values())):
            self._transfers.call(self._open(keys, part, tables, slot))

    def save_states(self, keys: list[bytes], first_key: int, states: Iterable[State]) -> None:
        """Those at which a hit could end. They go with the next step: vLLM may write a state after
        the forward pass, and the step that ends at one may also go on past it."""
        by_end: dict[int, metadata.Tables] = {}
        for number, block, tokens in states:
            end, rest = divmod(tokens, self._settings.key_tokens)
            group = self._states.get(number)
            if group and first_key < end <= len(keys) and not (rest or tokens % group.block_size):
                by_end.setdefault(end, {})[group.name] = [block]
        for end, tables in by_end.items():
            self._next_step.append(self._open(keys, range(end - 1, end), tables, None))

    def _open(
        self, keys: list[bytes], part: range, tables: metadata.Tables, slot: int | None
    ) -> metadata.Save:
        number = self._transfers.open()
        self._transfers.hold(number, _blocks_in(tables))
        return metadata.Save(number, slot, keys[part.start : part.stop], tables, part.start)


def _blocks_in(tables: Mapping[str, list[int | None]]) -> list[int]:
    return [block for table in tables.values() for block in table if block]
