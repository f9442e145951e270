"""Errors as OpenAI's clients expect them."""

import msgspec
from aiohttp import web


class RouterError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def json(self) -> bytes:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        error = {"message": str(self), "type": kind, "param": None, "code": self.status}
        return msgspec.json.encode({"error": error})

    def response(self) -> web.Response:
        return web.Response(status=self.status, body=self.json(), content_type="application/json")
