"""Refusals and failures, which each dialect words in its own shape."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Scope

from peerd.protocol.errors import SwarmError
from peerd.protocol.requests.structures import NotText

_RETRY_SECONDS = 2
ERROR_BODY = "peerd.error_body"  # the key of a request's scope that holds its dialect's `ErrorBody`
TOO_LONG = "context_length_exceeded"

_STATUSES = {"invalid_request": 400, "too_long": 400, "busy": 429, "internal": 500}
_CODES = {"too_long": TOO_LONG, "busy": "rate_limit_exceeded"}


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

    def response(self, scope: Scope, **beside: object) -> Response:
        headers = {"retry-after": str(_RETRY_SECONDS)} if self.status in (429, 503) else {}
        if self.status == 401:
            headers["www-authenticate"] = "Bearer"
        return json_response(scope[ERROR_BODY](self) | beside, self.status, headers)


ErrorBody = Callable[[ApiError], dict[str, Any]]


def invalid(param: str | None, message: str) -> ApiError:
    return ApiError(400, "invalid_request", message, param)


def unsupported(param: str, why: str) -> ApiError:
    return ApiError(400, "unsupported_parameter", f"{param} is not supported: {why}", param)


def unsupported_prefill(index: int) -> ApiError:
    return unsupported(
        f"messages[{index}]", "an answer cannot be begun for the model. End with a user's message"
    )


def busy(why: str) -> ApiError:
    return ApiError(429, "rate_limit_exceeded", f"{why}; try again shortly")
