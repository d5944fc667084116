"""What the store of responses holds, and when it lets go."""

from types import SimpleNamespace

import pytest

from peerd.daemon.gateway.error_bodies import ApiError
from peerd.daemon.gateway.openai.response_items import Item, Reference
from peerd.daemon.gateway.openai.response_store import ResponseStore
from peerd.protocol import limits
from peerd.protocol.requests.chat import ChatMessage


def said(role, text):
    return Item(ChatMessage(role, text))


def take_turn(store, name, previous=None, given=(), size=1000):
    items = store.conversation(previous, [*given, said("user", name.ljust(size))])
    store.keep(items, name, b"{}", {f"msg_{name}": said("assistant", name)})
    return [*items, said("assistant", name)]


def known(store, *names):
    found = []
    for name in names:
        try:
            found += [name] * bool(store.body(name))
        except ApiError as error:
            assert error.status == 404
    return found


@pytest.mark.parametrize("way", ["named", "sent again", "referred to"])
def test_a_long_conversation_is_held_once_and_freed_whole(way):
    store, chat, names = ResponseStore(), [], [f"{turn:03}" for turn in range(100)]
    for previous, name in zip([None, *names], names, strict=False):
        if way == "referred to":
            chat[1::2] = [Reference(f"msg_{item.message.content}") for item in chat[1::2]]
        chat = take_turn(store, name, previous) if way == "named" else take_turn(store, name, given=chat)
    assert len(chat) == 200 and 100 * 1000 < store.size < 100 * 2000
    for name in names[:-1]:
        store.delete(name)
    assert store.conversation(names[-1], []) == chat
    store.delete(names[-1])
    assert store.size == 0


def test_branches_of_a_conversation_stay_apart():
    store = ResponseStore()
    take_turn(store, "root")
    left, right = take_turn(store, "left", "root"), take_turn(store, "right", "root")
    store.delete("left")
    assert store.conversation("right", []) == right != left
    with pytest.raises(ApiError, match="Item with id 'msg_left' not found"):
        store.conversation(None, [Reference("msg_left")])


@pytest.mark.parametrize(("limit", "value"), [("STORED_RESPONSES", 2), ("STORED_BYTES", 4000)])
def test_the_least_recently_used_response_makes_room(monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    store = ResponseStore()
    take_turn(store, "a")
    take_turn(store, "b")
    store.conversation(None, [Reference("msg_a")])
    take_turn(store, "c")
    assert known(store, "a", "b", "c") == ["a", "c"]


def test_a_response_too_large_to_store_displaces_nothing(monkeypatch):
    monkeypatch.setattr(limits, "STORED_BYTES", 4000)
    store = ResponseStore()
    take_turn(store, "a")
    store.keep([said("user", "x" * 3000)], "b", b" " * 3000, {"msg_b": said("assistant", "")})
    assert known(store, "a", "b") == ["a"]


def test_an_unused_response_is_forgotten():
    clock = SimpleNamespace(now=0)
    store = ResponseStore(lambda: clock.now)
    take_turn(store, "a")
    take_turn(store, "b")
    clock.now += limits.STORED_SECONDS - 1
    store.body("a")
    clock.now += 2
    assert known(store, "a", "b") == ["a"]


def test_references_cannot_make_a_small_request_huge():
    store = ResponseStore()
    store.keep([], "a", b"{}", {"msg": said("assistant", "x" * 2**20)})
    with pytest.raises(ApiError) as refusal:
        store.conversation(None, [Reference("msg")] * 4000)
    assert refusal.value.code == "context_length_exceeded"
