"""Network namespaces on one bridge, which is in the namespace of this process."""

import ctypes
import os

from benchmarks.namespaces import inside, new_namespace, run

BRIDGE = "10.78.0.254"
_CLONE_NEWNS, _CLONE_NEWIPC, _CLONE_NEWNET = 0x20000, 0x8000000, 0x40000000
# By default a lost ARP request is repeated after a second, which prolongs every partition.
_QUICK_ARP = "ip ntable change name arp_cache retrans 50 dev"


def isolate():
    """Leaves this machine's network, SysV objects and /dev/shm. Call it before threads start."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNS | _CLONE_NEWIPC | _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot make namespaces; use `unshare --map-root-user`")
    run("mount --no-mtab --make-rprivate /")
    run("mount --no-mtab -t tmpfs chaos /dev/shm")
    run("ip link set lo up")
    # Without an address of its own, a bridge changes it as its ports come and go.
    run("ip link add name br0 address 02:00:00:00:00:01 up type bridge")
    run(f"ip address add {BRIDGE}/24 dev br0")
    run(f"{_QUICK_ARP} br0")


class Host:
    def __init__(self, number):
        self.name = f"host{number}"
        self.ip = f"10.78.0.{number}"
        self.namespace = new_namespace()
        self.path = f"/proc/{os.getpid()}/fd/{self.namespace}"
        run(f"ip link add name {self.name} up type veth peer name eth0 netns {self.path}")
        with inside(self.namespace):
            run("ip link set lo up")
            run(f"ip address add {self.ip}/24 dev eth0")
            run("ip link set eth0 up")
            run(f"{_QUICK_ARP} eth0")
        self.plug_in()

    def plug_in(self):
        run(f"ip link set {self.name} master br0")

    def unplug(self):
        """Its link stays up, so packets vanish without an error."""
        run(f"ip link set {self.name} nomaster")
