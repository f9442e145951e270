"""KV under mutual TLS 1.3: through two daemons, and between two processes with Python's ssl.

Both move the blocks of one shuffled table into those of another, with the same OpenSSL,
certificate and cipher.
"""

import contextlib
import random
import socket
import ssl
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import trustme

from kvxferd._cli.bench.rig import WrongBytesError, rig
from kvxferd._cli.child import Child

Files = dict[str, str]  # the `auth` section of a config

# The daemons' choice. Python's ssl has no call for it, and would take the slower AES-256.
_SUITE = "TLS_AES_128_GCM_SHA256"
_OPENSSL_CONF = f"""openssl_conf = all
[all]
ssl_conf = ssl
[ssl]
system_default = default
[default]
Ciphersuites = {_SUITE}
"""


def ours(block_bytes: int, total_bytes: int, repeats: int) -> dict[str, float]:
    with _credentials() as files, rig("tcp", block_bytes, total_bytes, auth=files) as daemons:
        return daemons.throughput(total_bytes, repeats)


def pythons(block_bytes: int, total_bytes: int, repeats: int) -> dict[str, float]:
    with contextlib.ExitStack() as stack:
        files = stack.enter_context(_credentials())
        conf = Path(files["tls_ca_file"]).with_name("openssl.cnf")
        conf.write_text(_OPENSSL_CONF)
        arguments, env = (files, block_bytes, total_bytes), {"OPENSSL_CONF": str(conf)}
        sender = stack.enter_context(Child(f"{__name__}:Sender", *arguments, env=env))
        sender.result()
        port = sender.call("listen")
        sender.start("serve")
        receiver = _Receiver(*arguments, port)
        with receiver.connection:
            receiver.fetch()
            receiver.clear()
            seconds = statistics.median(receiver.fetch() for _ in range(repeats))
    if not receiver.verify():
        raise WrongBytesError("the receiver's pool does not hold what was sent")
    return {"gb_per_second": total_bytes / 1e9 / seconds}


@contextlib.contextmanager
def _credentials() -> Iterator[Files]:
    authority = trustme.CA()
    leaf = authority.issue_cert("kvxferd.invalid")
    pems = {"cert": leaf.cert_chain_pems[0], "key": leaf.private_key_pem, "ca": authority.cert_pem}
    with tempfile.TemporaryDirectory(prefix="kvxferd-") as folder:
        for name, pem in pems.items():
            Path(folder, name).touch(0o600)
            Path(folder, name).write_bytes(pem.bytes())
        yield {f"tls_{name}_file": f"{folder}/{name}" for name in pems}


def _context(files: Files, protocol: int) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.load_cert_chain(files["tls_cert_file"], files["tls_key_file"])
    context.load_verify_locations(files["tls_ca_file"])
    return context


def _scattered_blocks(block_bytes: int, total_bytes: int, seed: int) -> list[memoryview]:
    pool, count = memoryview(bytearray(total_bytes)), total_bytes // block_bytes
    table = random.Random(seed).sample(range(count), count)
    return [pool[block * block_bytes : (block + 1) * block_bytes] for block in table]


def _contents(blocks: list[memoryview]) -> Iterator[tuple[memoryview, bytes]]:
    """Each block holds the noise from another offset, so no two are alike."""
    noise = random.Random(0).randbytes(len(blocks[0]) + len(blocks))
    return ((block, noise[at : at + len(block)]) for at, block in enumerate(blocks))


class Sender:
    def __init__(self, files: Files, block_bytes: int, total_bytes: int) -> None:
        self._context = _context(files, ssl.PROTOCOL_TLS_SERVER)
        self._blocks = _scattered_blocks(block_bytes, total_bytes, seed=1)
        for block, content in _contents(self._blocks):
            block[:] = content

    def listen(self) -> int:
        self._listener = socket.create_server(("127.0.0.1", 0))
        return int(self._listener.getsockname()[1])

    def serve(self) -> None:
        with self._context.wrap_socket(self._listener.accept()[0], server_side=True) as connection:
            while connection.recv(1):
                for block in self._blocks:
                    connection.sendall(block)


class _Receiver:
    def __init__(self, files: Files, block_bytes: int, total_bytes: int, port: int) -> None:
        self._blocks = _scattered_blocks(block_bytes, total_bytes, seed=2)
        context = _context(files, ssl.PROTOCOL_TLS_CLIENT)
        self.connection = context.wrap_socket(socket.create_connection(("127.0.0.1", port)))
        if (cipher := self.connection.cipher()) is None or cipher[0] != _SUITE:
            raise RuntimeError(f"Python's ssl chose {cipher}, and not {_SUITE}")

    def fetch(self) -> float:
        began = time.monotonic()
        self.connection.sendall(b"?")
        for room in self._blocks:
            while room:
                if not (size := self.connection.recv_into(room)):
                    raise ConnectionError("the sender has gone")
                room = room[size:]
        return time.monotonic() - began

    def clear(self) -> None:
        for block in self._blocks:
            block[:] = bytes(len(block))

    def verify(self) -> bool:
        return all(block.tobytes() == content for block, content in _contents(self._blocks))
