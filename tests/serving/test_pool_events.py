"""A subscriber to vLLM's KV events follows the prefix pool, as a cache-aware router does."""

import collections

import msgspec
import pytest
import zmq
from support.pooled import restart, with_disk
from support.waiting import eventually
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import BlockRemoved, BlockStored, KVEventBatch

from serving.processes import BLOCK, connector
from serving.stepped import Stepped, prompt_of, save_model

pytestmark = pytest.mark.timeout(300)


class Subscriber:
    """It names a block by all the tokens up to its end, and has only the events to go by."""

    def __init__(self, endpoint):
        self._socket = zmq.Context.instance().socket(zmq.SUB)
        self._socket.subscribe(b"")
        self._socket.connect(endpoint)
        self.own_hashes = set()  # of the blocks in the engine's own cache
        self._prefixes = {None: ()}  # by hash
        self.held = collections.defaultdict(set)  # by medium and group

    def blocks(self, medium, tokens, group):
        """How many of that prompt's blocks it takes to be there."""
        while self._socket.poll(10):
            *_, batch = self._socket.recv_multipart()
            for event in msgspec.msgpack.decode(batch, type=KVEventBatch).events:
                self._follow(event)
        prefixes = {tuple(tokens[:end]) for end in range(BLOCK, len(tokens) + 1, BLOCK)}
        return sum(self._prefixes[block] in prefixes for block in self.held[medium, group])

    def _follow(self, event):
        if isinstance(event, BlockStored) and event.locality == "LOCAL":
            prefix, held = (
                self._prefixes[event.parent_block_hash],
                self.held[event.medium, event.group_idx],
            )
            assert held.isdisjoint(event.block_hashes)
            assert len(event.token_ids) == event.block_size * len(event.block_hashes)
            for number, block in enumerate(event.block_hashes, 1):
                own = prefix + tuple(event.token_ids[: number * event.block_size])
                assert self._prefixes.setdefault(block, own) == own
            held.update(event.block_hashes)
        elif isinstance(event, BlockRemoved) and event.locality == "LOCAL":
            self.held[event.medium, event.group_idx].difference_update(event.block_hashes)
        elif isinstance(event, BlockStored):
            self.own_hashes.update(event.block_hashes)

    def close(self):
        self._socket.close(0)


def test_a_subscriber_sees_what_memory_and_the_disk_gain_and_lose(cluster, started, tmp_path):
    daemon = cluster.daemon(**with_disk(tmp_path, host_blocks=2 * 6))  # six of this model's
    endpoint = f"ipc://{cluster.folder}/events"
    events = KVEventsConfig(enable_kv_cache_events=True, publisher="zmq", endpoint=endpoint)
    model, router = save_model(cluster.folder, "plain"), started(Subscriber(endpoint))
    engine = started(Stepped(model, connector("kv_both", daemon), kv_events_config=events))

    def serve(prompt, new=1):
        engine.add("r", prompt, new)
        answer = engine.finish("r")[0]
        engine.drain()
        return prompt + answer

    def sees(tokens, memory, disk):
        def found():
            return [router.blocks(medium, tokens, 0) for medium in ("CPU", "STORAGE")]

        eventually(lambda: found() == [memory, disk], f"{memory} in memory and {disk} on the disk")

    eventually(lambda: router.blocks("CPU", serve(prompt_of(BLOCK + 1)), 0), "the subscription")
    first = serve(prompt_of(3 * BLOCK + 5), new=BLOCK)
    sees(first, 4, 4)
    assert len(router.held["CPU", 0] & router.own_hashes) >= 4
    sees(second := serve(prompt_of(5 * BLOCK + 1)), 5, 5)
    sees(first, 1, 4)

    restart(daemon)  # while the engine is idle
    sees(first, 0, 0)
    eventually(lambda: serve(first) and router.blocks("STORAGE", first, 0) == 4)
    daemon.flush(engine.model_name())
    sees(first, 0, 0)
    sees(second, 0, 0)

    sees(third := serve(prompt_of(2 * BLOCK + 1)), 2, 2)
    engine.forget_prefixes(pool_too=True)  # as after a weight update
    sees(third, 0, 0)
