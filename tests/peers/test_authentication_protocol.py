"""Authentication on the wire, spoken by a peer written from docs/protocol.md and Python's ssl."""

import base64
import contextlib
import datetime
import hmac
import os
import socket
import ssl
import struct

import pytest
import trustme
from support.credentials import Volume, guarded, logged, new_secret, secret_files, tls_files
from support.waiting import WAIT_SECONDS, eventually, fail, succeed
from support.wire import RANK_DESC, SHAPE, hear, read, say

from kvxferd._core import limits

SECRET = new_secret()
AUTHORITY = trustme.CA()
PULL = {"transfer": 7, "request": "r", "party": RANK_DESC, "have": 0, "tokens": 3, "tag": None}


def text(data):
    return base64.b64encode(data).decode()


def proof(label, challenge, nonce, secret=SECRET):
    return text(hmac.digest(secret.encode(), label.encode() + challenge + nonce, "sha256"))


def offer(sock, *methods):
    say(sock, type="hello", versions=[3], checksums=True, authentication=methods)
    return base64.b64decode(hear(sock)["nonce"])


def respond(sock, challenge, label="kvxferd receiver tcp secret"):
    nonce = bytes(range(32))
    say(sock, type="response", nonce=text(nonce), proofs=[proof(label, challenge, nonce)])
    return hear(sock), proof("kvxferd sender tcp secret", challenge, nonce)


def with_secret(sock):
    answer, expected = respond(sock, offer(sock, "secret"))
    assert answer == {"type": "proof", "proof": expected}
    return sock


def open_link(control):
    say(control, type="hello", versions=[3], checksums=True)
    return hear(control)


def assert_refused(sock, naming):
    assert naming in hear(sock)["detail"]
    with contextlib.suppress(ConnectionResetError):
        assert sock.recv(1) == b""


@pytest.fixture
def connect(dial):
    return dial


@pytest.fixture
def with_tls(cluster, cleanup):
    def with_tls(sock, files, newest=ssl.TLSVersion.TLSv1_3, local=False):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.maximum_version = False, newest
        AUTHORITY.configure_trust(context)
        if files:
            paths = Volume(cluster.folder, files).auth
            context.load_cert_chain(paths["tls_cert_file"], paths["tls_key_file"])
        offer(sock, "tls")
        sock = cleanup.enter_context(context.wrap_socket(sock))
        say(sock, type="secured", local=local)
        assert hear(sock) == {"type": "secured", "local": False}
        return sock

    return with_tls


@pytest.mark.parametrize("method", ["secret", "tls"])
def test_a_receiver_that_follows_the_manual_gets_frames(cluster, connect, with_tls, method):
    files = secret_files(new_secret(), SECRET) | tls_files(AUTHORITY)
    daemon = guarded(cluster, files, transport="tcp")
    prefill = cluster.worker(daemon, shape=SHAPE)
    out = prefill.offer("r", [5, 2], tokens=3)
    control, data_connection = (
        with_secret(connect(daemon)) if method == "secret" else with_tls(connect(daemon), files)
        for _ in range(2)
    )
    welcome = open_link(control)
    assert welcome["checksums"] == (method == "secret")
    say(data_connection, type="join", token=welcome["token"])
    say(control, checked=True, type="want", **PULL)
    assert prefill.view(0, "k")[5].tobytes() in read(data_connection, 48 + 4 * 16 + 48)
    say(control, checked=True, type="ack", transfer=7)
    succeed(out)


def test_nothing_counts_without_a_fresh_proof(cluster, connect):
    daemon = guarded(cluster, secret_files(SECRET), transport="tcp")
    out = cluster.worker(daemon, shape=SHAPE).offer("r", [5, 2], tokens=3)
    control = connect(daemon)
    assert respond(control, overheard := offer(control, "secret"))[0]["type"] == "proof"
    token = open_link(control)["token"]

    for message in (
        {"type": "hello", "versions": [1], "checksums": True},
        {"type": "hello", "versions": [1, 2], "checksums": True},
        {"type": "join", "token": token},
        {"type": "want", **PULL},
    ):
        say(caller := connect(daemon), **message)
        assert_refused(caller, "no authentication in common")

    offer(replayer := connect(daemon), "secret")
    assert respond(replayer, overheard)[0]["type"] == "refused"
    for label in ("sender tcp secret", "receiver local secret", "receiver tcp tls,secret"):
        challenge = offer(caller := connect(daemon), "secret")
        assert respond(caller, challenge, f"kvxferd {label}")[0]["type"] == "refused"

    offer(hasty := connect(daemon), "secret")
    say(hasty, type="want", **{**PULL, "tokens": 99})  # a mismatch, if anyone looked at it
    assert hasty.recv(1) == b""
    assert daemon.metric("peers") == 1
    assert not out.done()


