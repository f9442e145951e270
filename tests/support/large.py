"""A rank in a process of its own, with much memory or many open transfers."""

import kvxferd

BLOCK_BYTES = 1 << 20
LAYOUT = kvxferd.Layout.attention(layers=16, kv_heads=8, head_dim=128, block_size=16)
_TINY = kvxferd.Layout.attention(layers=1, kv_heads=1, head_dim=8, block_size=1)


class Large:
    def __init__(self, socket, blocks, tiny=False):
        self._engine = kvxferd.connect(socket, model="large")
        self._engine.allocate(_TINY if tiny else LAYOUT, blocks)

    def send(self, count):
        for number in range(count):
            self._engine.send(f"r{number}", blocks=[0], tokens=1)

    def open_receives(self, count, source):
        for number in range(count):
            self._engine.receive(f"r{number}", source=source, blocks=[number], tokens=1)

    def receive(self, source):
        self._engine.receive("r0", source=source, blocks=[0], tokens=1).result(20)
