"""Real daemons with secrets and certificates: who gets KV, what the wire shows, and rotation."""

import os
import time

import pytest
import trustme
from support.credentials import guarded, logged, new_files, new_secret, secret_files, tls_files
from support.kv import SOURCE, TARGET, TOKENS
from support.proxy import Proxy
from support.waiting import SETTLE, eventually, fail, succeed

METHODS = ["secret", "tls"]


class Tap(Proxy):
    """Keeps what passes either way, and can damage the next large piece."""

    def __init__(self, target):
        self.seen, self.damage = {}, False
        super().__init__(target)

    def _damage(self, source, stream, data):
        if self.damage and len(data) > 8000:
            self.damage = False
            data[4000] ^= 1
        self.seen.setdefault(source, bytearray()).extend(data)

    def saw(self, data):
        return any(data in seen for seen in self.seen.values())


@pytest.fixture
def tap_on(cleanup):
    def tap_on(daemon):
        cleanup.callback((tap := Tap(daemon.address)).close)
        return tap

    return tap_on


def move(prefill, decode, request, source=None):
    decode.reset()
    succeed(prefill.offer(request), decode.fetch(request, source or prefill))
    decode.assert_holds((request, TARGET, 0, TOKENS))


@pytest.mark.parametrize("method", METHODS)
def test_the_wire_never_shows_a_secret_and_under_tls_no_kv_or_id(cluster, tap_on, method):
    files = new_files(method)
    near, far = (guarded(cluster, files, transport="tcp") for _ in range(2))
    prefill, decode, tap = cluster.worker(near), cluster.worker(far), tap_on(near)
    move(prefill, decode, "a-request-id", tap)
    for readable in (b"a-request-id", prefill.view(0, "k")[SOURCE[0], 0].tobytes(), b"token"):
        assert tap.saw(readable) == (method == "secret")
    assert not any(tap.saw(content[-90:-30]) for content in files.values())
    assert logged(near, "ready")[0]["authentication"] == method


@pytest.mark.parametrize("method", METHODS)
def test_daemons_on_one_host_still_share_memory(cluster, method):
    files = new_files(method)
    near, far = guarded(cluster, files), guarded(cluster, files)
    move(cluster.worker(near), cluster.worker(far), "r")
    assert logged(far, "connected to a source")[0]["transport"] == "shm"


def test_tls_goes_on_through_full_sockets_and_new_keys(cluster):
    """One data connection takes a new key every 64 MiB."""
    files, blocks = new_files("tls"), 2400
    settings = {"transport": "tcp", "connections_per_peer": 1, "heartbeat_timeout_seconds": 30}
    near, far = (guarded(cluster, files, **settings) for _ in range(2))
    prefill, decode = cluster.worker(near, blocks=blocks), cluster.worker(far, blocks=blocks)
    table, tokens = list(range(1, blocks)), 16 * (blocks - 1)
    into = decode.fetch("r", prefill, table[::-1], tokens)
    succeed(prefill.offer("asked for later", [0], 1), decode.fetch("asked for later", near, [0], 1))
    with far.frozen():
        sent = near.growth("bytes_total")
        out = prefill.offer("r", table, tokens)
        eventually(sent)
        time.sleep(SETTLE)
    succeed(out, into)
    assert sent() > 64 << 20
    decode.assert_holds(("r", table[::-1], 0, tokens), ("asked for later", [0], 0, 1))


def test_control_messages_beyond_one_tls_batch_all_arrive(cluster):
    files, requests = new_files("tls"), [f"{number:0500}" for number in range(600)]
    near, far = (guarded(cluster, files, transport="tcp") for _ in range(2))
    prefill, decode = cluster.worker(near), cluster.worker(far, blocks=len(requests))
    with near.frozen():
        transfers = [decode.fetch(request, near, [n], 1) for n, request in enumerate(requests)]
        far.await_metric("open_transfers", len(requests))
    succeed(*transfers, *[prefill.send(request, blocks=[0], tokens=1) for request in requests])


def test_a_byte_changed_under_tls_is_fetched_again(cluster, tap_on):
    files = new_files("tls")
    near, far = (guarded(cluster, files, transport="tcp") for _ in range(2))
    prefill, decode, tap = cluster.worker(near), cluster.worker(far), tap_on(near)
    tap.damage = True
    move(prefill, decode, "r", tap)
    assert far.metric("link_resumptions_total") == 1


