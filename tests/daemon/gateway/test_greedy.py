"""What one large request may cost its peer and the other clients. `bench/greedy.py` has the timings."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest

from bench.greedy import costly_schema, many_messages, with_schema
from peerd.engine.chat import compiler_process
from peerd.engine.chat.grammar import Vocabulary
from peerd.engine.chat.model_text import ModelText
from peerd.protocol import limits
from tests.daemon.gateway.calling import ENDLESS, HELLO, PATH, error_of
from tests.daemon.gateway.in_process import gateway
from tests.dialects import WEATHER
from tests.product.harness import PATIENCE_SECONDS, wait_until

CHAT = {"messages": HELLO, "max_tokens": 4} | ENDLESS
MEGABYTE = "The quick brown fox. " * 50_000
TOO_LONG = (400, "context_length_exceeded")


@pytest.fixture(scope="module")
def peer(tiny_model, tmp_path_factory):
    with gateway(tiny_model, tmp_path_factory.mktemp("peer")) as peer:
        yield peer


def first_arguments(monkeypatch, method):
    seen, real = [], getattr(ModelText, method)

    def noting(self, first_argument, *others, **named):
        seen.append(first_argument)
        return real(self, first_argument, *others, **named)

    monkeypatch.setattr(ModelText, method, noting)
    return seen


def asking(peer, fields):
    """A client's socket, whose request has been sent."""
    url, body = httpx.URL(peer.url), json.dumps(fields)
    head = f"POST {PATH} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    client = socket.create_connection((url.host, url.port))
    client.sendall(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
    return client


def compilers():
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            found += [child] if compiler_process.__file__ in child.cmdline() else []
    return found


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": MEGABYTE}),
        (PATH, {"messages": [{"role": "user", "content": MEGABYTE}]}),
    ],
    ids=["prompt", "chat"],
)
def test_a_megabyte_with_32_choices_is_refused_with_most_of_it_unread(peer, monkeypatch, path, body):
    tokenized = first_arguments(monkeypatch, "encode")
    assert error_of(peer.http.post(path, json=body | {"n": 32}))[:2] == TOO_LONG
    assert sum(map(len, tokenized)) < len(MEGABYTE) / 20


