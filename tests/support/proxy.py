"""A TCP forwarder on loopback that can hold back, damage or cut what a source daemon sends."""

import contextlib
import socket
import threading

from kvxferd._core.address import Address


class Proxy:
    def __init__(self, target):
        self.connections = 0
        self.lanes_open = threading.Event()  # clear it to hold the frames; control goes on
        self.lanes_open.set()
        self.flip_at = None  # an offset into each lane's bytes from now on
        self.lane_bytes = bytearray()
        self._target = Address.parse(target)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        while self._sockets:
            with contextlib.suppress(OSError), self._sockets.pop() as sock:
                sock.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._sockets.append(self._listener)
        self.lanes_open.set()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(self._target)
                self.connections += 1
                self._sockets += [near, far]
                threading.Thread(target=self._forward, args=(near, far), daemon=True).start()
                threading.Thread(target=self._forward, args=(far, near), daemon=True).start()

    def _forward(self, source, sink):
        is_lane, seen = None, 0
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                is_lane = data.startswith(b"KVX1") if is_lane is None else is_lane
                if is_lane:
                    self.lanes_open.wait()
                    if self.flip_at is not None:
                        if 0 <= self.flip_at - seen < len(data):
                            data[self.flip_at - seen] ^= 0x10
                        seen += len(data)
                    self.lane_bytes += data
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
