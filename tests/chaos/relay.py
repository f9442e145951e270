"""A TCP proxy for one route, which can flip a bit in what it carries or end its connections."""

import asyncio
import contextlib
import socket
import struct

from chaos.network import BRIDGE
from kvxferd._core.address import Address

_TLS_RECORD = b"\x17\x03\x03"
_FRAMES = b"KVX1", b"KVZ1", b"KVM1"  # a frame, or the descriptor of one
_HANDSHAKE_READS = 4  # in each direction
_CONTROL_BYTES_MAX = 4096  # a longer read from a source is KV, also when it is encrypted


class Relay:
    def __init__(self, target, rng):
        self.carried_tls = False
        self._target, self._rng = Address.parse(target), rng
        self._connections = set()
        self._tasks = set()
        self._flipping = asyncio.Lock()
        self._flip_kind = None

    async def start(self):
        self._server = await asyncio.start_server(self._accept, BRIDGE, 0, limit=1 << 20)
        self.address = f"{BRIDGE}:{self._server.sockets[0].getsockname()[1]}"

    async def flip(self, kind, skip=0):
        """Returns once it has damaged a read of that kind: "data", "control" or "handshake"."""
        async with self._flipping:
            self._flip_kind, self._skip, self._flipped = kind, skip, asyncio.Event()
            try:
                await self._flipped.wait()
            finally:
                self._flip_kind = None

    def cut(self, reset, only_one=False):
        """Returns whether there was a connection to end."""
        victims = list(self._connections)
        if only_one and victims:
            victims = [self._rng.choice(victims)]
        for writers in victims:
            self._end(writers, reset)
        return bool(victims)

    def _accept(self, reader, writer):
        self._tasks.add(task := asyncio.create_task(self._connect(reader, writer)))
        task.add_done_callback(self._tasks.discard)

    async def _connect(self, near_reader, near_writer):
        try:
            far_reader, far_writer = await asyncio.open_connection(*self._target, limit=1 << 20)
        except OSError:
            self._end([near_writer], reset=True)
            return
        self._connections.add(writers := (near_writer, far_writer))
        for writer in writers:
            writer.transport.set_write_buffer_limits(0)  # or asyncio logs a failed write_eof
        await asyncio.gather(
            self._forward(near_reader, far_writer, writers),
            self._forward(far_reader, near_writer, writers),
        )
        self._end(writers, reset=False)

    async def _forward(self, reader, writer, writers):
        kind, reads, from_source = "handshake", 0, writer is writers[0]
        try:
            while (data := await reader.read(1 << 20)) and not writer.is_closing():
                if from_source and (data.startswith(_FRAMES) or len(data) > _CONTROL_BYTES_MAX):
                    kind = "data"
                elif (reads := reads + 1) > _HANDSHAKE_READS and kind == "handshake":
                    kind = "control"
                self.carried_tls |= data.startswith(_TLS_RECORD)
                writer.write(self._damaged(kind, data))
                await writer.drain()
            writer.write_eof()
        except OSError:
            self._end(writers, reset=True)

    def _damaged(self, kind, data):
        if kind != self._flip_kind:
            return data
        if self._skip:
            self._skip -= 1
            return data
        data = bytearray(data)
        reach = self._rng.choice([len(data), len(data), 64])  # 64: a frame's header
        data[self._rng.randrange(min(reach, len(data)))] ^= 1 << self._rng.randrange(8)
        self._flip_kind = None
        self._flipped.set()
        return data

    def _end(self, writers, reset):
        self._connections.discard(tuple(writers))
        for writer in writers:
            if reset:
                with contextlib.suppress(OSError):
                    linger = struct.pack("ii", 1, 0)
                    sock = writer.get_extra_info("socket")
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                writer.transport.abort()
            else:
                writer.close()
