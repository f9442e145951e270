"""Notices when vLLM's scheduler cannot place a request for pull of blocks."""

from typing import Any


class Shortage:
    """vLLM has a hook for that, but leaves it out for a request with a prefix hit. Such a request
    shows as the last one that the scheduler considered in a step and did not admit."""

    def __init__(self, cache_manager: Any, block_size: int) -> None:
        self._block_pool, self._block_size = cache_manager.block_pool, block_size
        self._blocks = self._waiting_tokens = 0
        if cache_manager.reclaim_blocks is None:
            cache_manager.reclaim_blocks = self._reclaim

    def considered(self, tokens: int) -> None:
        self._waiting_tokens = tokens

    def admitted(self) -> None:
        self._waiting_tokens = 0

    def take(self) -> int:
        """About how many blocks this step lacked."""
        blocks, tokens = self._blocks, self._waiting_tokens
        self._blocks = self._waiting_tokens = 0
        if blocks or not tokens:
            return blocks
        free: int = self._block_pool.get_num_free_blocks()
        return max(1, -(-tokens // self._block_size) - free)

    def _reclaim(self, request_id: str, deficit: int, available: int) -> bool:
        self._blocks = max(self._blocks, deficit)
        return False  # no block is free before every rank has let go of it
