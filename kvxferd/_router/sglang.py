"""Takes one request through SGLang's prefill and decode, and through others if they fail.

Both get the same body at once, with a new room and the address of prefill's daemon. Neither can
answer without the other.
"""

import asyncio
import contextlib
import secrets
from collections import Counter

import aiohttp
import msgspec
from aiohttp import web

from kvxferd._core.address import Address
from kvxferd._router.bodies import Body
from kvxferd._router.calls import Call, ServerError
from kvxferd._router.dispatch import PREFILL_REPLY_SECONDS, Fleet, none_healthy, share_blame
from kvxferd._router.servers import Server

_TRIES = 3  # few, since a request may be what kills the servers that it reaches
_ROOMS = 1 << 62  # a list's further prompts take the next numbers


class _State(msgspec.Struct):
    kvxferd_source: str | None = None


class _ServerInfo(msgspec.Struct):
    disaggregation_mode: str = ""
    internal_states: list[_State] = []


async def dispatch(fleet: Fleet, request: web.Request, body: Body) -> web.StreamResponse:
    tried: Counter[Server] = Counter()
    failure = None
    for _ in range(_TRIES):
        target = fleet.decode.pick(tried)
        was_suspect = target is not None and target.is_suspect
        source = fleet.prefill.pick(tried, may_test=not was_suspect)
        if source is None or target is None:
            raise failure or none_healthy("prefill" if target else "decode")
        try:
            return await _try_pair(fleet, request, body, source, target)
        except ServerError as error:
            failure = error
            tried[error.server] += 1
            if error.server is target and error.reason == "error":
                share_blame(source, target, was_suspect)
                tried[source] += 1
    assert failure is not None
    raise failure


async def _try_pair(
    fleet: Fleet, request: web.Request, body: Body, source: Server, target: Server
) -> web.StreamResponse:
    def call(server: Server, data: bytes) -> Call:
        payload = aiohttp.BytesPayload(data, content_type="application/json")
        return Call(fleet.session, server, request, payload)

    if source.daemon is None:
        with contextlib.closing(
            Call(fleet.session, source, request, None, path="server_info")
        ) as ask:
            info = await ask.answer
            if ask.status in (401, 403):
                return await ask.relay()
        source.daemon = _daemon_in(info, source)
    host, port = source.daemon
    fields = {"bootstrap_host": host, "bootstrap_port": port}
    fields["bootstrap_room"] = 1 + secrets.randbelow(_ROOMS)
    fleet.metrics.tries.labels("together").inc()
    with contextlib.ExitStack() as prefills, contextlib.ExitStack() as decodes:
        prefill = call(source, body.unstreamed(fields))
        prefills.callback(prefill.close)
        decode = decodes.enter_context(contextlib.closing(call(target, body.having(fields))))
        await asyncio.wait([prefill.answer, decode.answer], return_when=asyncio.FIRST_COMPLETED)
        if not decode.answer.done():
            await prefill.answer
            if prefill.status != 200:  # the request's own fault
                return await prefill.relay()
            prefill.close()
        await decode.answer
        if decode.status == 200:
            source.succeeded()
            # Prefill is about to answer, and its connection is worth keeping.
            prefill.answer.add_done_callback(lambda _: prefill.close())
            prefills.pop_all()
            later = asyncio.get_running_loop().call_later
            prefills.callback(later, PREFILL_REPLY_SECONDS, prefill.close)
        return await decode.relay()


def _daemon_in(reply: bytes, source: Server) -> Address:
    with contextlib.suppress(ValueError, IndexError):
        info = msgspec.json.decode(reply, type=_ServerInfo)
        if info.disaggregation_mode == "prefill":
            return Address.parse_dialable(info.internal_states[0].kvxferd_source)
    advice = "--disaggregation-mode prefill --disaggregation-transfer-backend kvxferd"
    raise ServerError(source, "no_params", f"names no daemon; start it with {advice}")
