"""Takes one request through vLLM's prefill and decode, and through others if they fail.

Decode is called together with prefill, so that KV moves while it is computed. That needs prefill's
engine id, which comes with each of its replies. Until the first, the two are called in turn.
"""

import asyncio
import contextlib
import secrets
from collections import Counter
from typing import Any, NamedTuple

import aiohttp
from aiohttp import web

from kvxferd._router.answers import params_in
from kvxferd._router.bodies import Body
from kvxferd._router.calls import Call, ServerError
from kvxferd._router.errors import RouterError
from kvxferd._router.metrics import Metrics
from kvxferd._router.servers import Health, Server, Servers

# Few, since a request may be what kills the servers that it reaches.
_TRIES_WITH_PREFILL = 2
_TRIES = 4
PREFILL_REPLY_SECONDS = 1.0  # once decode has its answer
_NO_TRANSFER = {"do_remote_prefill": False}
_CACHED = "remote_prefill_cached_tokens"  # vLLM reports it in place of the tokens that moved


class Fleet(NamedTuple):
    session: aiohttp.ClientSession
    prefill: Servers
    decode: Servers
    metrics: Metrics


class Dispatch:
    """Of one request. A `Body` is of one that generates; any other passes on as it came."""

    def __init__(self, fleet: Fleet, request: web.Request, body: Body | bytes) -> None:
        self._fleet, self._request, self._body = fleet, request, body

    async def run(self) -> web.StreamResponse:
        fleet = self._fleet
        body = self._body if isinstance(self._body, Body) and self._body.needs_prefill else None
        tried: Counter[Server] = Counter()
        spent = set()  # decode servers that would only say the same again
        failure = none_healthy("decode")
        for number in range(_TRIES):
            if (target := fleet.decode.pick(tried)) is None or target in spent:
                break
            source, was_suspect = None, target.is_suspect
            if body and number < _TRIES_WITH_PREFILL:
                source = fleet.prefill.pick(tried, may_test=not was_suspect)
            try:
                answer = await self._try_pair(body, source, target) if body and source else None
                if answer is not None:
                    return answer
                source = None
                with contextlib.closing(self._call_alone(target)) as call:
                    return await call.relay()
            except ServerError as error:
                failure = error
                tried[error.server] += 1
                if error.server is not target or error.answer is None:
                    continue
                if source is None or error.reason == "busy":
                    spent.add(target)
                else:
                    share_blame(source, target, was_suspect)
                    tried[source] += 1
        raise failure

    async def find_stored(self) -> web.StreamResponse:
        """Asks each decode server until one knows the response that the request names."""
        decode, failure = self._fleet.decode, None
        servers = decode.having(Health.UP) + decode.having(Health.SILENT)
        for server in servers:
            with contextlib.closing(self._call_alone(server)) as call:
                try:
                    await call.answer
                except ServerError as error:  # it may be the one, so no later 404 counts
                    failure = error
                    continue
                if call.status != 404 or (server is servers[-1] and failure is None):
                    return await call.relay()
        raise failure or none_healthy("decode")

    async def _try_pair(
        self, body: Body, source: Server, target: Server
    ) -> web.StreamResponse | None:
        """None if prefill refuses it, as it does when its one token is half of a tool call."""
        id, assumed = secrets.token_hex(16), source.engine_id
        list_id = id if assumed is None or source.sends_lists else None
        self._fleet.metrics.tries.labels("in_turn" if assumed is None else "together").inc()
        with contextlib.ExitStack() as decodes, contextlib.ExitStack() as prefills:

            def call_decode(params: dict[str, Any]) -> Call:
                decodes.close()
                call = self._call(target, body, body.for_decode(params))
                return decodes.enter_context(contextlib.closing(call))

            decode = None
            if assumed is None:
                decodes.enter_context(target.working())
            else:
                decode = call_decode(_made_up_params(id, assumed, list_id))
            prefill = self._call(source, body, body.for_prefill(id, list_id is not None))
            prefills.callback(prefill.close)
            prefill.answer.add_done_callback(lambda _: prefill.close())
            calls = [call.answer for call in (prefill, decode) if call is not None]
            await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
            if body.streams_a_list and decode is not None and decode.status == 200:
                await asyncio.wait([prefill.answer])  # decode has shown only one prompt's token
            if decode is not None and decode.status == 200 and not body.streams_a_list:
                # Prefill is about to answer, and its connection is worth keeping.
                prefills.pop_all()
                later = asyncio.get_running_loop().call_later
                prefills.callback(later, PREFILL_REPLY_SECONDS, prefill.close)
            elif decode is None or prefill.answer.done():
                reply = await prefill.answer
                if prefill.status != 200:
                    return None
                given = _learn(source, reply, id)
                told = given.get("remote_engine_id"), given.get("list_id")
                if decode is None or told != (assumed, list_id):
                    decode = call_decode(given)
            await decode.answer
            if decode.status == 200 and prefill.status == 200:
                source.succeeded()
            return await decode.relay(lambda: _cached_tokens(prefill))

    def _call_alone(self, target: Server) -> Call:
        if isinstance(self._body, Body):
            self._fleet.metrics.tries.labels("decode_alone").inc()
            return self._call(target, self._body, self._body.for_decode(_NO_TRANSFER))
        kind = self._request.headers.get("Content-Type", "application/json")
        payload = aiohttp.BytesPayload(self._body, content_type=kind) if self._body else None
        return Call(self._fleet.session, target, self._request, payload)

    def _call(self, server: Server, body: Body, data: bytes) -> Call:
        payload = aiohttp.BytesPayload(data, content_type="application/json")
        return Call(self._fleet.session, server, self._request, payload, body)


def none_healthy(role: str) -> RouterError:
    return RouterError(503, f"no {role} server is healthy")


def share_blame(source: Server, target: Server, target_was_suspect: bool) -> None:
    """A failed transfer may be either side's fault, unless just one had failed before."""
    source.forget()
    if source.is_suspect and not target_was_suspect:
        target.succeeded()
    if source.is_suspect or not target_was_suspect:
        source.suspect()


def _made_up_params(id: str, engine_id: str, list_id: str | None) -> dict[str, Any]:
    """What prefill's reply will have for decode."""
    params = {"do_remote_prefill": True, "do_remote_decode": False, _CACHED: 0}
    ids = {"transfer_id": id, "remote_engine_id": engine_id}
    return params | ids | ({} if list_id is None else {"list_id": list_id})


def _learn(source: Server, reply: bytes, id: str) -> dict[str, Any]:
    """Only a connector that gives our id back can be called together with decode."""
    if not (params := params_in(reply)):
        advice = (
            "gave no kv_transfer_params; start it with --kv-transfer-config, or if it is SGLang, "
            "give the router --engine sglang"
        )
        raise ServerError(source, "no_params", advice)
    engine_id = params.get("remote_engine_id")
    ours = params.get("transfer_id") == id and isinstance(engine_id, str)
    source.engine_id = engine_id if ours else None
    source.sends_lists = params.get("list_id") == id
    return params


async def _cached_tokens(prefill: Call) -> int:
    await asyncio.wait([prefill.answer], timeout=PREFILL_REPLY_SECONDS)
    prefill.close()
    params = params_in(prefill.answer.result()) if prefill.status == 200 else None
    cached = (params or {}).get(_CACHED)
    return cached if isinstance(cached, int) else 0
