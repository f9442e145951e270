import socket

import pytest

import kvxferd
from kvxferd._core.sources import SourceRule, is_allowed


@pytest.mark.parametrize(
    ("rule", "admitted", "refused"),
    [
        ("10.8.0.0/16", ["10.8.3.4:1"], ["10.9.0.1:1", "10.8.0.1.example:1", "168296449:1"]),
        ("10.8.0.0/16:7440", ["10.8.3.4:7440"], ["10.8.3.4:22", "[::ffff:10.8.0.1]:7440"]),
        ("10.8.0.1", ["10.8.0.1:7440"], ["10.8.0.11:7440", "010.8.0.1:7440"]),
        ("fd00::/8", ["[fd00::5]:1"], ["[fe80::1]:1", "10.0.0.1:1"]),
        ("[FD00::/8]:7440", ["[fd00::5]:7440"], ["[fd00::5]:7441"]),
        ("Node7", ["node7:1", "NODE7:2"], ["node77:1", "a.node7:1"]),
        ("*.prefill.svc:7440", ["a.b.prefill.svc:7440"], ["prefill.svc:7440", "xprefill.svc:7440"]),
    ],
)
def test_a_rule_admits_what_it_names(rule, admitted, refused):
    rules = [SourceRule.parse("other"), SourceRule.parse(rule)]
    assert [source for source in admitted + refused if is_allowed(source, rules)] == admitted


@pytest.mark.parametrize(
    "rule", ["", "*", "*.1", "a*.b", "10.0.0.1/16", "10.0.0", "a:0", "a:65536", "http://a", "a b"]
)
def test_a_malformed_rule_is_refused_with_examples(rule):
    with pytest.raises(ValueError, match="give a network, address or name"):
        SourceRule.parse(rule)


def test_a_source_that_is_not_listed_is_never_dialled(cluster):
    near = cluster.daemon()
    decode = cluster.worker(cluster.daemon(allowed_sources=[near.address])).engine
    with socket.create_server(("127.0.0.1", 0)) as other:
        sources = [near.address, f"127.0.0.1:{other.getsockname()[1]}"]
        with pytest.raises(
            kvxferd.TransferError, match=f"allowed_sources .* {sources[1]}"
        ) as error:
            decode.receive("a", source=sources, blocks=[1], tokens=4).result(5)
        assert error.value.reason == "unreachable"

        cluster.worker(near).engine.send("b", blocks=[1], tokens=4)
        decode.receive("b", source=near.address, blocks=[1], tokens=4).result(5)
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
