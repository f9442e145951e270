"""The rig for the reported failures, and the check that follows every one of them."""

import secrets
import subprocess
from collections import Counter

import numpy as np
import pytest

from support.cluster import new_cluster
from support.devices import HARDWARE, Cpu
from support.kv import BLOCK_BYTES, CANARY, SOURCE, TARGET, TOKENS
from support.waiting import WAIT_SECONDS, eventually
from support.wrapper import python_behind

WHOLE = ("r", TARGET, 0, TOKENS)
SETTINGS = {"staging": {"ring_bytes": 8 * BLOCK_BYTES}}

only_tcp = pytest.mark.parametrize("case_transport", ["tcp"])
only_mapped = pytest.mark.parametrize("pools", ["mapped"])
only_staged = pytest.mark.parametrize("pools", ["staged"])


class Record:
    """Every transfer of one rank. A request's KV is the one that `write` makes from its id."""

    def __init__(self, worker):
        self._worker = worker
        self._transfers = []
        self._grants = {}  # the latest receive into each table, oldest first
        self._sent = False
        worker.send, worker.receive = self._send, self._receive

    def _send(self, request, **options):
        self._sent = True
        self._transfers.append(self._worker.engine.send(request, **options))
        return self._transfers[-1]

    def _receive(self, request, **options):
        self._transfers.append(into := self._worker.engine.receive(request, **options))
        grant = tuple(options["blocks"]), options.get("have", 0), options["tokens"]
        self._grants.pop(grant, None)
        self._grants[grant] = into
        return into

    def check(self):
        assert all(transfer.wait(WAIT_SECONDS) for transfer in self._transfers)
        assert Counter(self._worker.finished()) == Counter(self._transfers)
        for plane in () if self._sent else self._worker.planes():
            found = self._worker.view(*plane)
            assert np.array_equal(found, self._expected(found, *plane)), plane

    def _expected(self, found, layer, plane):
        expected = np.full_like(found, CANARY)
        for grant, into in self._grants.items():
            if into._state.failure is None:
                self._worker._put(expected, into.id, *grant, layer, plane)
            else:
                rows = self._worker._rows(*grant)
                expected[rows] = found[rows]
        return expected


class Case:
    """`near` serves prefill and `far` decode. Tests share them until they `start` their own."""

    def __init__(self, cluster, shared, transport, staged):
        self.near, self.far = shared
        self.model = f"test/{secrets.token_hex(4)}"
        self.staged = staged
        self._cluster = cluster
        self._transport = transport
        self._records = []

    def start(self, **settings):
        return self._cluster.daemon(**{"transport": self._transport, **SETTINGS, **settings})

    def rank(self, daemon, **options):
        options = {"device": Cpu() if self.staged else None, "model": self.model, **options}
        self._records.append(Record(worker := self._cluster.worker(daemon, **options)))
        return worker

    def ranks(self, **options):
        return self.rank(self.near, **options), self.rank(self.far, **options)

    def check(self):
        """One result for each transfer; exact bytes for a success; canaries; no block held."""
        for record in self._records:
            record.check()
        for daemon in {self.near, self.far, *self._cluster.daemons}:
            daemon.await_metric("held_blocks", 0)


def begin(prefill, decode, request, layers, table=TARGET, source=None):
    """Returns both transfers and the open step, once that many layers have arrived."""
    into = decode.fetch(request, source or prefill, table)
    out = prefill.send(request, blocks=SOURCE, tokens=TOKENS, slot=0)
    prefill.write(request, SOURCE)
    step = prefill.step([(0, 0, TOKENS)]).__enter__()
    for layer in range(layers):
        step.layer_written(layer)
        assert into.wait_layer(layer, WAIT_SECONDS)
    return out, into, step


def await_attached(worker):
    eventually(lambda: worker._transfers.connection.up)


@pytest.fixture(scope="session")
def case_daemons():
    with new_cluster() as cluster:
        yield {
            transport: [cluster.daemon(transport=transport, **SETTINGS) for _ in range(2)]
            for transport in ("tcp", "shm")
        }


@pytest.fixture(params=["tcp", "shm"])
def case_transport(request):
    return request.param


@pytest.fixture(params=["mapped", "staged"])
def pools(request):
    return request.param


@pytest.fixture
def case(cluster, case_daemons, case_transport, pools):
    case = Case(cluster, case_daemons[case_transport], case_transport, pools == "staged")
    yield case
    case.check()


@pytest.fixture
def unshared(tmp_path):
    """Inside its block, a new Python process starts in namespaces of its own, after `setup`."""

    def block(*options, setup="true"):
        command = ["unshare", "--map-root-user", *options, "sh", "-c", f'{setup} && exec "$@"', "-"]
        if subprocess.run([*command, "true"], capture_output=True).returncode:
            pytest.skip(f"{HARDWARE}this kernel refuses unshare {' '.join(options)}")
        return python_behind(tmp_path, *command)

    return block
