"""The files behind `auth`, the config that names them, and the library behind TLS."""

import datetime
import os
import subprocess
from pathlib import Path

import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from support.cluster import refused_start
from support.credentials import Volume, new_files, new_secret, secret_files, tls_files

from kvxferd._daemon.config.file import ConfigError, load_config
from kvxferd._daemon.config.keys import AuthConfig, Config
from kvxferd._daemon.peers.auth import tls
from kvxferd._daemon.peers.auth.credentials import Credentials
from kvxferd._daemon.runtime.errors import StartError

SECRET = new_secret()
GOOD = new_files("tls") | secret_files(SECRET)
DECLARATIONS = """
#include <type_traits>
#include "tls/openssl.h"
#include <openssl/err.h>
#include <openssl/ssl.h>
#define FUNCTION(name, signature) static_assert(std::is_same_v<decltype(name), signature>, #name);
#define CONSTANT(name, value) static_assert(name == value, #name);
KVXFERD_OPENSSL_FUNCTIONS(FUNCTION)
KVXFERD_OPENSSL_CONSTANTS(CONSTANT)
"""


def credentials(volume):
    return Credentials(Config(auth=AuthConfig(**volume.auth)))


def with_passphrase(pem):
    return serialization.load_pem_private_key(pem, None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"passphrase"),
    )


@pytest.mark.parametrize("saved", ["{}", "{}\r\n", "\ufeff{}\n", "# since May\n\n  {} \n\n"])
def test_a_secret_as_people_save_it(tmp_path, saved):
    found = credentials(Volume(tmp_path, {"secret_file": saved.format(SECRET).encode()}))
    assert found.secrets.value == (SECRET.encode(),)


BAD_FILES = {
    "is empty": {"secret_file": b"\n"},
    "line 2 is too short": secret_files(SECRET, SECRET[:31]),
    "line 1 is too long": secret_files(SECRET * 17),
    "is too large": {"secret_file": b"#" * (2**20 + 1)},
    "not ASCII text": {"secret_file": SECRET.encode("utf-16")},
    "has 0 secrets": secret_files("# none yet"),
    "has 5 secrets": secret_files(*[SECRET] * 5),
    "it is empty": {"tls_key_file": b""},
    "it is too large": {"tls_key_file": GOOD["tls_key_file"] * 9999},
    "that certificate's key": {"tls_key_file": GOOD["tls_key_file"][:60]},
    "key values mismatch": {"tls_key_file": new_files("tls")["tls_key_file"]},
    "without a passphrase": {"tls_key_file": with_passphrase(GOOD["tls_key_file"])},
    "expected a certificate": {"tls_cert_file": GOOD["tls_key_file"]},
    "expected certificates": {"tls_ca_file": b"not PEM"},
    "unable to get local issuer": tls_files(trustme.CA(), trustme.CA()),
    "has expired": tls_files(trustme.CA(), not_after=datetime.datetime(2020, 1, 1)),
}


@pytest.mark.parametrize("problem", BAD_FILES)
def test_a_bad_file_is_named_with_its_fault(tmp_path, problem):
    volume, key = Volume(tmp_path, GOOD | BAD_FILES[problem]), next(iter(BAD_FILES[problem]))
    with pytest.raises(StartError, match=problem) as caught:
        credentials(volume)
    assert str(caught.value).startswith(f"auth.{key}: {volume.auth[key]}: ")
    assert SECRET[:16] not in str(caught.value)


@pytest.mark.parametrize("key", GOOD)
def test_others_may_read_only_certificates_and_write_nothing(tmp_path, key):
    volume = Volume(tmp_path, GOOD)
    os.chmod(volume.auth[key], 0o644)
    if key in ("tls_cert_file", "tls_ca_file"):
        assert credentials(volume).methods == ("tls", "secret")
    else:
        with pytest.raises(StartError, match=f"{key}: every user may read it"):
            credentials(volume)
    os.chmod(volume.auth[key], 0o602)
    with pytest.raises(StartError, match=f"{key}: every user may write it"):
        credentials(volume)


def test_an_intermediate_authority_may_be_trusted_alone_or_by_its_root(tmp_path):
    root = trustme.CA()
    intermediate = root.create_child_ca()
    for trusted in (root, intermediate):
        assert credentials(Volume(tmp_path, tls_files(intermediate, trusted))).methods == ("tls",)


def test_a_missing_file_or_a_pipe_stops_the_start(cluster):
    os.mkfifo(cluster.folder / "pipe", 0o600)
    for name, problem in (("absent", "No such file"), ("pipe", "it is not a regular file")):
        said = refused_start(cluster.folder, auth={"secret_file": name})
        assert f"auth.secret_file: {name}: {problem}" in said


def test_either_method_allows_any_address_and_half_of_tls_is_an_error(tmp_path):
    def load(auth):
        (tmp_path / "x.yaml").write_text(f"listen: 0.0.0.0:7440\nauth: {{{auth}}}")
        return load_config(tmp_path / "x.yaml")

    for auth in ("secret_file: s", "tls_cert_file: c, tls_key_file: k, tls_ca_file: a"):
        assert not load(auth).allow_unauthenticated_peers
    with pytest.raises(ConfigError, match=":2: auth: TLS also needs tls_key_file and tls_ca_file"):
        load("tls_cert_file: c")
    with pytest.raises(ConfigError, match=":1: listen: anyone who reaches"):
        load("secret_file: null")


def test_a_missing_library_is_named_and_only_tls_needs_it(tmp_path, monkeypatch):
    monkeypatch.setattr(tls, "libraries", lambda: ["libssl-absent.so", "libc.so.6"])
    with pytest.raises(StartError, match=r"needs OpenSSL.*libssl-absent\.so.*libc\.so\.6 lacks"):
        credentials(Volume(tmp_path, GOOD))
    assert credentials(Volume(tmp_path, secret_files(SECRET))).methods == ("secret",)


def test_our_declarations_are_those_of_openssls_headers():
    def compiled(source):
        native = Path(__file__).parents[2] / "native"
        command = ["c++", "-std=c++20", "-fsyntax-only", f"-I{native}", "-xc++", "-"]
        return subprocess.run(command, input=source, text=True, capture_output=True)

    if compiled("#include <openssl/opensslv.h>").returncode:
        pytest.skip("needs OpenSSL's headers (on Debian: libssl-dev)")
    assert compiled(DECLARATIONS).stderr == ""
