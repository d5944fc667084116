"""The two ways in which a stream's events are written."""

from typing import Any, NamedTuple

import msgspec

_encode = msgspec.json.Encoder().encode


class EventStream(NamedTuple):
    """Server-sent events."""

    last_line: bytes = b""
    media_type: bytes = b"text/event-stream; charset=utf-8"
    keep_alive: bytes = b": keep-alive\n\n"

    def event(self, event: dict[str, Any]) -> bytes:
        name = b"event: %b\n" % event["type"].encode() if "type" in event else b""
        return b"%bdata: %b\n\n" % (name, _encode(event))

    def comment(self, name: bytes, content: msgspec.Struct) -> bytes:
        return b": %b %b\n\n" % (name, _encode(content))


class JsonLines(NamedTuple):
    """Its readers parse every line, so it has no comments, and is kept alive by spaces before the next."""

    last_line: bytes = b""
    media_type: bytes = b"application/x-ndjson"
    keep_alive: bytes = b" "

    def event(self, event: dict[str, Any]) -> bytes:
        return _encode(event) + b"\n"

    def comment(self, name: bytes, content: msgspec.Struct) -> bytes:
        return b""


Framing = EventStream | JsonLines
