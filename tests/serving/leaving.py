"""A middleware for `vllm serve`. With it a test takes a server out of vllm-router before it stops
that server, as the chart does with a terminating pod."""

from starlette.responses import Response

_state = {"status": 200}


async def readiness(request, call_next):
    if request.url.path != "/in-service":
        return await call_next(request)
    if request.method == "DELETE":
        _state["status"] = 503
    return Response(status_code=_state["status"])
