"""Notices when vLLM's scheduler cannot place a request for pull of blocks."""

from typing import Any

from vllm.v1.request import Request


class Shortage:
    """Wraps `allocate_slots`, since vLLM's hook for this misses requests with a prefix hit."""

    def __init__(self, cache_manager: Any, block_size: int) -> None:
        self._block_pool, self._block_size = cache_manager.block_pool, block_size
        self._blocks = 0
        self._allocate, cache_manager.allocate_slots = cache_manager.allocate_slots, self._watch

    def take(self) -> int:
        """About how many blocks this step lacked."""
        blocks, self._blocks = self._blocks, 0
        return blocks

    def _watch(self, request: Request, *arguments: Any, **options: Any) -> Any:
        blocks = self._allocate(request, *arguments, **options)
        if blocks is None:
            have = request.num_computed_tokens + options.get("num_new_computed_tokens", 0)
            needed = -(-(request.num_tokens - have) // self._block_size)
            self._blocks = max(self._blocks, 1, needed - self._block_pool.get_num_free_blocks())
        return blocks
