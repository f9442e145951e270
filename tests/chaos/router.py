"""Keeps requests open on every route, and checks how each ends on all its ranks together."""

import asyncio
import itertools
from dataclasses import replace

from chaos.request import Request

_OPEN_PER_ROUTE = {"tcp": 3, "tls": 6, "shm": 5, "mooncake": 3, "direct": 3}
OPEN_SECONDS_MAX = 20  # far beyond any fault and the daemons' limits together
_CANCELLED_SHARE = 0.04
_TRIES_WHEN_HEALED = 3  # a link that a fault has doomed may not have ended yet


class Router:
    def __init__(self, tally, rng, cancelling):
        """After that share of failures it cancels the request's other calls, as some routers do."""
        self._tally, self._rng, self._cancelling = tally, rng, cancelling
        self._tasks = []
        self._numbers = itertools.count(1)
        self._stopping = False

    def add(self, routes):
        routes = [route for route in routes for _ in range(_OPEN_PER_ROUTE[route.transport])]
        self._tasks += [asyncio.create_task(self._keep_busy(route)) for route in routes]

    async def stop(self):
        """Returns once the open requests have ended."""
        self._stopping = True
        await asyncio.gather(*self._tasks)

    async def check_every_route(self, deployment):
        await asyncio.gather(*(self._check_route(r, deployment) for r in deployment.routes))

    async def _check_route(self, route, deployment):
        for _ in range(_TRIES_WHEN_HEALED):
            await deployment.await_helpers()
            request = replace(self._new_request(route, None), timeout=None)
            if not any(reasons := await self._serve(route, request, cancel=False)):
                return
        self._tally.violation(f"stuck: route {route.name} still fails when healed: {reasons}")

    async def _keep_busy(self, route):
        id = None
        while not (self._stopping or route.retired):
            for rank in (*route.senders, *route.receivers):
                await rank.ready.wait()
            request = self._new_request(route, id)
            reasons = await self._serve(route, request, self._rng.random() < _CANCELLED_SHARE)
            id = None if any(reasons) else request.id  # a retry needs a new id
            if {"daemon_lost", "unreachable"} & set(reasons):
                await asyncio.sleep(0.05)

    def _new_request(self, route, id):
        number = next(self._numbers)
        return Request.random(self._rng, id or f"r{number}", number, route.source)

    async def _serve(self, route, request, cancel):
        calls = [(rank, "send") for rank in route.senders]
        calls += [(rank, "receive") for rank in route.receivers]
        ends = {}
        for rank, verb in self._rng.sample(calls, len(calls)):
            ends[rank] = rank.call(verb, request)
            if self._rng.random() < 0.1:
                await asyncio.sleep(self._rng.uniform(0, 0.01))
        if cancel:
            await asyncio.sleep(self._rng.uniform(0, 0.01))
            self._rng.choice(calls)[0].order("cancel", request.number)
        reasons = await self._outcomes(request, ends)
        self._judge(route, request, reasons)
        if route.undisturbed and any(reasons.values()) and not (cancel or request.timeout):
            self._tally.violation(f"failed without a fault: {list(reasons.values())}: {request}")
        return list(reasons.values())

    async def _outcomes(self, request, ends):
        def cancel_the_rest(end):
            for rank in ends if end.result() else ():
                rank.order("cancel", request.number)

        if self._rng.random() < self._cancelling:
            for end in ends.values():
                end.add_done_callback(cancel_the_rest)
        await asyncio.wait(ends.values(), timeout=OPEN_SECONDS_MAX)
        return {rank: end.result() if end.done() else "open" for rank, end in ends.items()}

    def _judge(self, route, request, reasons):
        sent, received = ({reasons[r] for r in side} for side in (route.senders, route.receivers))
        named = {rank.name: reason for rank, reason in reasons.items()}
        if "open" in sent | received:
            self._tally.violation(f"left open: {named}: {request}")
        elif request.have == request.wanted:
            pass  # the daemon acknowledges it at once, and a cancel may cross that
        elif None in sent and received - {None, "killed"}:
            self._tally.violation(f"a send succeeded without its receiver: {named}: {request}")
        elif received == {None}:
            self._tally.verified[route.transport] += 1
            route.verified += 1
