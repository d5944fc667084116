"""The responses that a later request may name, kept in memory.

Conversations are paths in one tree of items. So a beginning that several share is held once, whether
their client named it or sent it again, and a response outlives those before it.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec

from peerd.daemon.gateway.error_bodies import TOO_LONG, ApiError
from peerd.daemon.gateway.openai.response_items import Item, Reference
from peerd.protocol import limits
from peerd.protocol.requests.options import show

_NODE_BYTES = 256  # what Python spends on a node besides its item
_encode, _decode = msgspec.msgpack.encode, msgspec.msgpack.Decoder(Item).decode


@dataclass(eq=False, slots=True)
class _Node:
    parent: "_Node | None"
    item: bytes
    users: int = 0  # its children, and the responses that end in it


@dataclass(slots=True)
class _Stored:
    body: bytes
    last: _Node
    output: dict[str, bytes]  # the items of its nodes, by their ids
    used: float


class ResponseStore:
    """Large requests are read in a thread, hence the lock."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.size = 0
        self._clock = clock
        self._lock = threading.Lock()
        self._responses: OrderedDict[str, _Stored] = OrderedDict()  # the least recently used is first
        self._owners: dict[str, str] = {}  # of each output item, the response
        self._nodes: dict[tuple[_Node | None, bytes], _Node] = {}

    def keep(self, given: Sequence[Item], response: str, body: bytes, output: Mapping[str, Item]) -> None:
        """`given` is all that came before `output`, which is never empty."""
        before, made = list(map(_encode, given)), list(map(_encode, output.values()))
        if len(body) + sum(_NODE_BYTES + len(item) for item in (*before, *made)) > limits.STORED_BYTES:
            return
        with self._fresh():
            last, items = None, {}
            for item in before:
                last = self._child(last, item)
            for name, item in zip(output, made, strict=True):
                last = self._child(last, item)
                items[name], self._owners[name] = last.item, response
            assert last is not None
            last.users += 1
            self._responses[response] = _Stored(body, last, items, self._clock())
            self.size += len(body)
            while self.size > limits.STORED_BYTES or len(self._responses) > limits.STORED_RESPONSES:
                self._forget(next(iter(self._responses)))

    def body(self, response: str) -> bytes:
        with self._fresh():
            self._check_known(response)
            return self._use(response).body

    def delete(self, response: str) -> None:
        with self._fresh():
            self._check_known(response)
            self._forget(response)

    def conversation(self, previous: str | None, given: Iterable[Item | Reference]) -> list[Item]:
        """That of the `previous` response, and then what is `given`."""
        with self._fresh():
            items: list[bytes | Item] = [*self._history(previous)] if previous else []
            items += (self._referred(each.id) if isinstance(each, Reference) else each for each in given)
        size = sum(len(item) for item in items if isinstance(item, bytes))
        if size > limits.HTTP_BODY_BYTES or len(items) > limits.CHAT_MESSAGES:
            most = f"{limits.CHAT_MESSAGES:,} items or {limits.HTTP_BODY_BYTES:,} bytes"
            raise ApiError(400, TOO_LONG, f"the conversation has over {most}; start a shorter one", "input")
        return [_decode(item) if isinstance(item, bytes) else item for item in items]

    @contextmanager
    def _fresh(self) -> Iterator[None]:
        with self._lock:
            stale = self._clock() - limits.STORED_SECONDS
            while self._responses and self._responses[oldest := next(iter(self._responses))].used < stale:
                self._forget(oldest)
            yield

    def _check_known(self, response: str) -> None:
        if response not in self._responses:
            raise ApiError(404, "not_found", _not_found("Response", response))

    def _history(self, previous: str) -> list[bytes]:
        if previous not in self._responses:
            message = _not_found("Previous response", previous)
            raise ApiError(400, "previous_response_not_found", message, "previous_response_id")
        items = []
        node: _Node | None = self._use(previous).last
        while node:
            items.append(node.item)
            node = node.parent
        return items[::-1]

    def _referred(self, item: str) -> bytes:
        if item not in self._owners:
            raise ApiError(404, "not_found", _not_found("Item", item), "input")
        return self._use(self._owners[item]).output[item]

    def _use(self, response: str) -> _Stored:
        self._responses.move_to_end(response)
        self._responses[response].used = self._clock()
        return self._responses[response]

    def _child(self, parent: _Node | None, item: bytes) -> _Node:
        key = (parent, item)
        if key not in self._nodes:
            self._nodes[key] = _Node(*key)
            self.size += _NODE_BYTES + len(item)
            if parent:
                parent.users += 1
        return self._nodes[key]

    def _forget(self, response: str) -> None:
        stored = self._responses.pop(response)
        self.size -= len(stored.body)
        for item in stored.output:
            del self._owners[item]
        node: _Node | None = stored.last
        while node:
            node.users -= 1
            if node.users:
                return
            del self._nodes[node.parent, node.item]
            self.size -= _NODE_BYTES + len(node.item)
            node = node.parent


def _not_found(kind: str, name: str) -> str:
    """It begins as OpenAI's does, since clients look for those words."""
    shown = repr(name) if len(name) < 100 else show(name)
    return (
        f"{kind} with id {shown} not found. This peer keeps its latest responses in memory, and none made "
        "with `store: false`; send the whole conversation as input"
    )
