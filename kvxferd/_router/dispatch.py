"""Takes one request through prefill and decode.

Decode is called together with prefill, so that KV moves while it is computed. That needs prefill's
engine id, which comes with each of its replies. Until the first, the two are called in turn.
"""

import asyncio
import contextlib
import secrets
from typing import Any

import aiohttp
from aiohttp import web

from kvxferd._router.bodies import Body, params_in
from kvxferd._router.calls import Call, NoAnswerError
from kvxferd._router.servers import Server, Servers

_TRIES = 3
_NO_TRANSFER = {"do_remote_prefill": False}


class Dispatcher:
    def __init__(self, session: aiohttp.ClientSession, prefill: Servers, decode: Servers) -> None:
        self._session = session
        self._prefill = prefill
        self._decode = decode

    async def complete(self, request: web.Request, body: Body) -> web.StreamResponse:
        for _ in range(_TRIES - 1):
            with contextlib.suppress(NoAnswerError):
                return await self._try(request, body)
        return await self._try(request, body)

    async def ask_decode(self, request: web.Request, data: bytes = b"") -> web.StreamResponse:
        with contextlib.closing(Call(self._session, self._decode.pick(), request, data)) as call:
            return await call.relay(request)

    async def _try(self, request: web.Request, body: Body) -> web.StreamResponse:
        if not body.needs_prefill:
            return await self.ask_decode(request, body.for_decode(_NO_TRANSFER))
        source, target, id = self._prefill.pick(), self._decode.pick(), secrets.token_hex(16)
        with contextlib.ExitStack() as decodes, contextlib.ExitStack() as prefills:

            def call_decode(params: dict[str, Any]) -> Call:
                decodes.close()
                call = Call(self._session, target, request, body.for_decode(params))
                return decodes.enter_context(contextlib.closing(call))

            decode, assumed = None, source.engine_id
            if assumed is None:
                decodes.enter_context(target.working())
            else:
                params = {"do_remote_prefill": True, "do_remote_decode": False}
                decode = call_decode(params | {"transfer_id": id, "remote_engine_id": assumed})
            prefill = Call(self._session, source, request, body.for_prefill(id))
            prefills.callback(prefill.close)
            prefill.answer.add_done_callback(lambda _: prefill.close())
            answers = [call.answer for call in (prefill, decode) if call is not None]
            await asyncio.wait(answers, return_when=asyncio.FIRST_COMPLETED)
            if decode is not None and decode.answer.done():
                if decode.answer.exception() is None and decode.ok:
                    prefills.pop_all()  # it is about to answer, and its connection is worth keeping
                    return await decode.relay(request)
                if not prefill.answer.done():
                    return await decode.relay(request)
            reply = await prefill.answer
            if not prefill.ok:
                decodes.close()
                return await prefill.relay(request)
            given = self._learn(source, reply, id)
            if decode is None or source.engine_id != assumed:
                decode = call_decode(given)
            return await decode.relay(request)

    @staticmethod
    def _learn(source: Server, reply: bytes, id: str) -> dict[str, Any]:
        """Only a connector that gives our id back can be called together with decode."""
        source.engine_id = None
        params = params_in(reply)
        engine_id = params.get("remote_engine_id")
        if params.get("transfer_id") == id and isinstance(engine_id, str):
            source.engine_id = engine_id
        return params
