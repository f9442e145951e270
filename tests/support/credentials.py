"""Secrets and certificates, mounted as Kubernetes mounts them."""

import secrets
import tempfile
from pathlib import Path

import trustme

from support.waiting import eventually


def new_secret():
    return secrets.token_hex(32)


def secret_files(*lines):
    return {"secret_file": "".join(f"{line}\n" for line in lines).encode()}


def tls_files(issuer, *trusted, **options):
    leaf = issuer.issue_cert("kvxferd.invalid", **options)
    return {
        "tls_cert_file": b"".join(pem.bytes() for pem in leaf.cert_chain_pems),
        "tls_key_file": leaf.private_key_pem.bytes(),
        "tls_ca_file": b"".join(ca.cert_pem.bytes() for ca in trusted or [issuer]),
    }


def new_files(method):
    """Credentials that have nothing in common with any others."""
    return tls_files(trustme.CA()) if method == "tls" else secret_files(new_secret())


class Volume:
    """Each file is a link through `..data`, itself a link that is turned to a new folder."""

    def __init__(self, parent, files):
        self._folder = Path(tempfile.mkdtemp(dir=parent))
        self.auth = {name: str(self._folder / name) for name in files}
        self.swap(files)
        for name in files:
            (self._folder / name).symlink_to(f"..data/{name}")

    def swap(self, files, mode=0o440):
        version = Path(tempfile.mkdtemp(dir=self._folder))
        for name, content in files.items():
            (version / name).write_bytes(content)
            (version / name).chmod(mode)
        (self._folder / "..next").symlink_to(version.name)
        (self._folder / "..next").replace(self._folder / "..data")


def guarded(cluster, files, **settings):
    """A daemon with these credentials in its `volume`."""
    volume = Volume(cluster.folder, files)
    daemon = cluster.daemon(auth=volume.auth, **settings)
    daemon.volume = volume
    return daemon


def logged(daemon, message, naming="", times=1):
    def lines():
        return [line for line in daemon.log() if line["message"] == message and naming in str(line)]

    eventually(lambda: len(lines()) >= times, f"{message!r} with {naming!r} in the log")
    return lines()
