"""OpenAI's shape of an error."""

from typing import Any

from peerd.daemon.gateway.error_bodies import TOO_LONG, ApiError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_TOO_LONG = "This model's maximum context length is exceeded: "  # LiteLLM and others know it by these words


def error_body(error: ApiError) -> dict[str, Any]:
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    message = _TOO_LONG + error.message if error.code == TOO_LONG else error.message
    return {"error": {"message": message, "type": kind, "param": error.param, "code": error.code}}
