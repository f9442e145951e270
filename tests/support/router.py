"""The router's process, before HTTP servers whose every answer the test gives by hand."""

import contextlib
import http.server
import json
import queue
import threading

from serving.processes import Router

from support.waiting import WAIT_SECONDS

PROMPT = {"prompt": "hi", "max_tokens": 9}


class Call(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/health":
            self.answer(self.server.health, {})
        else:
            self.do_POST()

    def do_POST(self):
        self.data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.body = json.loads(self.data or "{}")
        self.params = self.body.get("kv_transfer_params")
        self.hung_up = threading.Event()
        self.server.calls.put(self)
        with contextlib.suppress(OSError):
            self.connection.recv(1)
        self.hung_up.set()

    def answer(self, status, body):
        self.begin(status, "application/json", "Content-Length", len(data := json.dumps(body)))
        self.wfile.write(data.encode())

    def prefilled(self, engine="e1"):
        params = {"do_remote_prefill": True, "transfer_id": self.params["transfer_id"]}
        self.answer(200, {"kv_transfer_params": params | {"remote_engine_id": engine}})

    def begin(self, status, kind, *framing):
        head = "HTTP/1.1 {} -\r\nConnection: close\r\nContent-Type: {}\r\n{}: {}\r\n\r\n"
        self.wfile.write(head.format(status, kind, *framing).encode())

    def event(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def break_off(self):
        self.connection.shutdown(2)


class Upstream(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Call)
        self.url, self.health = f"http://127.0.0.1:{self.server_port}", 200
        self.calls = queue.Queue()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def take(self):
        return self.calls.get(timeout=WAIT_SECONDS)

    def close(self):
        self.shutdown()
        self.server_close()


class Rig:
    def __init__(self, folder, cleanup, *flags, decodes=1):
        self._keep = lambda thing: cleanup.enter_context(contextlib.closing(thing))
        self.prefill, *self.decodes = (self._keep(Upstream()) for _ in range(1 + decodes))
        self.decode = self.decodes[0]
        self.router = self._keep(Router(folder, [self.prefill], self.decodes, *flags)).ready()

    def ask(self, body=PROMPT, path="/v1/completions", **options):
        return self._keep(self.router.open("POST", path, body, **options))

    def acquainted(self):
        client = self.ask()
        self.prefill.take().prefilled()
        self.decode.take().answer(200, {})
        assert reply(client) == (200, {})
        return self


def reply(client):
    response = client.getresponse()
    return response.status, json.load(response)
