"""The cluster stores that tests run on, each with a way to tamper with it."""

import contextlib
from pathlib import Path

from benchmarks.mooncake_servers import StoreServers
from kvxferd._cli.child import Child
from support.private_network import OVER_TCP
from support.waiting import eventually

STAND_INS = Path(__file__).with_name("stand_ins")


class Mooncake:
    """The real servers. Call it in a private network."""

    def __init__(self, stack, folder):
        self._stack = stack
        self.servers = stack.enter_context(StoreServers(folder, 64 << 20))
        self.settings = {
            "mooncake": OVER_TCP,
            "store": {"kind": "mooncake", "master": self.servers.address},
        }
        self._client = None

    def get(self, name):
        return bytes.fromhex(self._call("get", name))

    def put(self, name, data):
        self.remove(name)
        self._call("put", name, data.hex())

    def remove(self, name):
        self._call("remove", name)

    @contextlib.contextmanager
    def down(self, lender_waits_for=lambda: True):
        self.servers.stop()
        self._client = None
        yield
        self.servers.start_master()
        eventually(lender_waits_for)
        self.servers.start_lender()

    def _call(self, *call):
        if self._client is None:
            client = Child(f"{__name__}:MooncakeClient", self.servers.address)
            self._client = self._stack.enter_context(client)
            client.result()
        return self._client.call(*call)


class MooncakeClient:
    def __init__(self, master):
        from mooncake.store import MooncakeDistributedStore

        self._store = MooncakeDistributedStore()
        assert self._store.setup("127.0.0.1", "P2PHANDSHAKE", 0, 1 << 24, "tcp", "", master) == 0

    def get(self, name):
        return self._store.get(name).hex()

    def put(self, name, data):
        assert self._store.put(name, bytes.fromhex(data)) == 0

    def remove(self, name):
        assert self._store.remove(name, True) == 0


class Memcache:
    """The stand-in, for daemons that have `PATH` as their PYTHONPATH."""

    PATH = STAND_INS / "memcache"

    def __init__(self, folder):
        self._objects = folder / "objects"
        self._objects.mkdir()
        (config := folder / "mmc-local.conf").write_text(str(self._objects))
        self.settings = {"store": {"kind": "memcache", "config_file": str(config)}}

    def names(self):
        return [path.name for path in self._objects.iterdir()]

    def get(self, name):
        return (self._objects / name).read_bytes()

    def put(self, name, data):
        (self._objects / name).write_bytes(data)

    def remove(self, name):
        (self._objects / name).unlink()

    def down(self):
        return self._flag("down")

    def slow(self):
        return self._flag("slow")

    def holding_later_layers(self):
        return self._flag("hold")

    @contextlib.contextmanager
    def _flag(self, name):
        self.put(name, b"")
        try:
            yield
        finally:
            self.remove(name)
