"""Refusals and failures, in OpenAI's shape."""

from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.responses import Response

from peerd.protocol.errors import SwarmError
from peerd.protocol.requests.structures import NotText

_RETRY_SECONDS = 2
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_STATUSES = {"invalid_request": 400, "too_long": 400, "busy": 429, "internal": 500}
_CODES = {"too_long": "context_length_exceeded", "busy": "rate_limit_exceeded"}


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param

    @classmethod
    def of(cls, error: SwarmError) -> "ApiError":
        if isinstance(error, NotText):
            return cls(400, "unsupported_parameter", error.message, error.path)
        return cls(_STATUSES.get(error.code, 503), _CODES.get(error.code, error.code), error.message)

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        headers = {"retry-after": str(_RETRY_SECONDS)} if self.status in (429, 503) else {}
        if self.status == 401:
            headers["www-authenticate"] = "Bearer"
        return json_response(self.body(), self.status, headers)


def invalid(param: str | None, message: str) -> ApiError:
    return ApiError(400, "invalid_request", message, param)


def unsupported(param: str, why: str) -> ApiError:
    return ApiError(400, "unsupported_parameter", f"{param} is not supported: {why}", param)


def busy(why: str) -> ApiError:
    return ApiError(429, "rate_limit_exceeded", f"{why}; try again shortly")
