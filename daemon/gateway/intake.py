"""What every request passes first: the access checks, a bounded upload, and a watch on its connection."""

from collections.abc import Callable

import trio
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from peerd.daemon.gateway.access import needs_key
from peerd.daemon.gateway.error_bodies import ApiError, busy
from peerd.protocol import limits
from peerd.protocol.lifetime import ungrouped

_LINGER_SECONDS = 2.0


class Checked:
    """Lets through the requests for which `check` raises no `ApiError`, before their bodies are read."""

    def __init__(self, app: ASGIApp, check: Callable[[Scope], None]) -> None:
        self._app = app
        self._check = check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        try:
            self._check(scope)
        except ApiError as error:
            return await _refuse(error, scope, receive, send)
        await self._app(scope, receive, send)


class Intake:
    """Reads a request's body, and cancels its handler if the client leaves."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._requests = 0
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = bytearray()
        counted = needs_key(scope["path"])  # or a client with no key could use up the room of those with one
        self._requests += counted
        try:
            try:
                if counted and self._requests > limits.HTTP_REQUESTS:
                    raise busy(f"this gateway is serving {limits.HTTP_REQUESTS} requests")
                complete = await self._read(scope, receive, body)
            except ApiError as error:
                return await _refuse(error, scope, receive, send)
            if complete:
                await self._handle(scope, body, receive, send)
        finally:
            self._requests -= counted
            self._held_bytes -= len(body)

    async def _read(self, scope: Scope, receive: Receive, body: bytearray) -> bool:
        """False if the client left."""
        _check_size(scope, int(Headers(scope=scope).get("content-length", 0)))
        deadline = trio.current_time() + limits.HTTP_UPLOAD_SECONDS
        while True:
            with trio.move_on_at(min(deadline, trio.current_time() + limits.HTTP_STALL_SECONDS)) as patience:
                message = await receive()
            if patience.cancelled_caught:
                raise ApiError(408, "request_timeout", "the request's body came too slowly; send it again")
            if message["type"] != "http.request":
                return False
            piece = message["body"]
            _check_size(scope, len(body) + len(piece))
            if self._held_bytes + len(piece) > limits.HTTP_HELD_BYTES:
                raise busy("this gateway holds too many large requests")
            body += piece
            self._held_bytes += len(piece)
            if not message["more_body"]:
                return True

    async def _handle(self, scope: Scope, body: bytearray, receive: Receive, send: Send) -> None:
        read = answered = False

        async def receive_body() -> Message:
            nonlocal read
            if read:
                await trio.sleep_forever()
            read = True
            return {"type": "http.request", "body": bytes(body), "more_body": False}

        async def send_noting_end(message: Message) -> None:
            nonlocal answered
            answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        async def watch() -> None:
            await receive()
            if not answered:  # an answer's end is reported as a disconnection too
                nursery.cancel_scope.cancel()

        with ungrouped():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(watch)
                await self._app(scope, receive_body, send_noting_end)
                nursery.cancel_scope.cancel()


def _check_size(scope: Scope, size: int) -> None:
    if size and not needs_key(scope["path"]):
        raise ApiError(413, "request_too_large", "this path takes no body; the APIs are under /v1 and /api")
    if size > limits.HTTP_BODY_BYTES:
        advice = f"the limit is {limits.HTTP_BODY_BYTES:,} bytes, so shorten it"
        raise ApiError(413, "request_too_large", f"the request's body is too large; {advice}")


async def _refuse(error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
    """Discards the upload for a moment, since many clients read nothing until they have sent it all."""
    response = error.response(scope)
    headers = [*response.raw_headers, (b"connection", b"close")]

    async def answer() -> None:
        await send({"type": "http.response.start", "status": error.status, "headers": headers})
        await send({"type": "http.response.body", "body": response.body, "more_body": True})
        nursery.cancel_scope.deadline = trio.current_time() + _LINGER_SECONDS

    async with trio.open_nursery() as nursery:
        nursery.start_soon(answer)
        while (await receive()).get("more_body"):
            pass
    await send({"type": "http.response.body"})
