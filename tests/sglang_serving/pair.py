"""Calls a prefill and a decode server as a router does, with each call in the test's hands."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

from support.waiting import eventually

from sglang_serving.models import prompt
from sglang_serving.processes import body_of

_ROOMS = itertools.count(1)


class Call:
    def __init__(self, server, body):
        self._server, self._rid = server, body["rid"]
        self._connection = server.open("POST", "/generate", body)

    def result(self):
        try:
            response = self._connection.getresponse()
            return response.status, json.loads(response.read())
        finally:
            self._connection.close()

    def reply(self):
        status, reply = self.result()
        assert status == 200, reply
        return reply

    def problem(self):
        """Why it has failed or was aborted."""
        status, reply = self.result()
        if status != 200:
            return json.dumps(reply)
        assert reply["meta_info"]["finish_reason"]["type"] == "abort", reply
        return reply["meta_info"]["finish_reason"]["message"]

    def abort(self):
        assert self._server.call("POST", "/abort_request", {"rid": self._rid})[0] == 200


class Pair:
    def __init__(self, model, prefill, decode):
        self.model, self.prefill, self.decode = model, prefill, decode

    def body(self, ids, tokens=6, source=None, **fields):
        """`source` is the daemon, or a proxy in front of it."""
        host, _, port = (source or self.prefill.daemon).address.rpartition(":")
        room = next(_ROOMS)
        bootstrap = {"bootstrap_host": host, "bootstrap_port": int(port), "bootstrap_room": room}
        return body_of(ids, tokens, **{"rid": f"request-{room}-", **bootstrap, **fields})

    def start(self, *arguments, **fields):
        body = self.body(*arguments, **fields)
        return Call(self.prefill, body), Call(self.decode, body)

    def check(self, ids, tokens=6, **fields):
        """Returns decode's reply, which must have the tokens of the model alone."""
        sent, received = self.start(ids, tokens, **fields)
        reply = received.reply()
        sent.reply()
        assert len(reply["output_ids"]) == tokens
        self.model.check(ids, reply)
        return reply

    def check_together(self, prompts, tokens=6):
        for ids in prompts:
            self.model.tokens(ids, tokens)
        with ThreadPoolExecutor(8) as clients:
            return list(clients.map(lambda ids: self.check(ids, tokens), prompts))

    def check_lengths(self, lengths=(1, 2, 15, 16, 17, 33, 64, 65, 130, 200), tokens=6):
        """Around the ends of pages, windows and chunks, alone and then with hits on each other."""
        self.check_together([prompt(n, seed=n) for n in lengths], tokens)
        self.check_together([prompt(n) for n in lengths * 2], tokens)

    def assert_idle(self):
        for server in self.prefill, self.decode:
            if server.can_flush:
                eventually(server.is_idle, "an idle server")
            eventually(lambda server=server: server.used_tokens() == 0, "no page in use")
            server.daemon.await_metric("held_blocks", 0)
            assert "Scheduler hit an exception" not in server.log()