def test_strangers_are_refused_and_both_logs_say_why(cluster):
    ours, theirs, secret = trustme.CA(), trustme.CA(), secret_files(new_secret())
    sources = {"secret": guarded(cluster, secret), "tls": guarded(cluster, tls_files(ours))}
    sources["none"] = cluster.daemon()
    callers = {
        **sources,
        "other secret": guarded(cluster, new_files("secret"), allow_unauthenticated_peers=True),
        "untrusted": guarded(cluster, tls_files(theirs, theirs, ours)),
        "distrustful": guarded(cluster, tls_files(theirs)),
    }
    prefills = {name: cluster.worker(daemon) for name, daemon in sources.items()}
    sends = {name: prefill.offer("r") for name, prefill in prefills.items()}
    decodes = {name: cluster.worker(daemon, name="decode") for name, daemon in callers.items()}
    for source, caller, source_says, caller_says in [
        ("secret", "none", "the source has secret, its caller none", None),
        ("tls", "none", "the source has tls, its caller none", None),
        ("tls", "secret", "the source has tls, its caller secret", None),
        ("none", "tls", "the source has none, its caller tls", None),
        ("secret", "other secret", "no secret in common", None),
        ("tls", "untrusted", "certificate verify failed", "unknown ca"),
        ("tls", "distrustful", "unknown ca", "certificate verify failed"),
    ]:
        caller_says = caller_says or source_says
        fail("protocol", decodes[caller].fetch("r", sources[source]), naming=caller_says)
        logged(sources[source], "refused a peer", source_says)
        logged(callers[caller], "peer link ended", caller_says)
        decodes[caller].assert_holds()
    for name, source in sources.items():
        succeed(decodes[name].fetch("r", source), sends[name])


def test_a_cluster_takes_up_authentication_one_daemon_at_a_time(cluster):
    secret, tls = new_files("secret"), new_files("tls")
    stages = [
        cluster.daemon(transport="tcp"),
        guarded(cluster, secret, transport="tcp", allow_unauthenticated_peers=True),
        guarded(cluster, secret, transport="tcp"),
        guarded(cluster, secret | tls, transport="tcp"),
        guarded(cluster, tls, transport="tcp"),
    ]
    ranks = [cluster.worker(daemon) for daemon in stages]
    for number in range(len(stages) - 1):
        move(ranks[number], ranks[number + 1], f"up {number}")
        move(ranks[number + 1], ranks[number], f"down {number}")
    for daemon, weaker in ((stages[1], "none"), (stages[3], "secret")):
        logged(daemon, "weaker authentication is accepted too", weaker)
        lines = logged(daemon, "a link has weaker authentication")
        assert [line["authentication"] for line in lines] == [weaker] * 2


@pytest.mark.parametrize("method", METHODS)
def test_credentials_rotate_while_daemons_and_links_run(cluster, proxy_to, method):
    if method == "secret":
        a, b = new_secret(), new_secret()
        old, both, new = secret_files(a), secret_files(a, b), secret_files(b)
    else:
        a, b = trustme.CA(), trustme.CA()
        old, both, new = tls_files(a), tls_files(a, a, b), tls_files(b)
    near, far = (guarded(cluster, old, transport="tcp") for _ in range(2))
    prefill, decode = cluster.worker(near), cluster.worker(far)
    move(prefill, decode, "opens the first link")

    near.volume.swap(both)
    far.volume.swap(new if method == "secret" else tls_files(b, a, b))
    for daemon in (near, far):
        logged(daemon, "took up new credentials")
    move(prefill, decode, "midway", proxy_to(near))  # another address, so a new link

    near.volume.swap(new)
    far.volume.swap(old)
    for daemon in (near, far):
        logged(daemon, "took up new credentials", times=2)
    fail("protocol", decode.fetch("too late", proxy_to(near)), naming="authentication failed")
    move(prefill, decode, "on the first link")


def test_bad_new_files_leave_the_old_credentials_in_place(cluster, proxy_to):
    files = new_files("tls") | new_files("secret")
    near = guarded(cluster, files, transport="tcp")
    stray_key = new_files("tls")["tls_key_file"]
    near.volume.swap(files | {"tls_key_file": stray_key, "secret_file": b"hunter2"})
    logged(near, "kept the old credentials", "key values mismatch")
    logged(near, "kept the old credentials", "too short")
    prefill = cluster.worker(near)
    for method in METHODS:
        far = guarded(cluster, {name: files[name] for name in files if name.startswith(method)})
        move(prefill, cluster.worker(far), method)
    near.volume.swap(files | new_files("secret"))
    logged(near, "took up new credentials", "secret_file")
    assert len(logged(near, "kept the old credentials")) == 2
    assert "hunter2" not in near.log_path.read_text()


def test_links_that_come_and_go_leave_no_descriptor(cluster, proxy_to):
    files = new_files("tls")
    near, far = (guarded(cluster, files, transport="tcp") for _ in range(2))
    stranger = cluster.worker(guarded(cluster, new_files("tls")))
    prefill, decode = cluster.worker(near), cluster.worker(far)
    counts = lambda: [len(os.listdir(daemon.proc("fd"))) for daemon in (near, far)]  # noqa: E731
    before = counts()
    for number in range(3):
        move(prefill, decode, f"r{number}", proxy := proxy_to(near))
        proxy.cut()
        move(prefill, decode, f"resumed{number}", proxy)
        fail("protocol", stranger.fetch("r", near))
        proxy.close()
        eventually(lambda: counts() == before, "the same descriptors")
