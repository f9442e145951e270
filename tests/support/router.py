"""The router's process, before HTTP servers whose every answer the test gives by hand."""

import contextlib
import http.server
import json
import queue
import threading

from serving.processes import Router

from support.waiting import WAIT_SECONDS, eventually

PROMPT = {"prompt": "hi", "max_tokens": 9}


class Call(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path in ("/health", "/ready"):
            self.server.probes += 1
            if self.server.health is None:  # frozen
                self.connection.recv(1)
                return
            self.answer(self.server.health, {})
        else:
            self.do_POST()

    def do_POST(self):
        self.data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_json = self.headers.get_content_type() == "application/json"
        self.body = json.loads(self.data) if is_json else {}
        self.params = self.body.get("kv_transfer_params")
        self.hung_up = threading.Event()
        self.server.calls.put(self)
        with contextlib.suppress(OSError):
            self.connection.recv(1)
        self.hung_up.set()

    do_OPTIONS = do_POST

    def answer(self, status, body):
        data = json.dumps(body)
        self.begin(status, "application/json", "Content-Length", len(data), body=data)

    def prefilled(self, engine="e1", cached=0, lists=True):
        params = {"do_remote_prefill": True, "transfer_id": self.params["transfer_id"]}
        params["remote_prefill_cached_tokens"] = cached
        if lists and "list_id" in self.params:
            params["list_id"] = self.params["list_id"]
        self.answer(200, {"kv_transfer_params": params | {"remote_engine_id": engine}})

    def begin(self, status, kind, *framing, body=""):
        head = "HTTP/1.1 {} -\r\nConnection: close\r\nContent-Type: {}\r\n{}: {}\r\n\r\n"
        self._write((head.format(status, kind, *framing) + body).encode())

    def event(self, data):
        self._write(b"%x\r\n%s\r\n" % (len(data), data))

    def stream(self, *events, end=True):
        self.begin(200, "text/event-stream", "Transfer-Encoding", "chunked")
        for event in events:
            self.event(sse(event))
        if end:
            self.event(b"")

    def break_off(self):
        with contextlib.suppress(OSError):
            self.connection.shutdown(2)

    def _write(self, data):
        """The caller may hang up at any byte, such as the status or an error event."""
        with contextlib.suppress(OSError):
            self.wfile.write(data)


class Upstream(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Call)
        self.url, self.health = f"http://127.0.0.1:{self.server_port}", 200
        self.calls, self.probes = queue.Queue(), 0
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def take(self):
        return self.calls.get(timeout=WAIT_SECONDS)

    def close(self):
        self.shutdown()
        self.server_close()


class Rig:
    def __init__(self, folder, cleanup, *flags, prefills=1, decodes=1):
        self._keep = lambda thing: cleanup.enter_context(contextlib.closing(thing))
        self.prefills = [self._keep(Upstream()) for _ in range(prefills)]
        self.decodes = [self._keep(Upstream()) for _ in range(decodes)]
        self.prefill, self.decode = self.prefills[0], self.decodes[0]
        self.router = self._keep(Router(folder, self.prefills, self.decodes, *flags)).ready()

    def ask(self, body=PROMPT, path="/v1/completions", **options):
        return self._keep(self.router.open("POST", path, body, **options))

    def acquainted(self):
        for _ in self.prefills:
            client = self.ask()
            take(self.prefills).prefilled()
            take(self.decodes).answer(200, {})
            assert reply(client) == (200, {})
        return self


def take(servers):
    """The next call to any of them."""
    return eventually(lambda: [each for each in servers if not each.calls.empty()])[0].take()


def sse(*events):
    return b"".join(b"data: %s\n\n" % json.dumps(event).encode() for event in events)


def error_of(status, body):
    assert set(body["error"]) == {"message", "type", "param", "code"}
    return status, body["error"]["message"]


def reply(client):
    response = client.getresponse()
    return response.status, json.load(response)