def test_text_of_few_tokens_to_the_character_is_not_read_twice(peer, monkeypatch):
    read, context = [], peer.http.get("/v1/models").json()["data"][0]["max_model_len"]

    def half_as_much_again(self, text, first):
        read.append(len(text))
        return [5] * (len(text) * context * 3 // 2 // 2**16)

    monkeypatch.setattr(ModelText, "encode", half_as_much_again)
    assert error_of(peer.http.post("/v1/completions", json={"prompt": " " * 2**16}))[:2] == TOO_LONG
    assert sum(read) <= 2**16


def test_half_a_character_in_a_long_chat_is_the_clients_error(peer):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": "\\ud800"}'}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "user", "content": MEGABYTE}]
    assert error_of(peer.http.post(PATH, json={"messages": messages}))[0] == 400


@pytest.mark.parametrize(
    "shape",
    [{}, with_schema({"type": "object"}), {"tools": [{"type": "function", "function": WEATHER}]}],
    ids=["plain", "schema", "tools"],
)
def test_choices_share_one_prompt_and_answer_as_they_would_alone(peer, monkeypatch, shape):
    def texts(**fields):
        reply = peer.http.post(PATH, json=CHAT | shape | {"temperature": 1, "max_tokens": 8} | fields)
        return [choice["message"]["content"] for choice in reply.json()["choices"]]

    alone = [texts(seed=seed)[0] for seed in range(4)]
    rendered, tokenized = first_arguments(monkeypatch, "render_chat"), first_arguments(monkeypatch, "encode")
    assert texts(seed=0, n=4) == alone
    assert (len(rendered), len(tokenized)) == (1, 1)


def test_each_of_several_prompts_gets_its_own_choices(peer):
    def texts(prompt):
        body = {"prompt": prompt, "n": 2, "seed": 1, "temperature": 1} | ENDLESS
        return [choice["text"] for choice in peer.http.post("/v1/completions", json=body).json()["choices"]]

    assert texts(["The fox", "Paris is"]) == texts("The fox") + texts("Paris is")


def test_long_chats_with_32_choices_are_rendered_once_each_while_others_are_served(peer, monkeypatch):
    gate, rendering, render = threading.Event(), [], ModelText.render_chat

    def held_if_long(self, messages, options):
        if len(messages) > 1:
            rendering.append(len(messages))
            assert gate.wait(PATIENCE_SECONDS)
        return render(self, messages, options)

    monkeypatch.setattr(ModelText, "render_chat", held_if_long)
    body, clients = {"messages": many_messages(limits.CHAT_MESSAGES), "n": 32}, limits.LARGE_PROMPTS + 2
    with ThreadPoolExecutor(clients) as pool, ExitStack() as stack:
        stack.callback(gate.set)
        held = [pool.submit(peer.http.post, PATH, json=body) for _ in range(clients)]
        wait_until(lambda: len(rendering) >= limits.LARGE_PROMPTS)
        assert peer.http.post(PATH, json=CHAT).status_code == 200
        assert len(rendering) == limits.LARGE_PROMPTS
    assert {error_of(each.result())[:2] for each in held} == {TOO_LONG}
    assert len(rendering) == clients


def test_a_template_is_stopped_at_its_time_limit(peer, monkeypatch):
    monkeypatch.setattr(limits, "RENDER_SECONDS", -1)
    assert "too long to render" in peer.http.post(PATH, json=CHAT).json()["error"]["message"]


def test_a_costly_schema_is_stopped_at_the_limit(peer, monkeypatch):
    monkeypatch.setattr(limits, "COMPILE_SECONDS", 0.2)
    refusal = peer.http.post(PATH, json=CHAT | with_schema(costly_schema(2000)))
    assert error_of(refusal)[::2] == (400, "response_format")
    assert "too long to compile" in refusal.json()["error"]["message"]
    assert not compilers()


def test_costly_schemas_hold_up_no_other_and_end_when_their_clients_leave(peer, monkeypatch):
    monkeypatch.setattr(limits, "COMPILE_SECONDS", 10 * PATIENCE_SECONDS)
    with ExitStack() as clients:
        for more in range(limits.COMPILING_SCHEMAS + 2):
            clients.enter_context(asking(peer, CHAT | with_schema(costly_schema(2001 + more))))
        wait_until(lambda: len(compilers()) == limits.COMPILING_SCHEMAS)
        assert peer.http.post(PATH, json=CHAT | with_schema({"const": "small"})).status_code == 200
        assert len(compilers()) == limits.COMPILING_SCHEMAS
    wait_until(lambda: not compilers())


@pytest.fixture
def lenient_entry(monkeypatch):
    monkeypatch.setattr(Vocabulary, "_objection", lambda *_: None)


def test_the_last_leg_stops_compiling_when_its_client_leaves(peer, monkeypatch, lenient_entry):
    monkeypatch.setattr(limits, "LEG_COMPILE_SECONDS", 10 * PATIENCE_SECONDS)
    with asking(peer, CHAT | with_schema(costly_schema(2100)) | {"n": 2}):
        wait_until(compilers)
    wait_until(lambda: not compilers())


def test_the_last_leg_neither_compiles_again_nor_retries_on_its_engine(peer, monkeypatch):
    prepared = first_arguments(monkeypatch, "follower")
    assert peer.http.post(PATH, json=CHAT | with_schema({"const": "once"})).status_code == 200
    assert len(prepared) == 1
    monkeypatch.setattr(Vocabulary, "_compile", lambda *_: int("no grammar"))
    refusal = peer.http.post(PATH, json=CHAT | with_schema({"const": "never"}))
    assert "no grammar" in refusal.json()["error"]["message"]
    assert len(prepared) == 2


def test_the_last_leg_compiles_a_schema_while_its_engine_serves_others(peer, monkeypatch):
    gate, compiling, compile_now = threading.Event(), [], Vocabulary._compile

    def held(self, grammar):
        compiling.append(grammar)
        assert gate.wait(PATIENCE_SECONDS)
        return compile_now(self, grammar)

    monkeypatch.setattr(Vocabulary, "_compile", held)
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        stack.callback(gate.set)
        slow = pool.submit(peer.http.post, PATH, json=CHAT | with_schema({"const": "held"}) | {"n": 4})
        wait_until(lambda: compiling)
        assert peer.http.post(PATH, json=CHAT).status_code == 200
        assert not slow.done()
    assert slow.result().status_code == 200
    assert len(compiling) == 1


def test_only_a_streamed_reply_may_have_any_number_of_log_probabilities(peer, monkeypatch):
    monkeypatch.setattr(limits, "HTTP_LOGPROBS", 10)
    body = CHAT | {"logprobs": True, "top_logprobs": 5}
    assert error_of(peer.http.post(PATH, json=body))[::2] == (400, "stream")
    assert '"length"' in peer.http.post(PATH, json=body | {"stream": True}).text
