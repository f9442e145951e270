"""The router stops within its stated time, whatever its requests wait for."""

import http.client
import socket

import pytest
from support.router import Rig
from support.waiting import WAIT_SECONDS

from kvxferd._cli import main


@pytest.mark.parametrize("seconds", [0, 1])
def test_what_is_open_after_the_drain_is_closed_and_aborted(tmp_path, cleanup, seconds):
    rig = Rig(tmp_path, cleanup, "--drain-seconds", seconds).acquainted()
    upload = cleanup.enter_context(socket.create_connection(("127.0.0.1", rig.router.port)))
    upload.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: r\r\nContent-Length: 9\r\n\r\n{")
    streaming = rig.ask()
    rig.prefill.take().prefilled()
    (decode := rig.decode.take()).begin(200, "text/event-stream", "Transfer-Encoding", "chunked")
    decode.event(b"data: 1\n\n")
    stream = streaming.getresponse()
    waiting, calls = rig.ask(), [decode, rig.prefill.take(), rig.decode.take()]

    rig.router.process.terminate()
    assert rig.router.process.wait(WAIT_SECONDS) == 0
    assert all(call.hung_up.wait(WAIT_SECONDS) for call in calls)
    for read in (stream.read, waiting.getresponse):  # neither may look complete
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            read()
    assert "--drain-seconds has passed" in rig.router.log()
    assert "Traceback" not in rig.router.log()


def test_the_default_drain_fits_the_30_seconds_of_kubernetes():
    servers = "--prefill", "http://127.0.0.1:1", "--decode", "http://127.0.0.1:2"
    assert main._parser().parse_args(["route", *servers]).drain_seconds == 25
