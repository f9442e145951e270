"""An HTTP server in the place of a pod's engine."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from deploy.programs import own_loopback


class StandIn(ThreadingHTTPServer):
    """Its answer is its name, after the name in the `kv_transfer_params` that it was given."""

    def __init__(self, name, port):
        self.name, self.address = name, own_loopback()
        self.asked, self.may_answer = threading.Event(), threading.Event()
        self.may_answer.set()
        super().__init__((self.address, port), _Handler)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.may_answer.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(200 if self.path == "/health" else 404, {})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        engine, source = self.server, request["kv_transfer_params"].get("source")
        engine.asked.set()
        engine.may_answer.wait()
        choices = [{"text": f"{source} {engine.name}"}]
        self._answer(200, {"choices": choices, "kv_transfer_params": {"source": engine.name}})

    def _answer(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