def test_an_overheard_token_is_no_use_where_strangers_are_allowed(cluster, connect):
    daemon = guarded(cluster, secret_files(SECRET), allow_unauthenticated_peers=True)
    token = open_link(with_secret(connect(daemon)))["token"]
    say(data_connection := connect(daemon), type="join", token=token)
    assert_refused(data_connection, "must authenticate as its link did")


def test_the_local_socket_asks_for_the_secret_too(cluster, connect, cleanup):
    daemon = guarded(cluster, secret_files(SECRET))
    name = open_link(with_secret(connect(daemon)))["local_socket"]
    local = cleanup.enter_context(socket.socket(socket.AF_UNIX))
    local.settimeout(WAIT_SECONDS)
    local.connect(f"\0kvxferd-peer-{name}")
    say(local, type="hello", versions=[3], checksums=True)
    assert_refused(local, "no authentication in common")


def test_tls_takes_only_version_1_3_and_a_valid_certificate(cluster, connect, with_tls):
    good = tls_files(AUTHORITY)
    expired = tls_files(AUTHORITY, not_after=datetime.datetime(2020, 1, 1))
    daemon = guarded(cluster, good)
    for options, cause in [
        ({"files": None}, "did not return a certificate"),
        ({"files": expired}, "certificate has expired"),
        ({"files": good, "newest": ssl.TLSVersion.TLSv1_2}, "unsupported protocol"),
    ]:
        with pytest.raises((OSError, struct.error)):
            with_tls(connect(daemon), **options)
        logged(daemon, "refused a peer", cause)
    assert with_tls(connect(daemon), good, local=True).recv(1) == b""
    logged(daemon, "refused a peer", "relayed")


def test_callers_that_never_answer_make_room_for_one_that_does(cluster, connect):
    daemon = guarded(cluster, secret_files(SECRET))
    descriptors = lambda: len(os.listdir(daemon.proc("fd")))  # noqa: E731
    before = descriptors()
    if os.sysconf("SC_OPEN_MAX") < 2 * limits.GREETINGS_MAX:
        pytest.skip("needs a higher `ulimit -n`")
    silent = [connect(daemon) for _ in range(limits.GREETINGS_MAX)]
    for sock in silent:
        offer(sock, "secret")
    with_secret(connect(daemon)).close()
    assert silent[0].recv(1) == b""
    assert "did not authenticate" not in daemon.log_path.read_text()
    for sock in silent:
        sock.close()
    eventually(lambda: descriptors() == before)


def test_a_receiver_tells_nothing_to_a_source_that_does_not_prove_itself(cluster, cleanup):
    decode = cluster.worker(guarded(cluster, secret_files(SECRET)), shape=SHAPE)
    listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))

    def answer(**message):
        into = decode.fetch("r", f"127.0.0.1:{listener.getsockname()[1]}", [5, 2], 3)
        control = cleanup.enter_context(listener.accept()[0])
        hello = {"type": "hello", "versions": [3], "checksums": True, "authentication": ["secret"]}
        assert hear(control) == hello
        say(control, **message)
        return into, control

    released = "no common protocol version: the daemon speaks [1, 2], its caller [3]"
    welcome = {"version": 3, "token": "t", "checksums": True, "carries": True, "local_socket": None}
    challenge = {"type": "challenge", "nonce": text(bytes(32))}
    for message, naming in [
        ({"type": "refused", "detail": released}, f"secret, which the source lacks: {released}"),
        ({"type": "welcome", **welcome}, "authentication failed"),
        ({**challenge, "method": "none"}, "not offered"),
    ]:
        into, control = answer(**message)
        fail("protocol", into, naming=naming)
        assert control.recv(1) == b""

    into, control = answer(**challenge, method="secret")
    say(control, type="proof", proof=hear(control)["proofs"][0])  # its own, reflected
    fail("protocol", into, naming="does not know the secret")
    assert control.recv(1) == b""
