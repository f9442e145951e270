"""A TCP forwarder on loopback that can hold back, damage or cut what two daemons send."""

import contextlib
import socket
import struct
import threading

from kvxferd._core.address import Address


class Proxy:
    """A stream is "data", or one way of a control connection: "to_source" or "from_source"."""

    def __init__(self, target):
        self.connections = 0
        self.data_connections_open = threading.Event()  # clear it to hold only the frames
        self.data_connections_open.set()
        self.swallowing = set()  # streams whose bytes vanish
        self.data_connection_bytes = bytearray()
        self.spoiled = None  # bytes that never cross a data connection intact
        self._flip = None
        self._lock = threading.Lock()
        self._target = Address.parse(target)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets, self._forgotten = [], []
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def flip(self, offset, stream="data", always=False):
        """Damages the byte that far on in the first such stream to get there, or in all of them."""
        self._flip = offset, stream, always, {}

    def cut(self, reset=True):
        """Ends every connection as a network does, or else as a proxy that closes them."""
        sockets, self._sockets = self._sockets, []
        for sock in sockets:
            with contextlib.suppress(OSError):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
        for sock in sockets:
            with contextlib.suppress(OSError), sock:
                sock.shutdown(socket.SHUT_RD if reset else socket.SHUT_RDWR)

    def forget(self):
        """The present connections stay open and carry nothing more, as when a NAT has lost them."""
        self._forgotten += self._sockets

    def hang_up(self, number):
        """Closes one connection, counted from 0 in the order of their arrival."""
        for sock in self._sockets[2 * number : 2 * number + 2]:
            with contextlib.suppress(OSError):  # the relay may have passed the first one's end on
                sock.shutdown(socket.SHUT_RDWR)

    def close(self):
        with contextlib.suppress(OSError), self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)
        self.data_connections_open.set()
        self.cut(reset=False)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                try:
                    far = socket.create_connection(self._target)
                except OSError:
                    near.close()
                    continue
                self.connections += 1
                self._sockets += [near, far]
                for way in ((near, far, "to_source"), (far, near, "from_source")):
                    threading.Thread(target=self._forward, args=way, daemon=True).start()

    def _forward(self, source, sink, stream):
        first = True
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                if first and data.startswith((b"KVX1", b"KVZ1", b"KVM1")):
                    stream = "data"
                first = False
                if stream == "data":
                    self.data_connections_open.wait()
                self._damage(source, stream, data)
                if stream not in self.swallowing and source not in self._forgotten:
                    if stream == "data":
                        self.data_connection_bytes += data
                    sink.sendall(data)
            if source in self._sockets and source not in self._forgotten:
                sink.shutdown(socket.SHUT_WR)

    def _damage(self, source, stream, data):
        if self.spoiled and (at := data.find(self.spoiled)) >= 0:
            data[at] ^= 0x01
        with self._lock:
            if self._flip is None or self._flip[1] != stream:
                return
            offset, _, always, seen = self._flip
            before = seen.get(source, 0)
            seen[source] = before + len(data)
            if 0 <= offset - before < len(data):
                data[offset - before] ^= 0x01
                self._flip = self._flip if always else None
