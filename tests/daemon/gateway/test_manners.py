"""Statuses, bounds, access and endings. The peer runs in this process, so that limits can be shortened."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import openai
import pytest

from peerd.daemon import run_peer
from peerd.daemon.admin.commands import ask_peer
from peerd.daemon.gateway.app import Gateway, wording_errors
from peerd.daemon.gateway.choices import Choice
from peerd.daemon.preparing import Loader
from peerd.daemon.settings.peer_settings import load_settings
from peerd.engine.chat.grammar import Follower
from peerd.engine.runner import Runner
from peerd.protocol import limits
from peerd.protocol.errors import SetupError
from peerd.protocol.requests.chat import SCHEMA_TOO_COMPLEX, SchemaTooComplex
from peerd.protocol.requests.events import Logprob, Token
from tests.daemon.gateway.calling import ENDLESS, HELLO, KEY, PATH, data_of, error_of, official_client
from tests.daemon.gateway.in_process import LOCAL, gateway
from tests.product.harness import PATIENCE_SECONDS, is_idle, status_at, wait_until

CHAT = {"messages": HELLO, "max_tokens": 4} | ENDLESS
FRIEND = "http://localhost:3000"


@pytest.fixture(scope="module")
def peer(tiny_model, tmp_path_factory):
    options = {"api_key": KEY, "http_allow": [FRIEND, "host.docker.internal"]}
    with gateway(tiny_model, tmp_path_factory.mktemp("peer"), **options) as peer:
        yield peer


@pytest.fixture
def engine_may_run(monkeypatch):
    """Engines stand still until this is set."""
    gate, run = threading.Event(), Runner.run
    monkeypatch.setattr(Runner, "run", lambda *arguments: gate.wait() and run(*arguments))
    yield gate
    gate.set()


@contextmanager
def posting(peer, body, length=None):
    """A client that sends its request, and reads nothing unless told to."""
    data = json.dumps(body).encode()
    head = f"POST {PATH} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(PATIENCE_SECONDS)
        connection.connect(("127.0.0.1", httpx.URL(peer.url).port))
        connection.sendall(f"{head}Content-Length: {length or len(data)}\r\n\r\n".encode() + data)
        yield connection


def sessions_at(peer):
    return status_at(peer).peers[0].sessions


def nested_schema(depth):
    schema = '{"type":"array","items":' * depth + "{}" + "}" * depth
    form = f'{{"type":"json_schema","json_schema":{{"name":"deep","schema":{schema}}}}}'
    return f'{{"messages":{json.dumps(HELLO)},"response_format":{form}}}'


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ('{"messages": [', "not valid JSON"),
        (b'{"model": "\xff"}', "not valid JSON"),
        ("[]", "must be a JSON object"),
        ("{}", "messages is missing"),
        (nested_schema(100), "levels deep"),
        (nested_schema(50_000), "levels deep"),
        (CHAT | {"metadata": ["\\", *[[]] * 2**18]}, "objects, arrays and strings"),
        (CHAT | {"response_format": {"json_schema": {"schema": {}}}}, "set that type"),
        (CHAT | {"response_format": {"type": "json_object", "json_schema": {"schema": {}}}}, "set that type"),
        (CHAT | {"messages": "Hi"}, "messages: Expected `array`"),
        (CHAT | {"messages": [{"role": "user", "content": 5}]}, "messages[0].content: Expected"),
        (CHAT | {"messages": []}, "messages is empty"),
        (CHAT | {"max_tokens": 0}, "max_tokens: Expected `int` >= 1"),
        (CHAT | {"temperature": -1}, "temperature must be"),
        (CHAT | {"seed": 2**70}, "64 bits"),
        (CHAT | {"n": 1000}, "n: Expected `int` <= 32"),
        (CHAT | {"logit_bias": {"word": 1}}, "logit_bias"),
        (CHAT | {"logit_bias": {"9999": 1}, "stream": True}, "logit_bias holds token id 9999"),
        (CHAT | {"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_a_bad_body_gets_400_and_its_cause(peer, body, words):
    response = peer.http.post(PATH, content=json.dumps(body) if isinstance(body, dict) else body)
    assert error_of(response)[:2] == (400, "invalid_request")
    assert words in response.json()["error"]["message"]


def test_a_shared_check_names_the_field_as_the_endpoint_does(peer):
    form = {"type": "json_schema", "json_schema": {"schema": {"type": "thing"}}}
    for name, value in {"messages": [], "logit_bias": {"9999": 1}, "response_format": form}.items():
        assert error_of(peer.http.post(PATH, json=CHAT | {name: value}))[2] == name
    assert error_of(peer.http.post("/v1/responses", json={"input": []}))[2] == "input"


def test_the_habits_of_other_servers_clients_are_accepted(peer):
    assert peer.http.get("/v1/models/").json()["object"] == "list"
    asked = {"messages": HELLO, "max_tokens": -1, "keep_alive": "5m", "logit_bias": {"1": 100}}
    assert peer.http.post(PATH, json=asked).json()["choices"][0]["finish_reason"] == "stop"


def test_unknown_paths_and_methods_get_errors_in_the_same_shape(peer):
    assert error_of(peer.http.post("/v1/images/generations", json={}))[0] == 404
    assert error_of(peer.http.get(PATH))[0] == 405


def test_an_oversized_body_gets_413_whether_or_not_it_says_its_length(peer):
    with posting(peer, CHAT, length=2**40) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    pieces = (b" " * 2**16 for _ in range(limits.HTTP_BODY_BYTES // 2**16 + 32))
    assert error_of(peer.http.post(PATH, content=pieces)) == (413, "request_too_large", None)
    assert peer.http.post(PATH, json=CHAT | {"user": "x" * 2**20}).status_code == 200


def test_brackets_and_quotes_inside_a_string_are_not_counted(peer):
    assert peer.http.post(PATH, json=CHAT | {"user": '["{", "\\"]' * 2**18}).status_code == 200


def test_a_path_that_needs_no_key_takes_no_body(peer):
    for path in ("/", "/static/main.js", "/health"):
        for content in (b"x", iter([b"x"])):
            assert error_of(peer.http.request("GET", path, content=content))[0] == 413


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (SchemaTooComplex("in any words"), (400, "invalid_request")),
        (ValueError(SCHEMA_TOO_COMPLEX), (500, "internal")),
    ],
)
def test_a_schema_that_fails_in_mid_answer_is_the_callers_error(peer, monkeypatch, error, expected):
    def fail(*_):
        raise error

    monkeypatch.setattr(Follower, "allowed", fail)
    response = peer.http.post(PATH, json=CHAT | {"response_format": {"type": "json_object"}})
    assert error_of(response)[:2] == expected


def test_an_effort_changes_nothing_for_a_model_that_does_not_think(peer):
    plain, eager = (
        peer.http.post(PATH, json=CHAT | {"seed": 1, "reasoning_effort": e}) for e in (None, "high")
    )
    assert eager.json()["choices"] == plain.json()["choices"]


def test_a_stream_keeps_no_log_probabilities():
    choice, token = Choice(0, frozenset()), Token(5, "a", logprob=Logprob(5, -1.0, b"a"))
    assert choice.add(token, streamed=True)[1] == [token] and not choice.scored


async def test_the_page_is_served_while_the_peer_loads():
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(wording_errors(Gateway("", ()))), base_url="http://peer"
    ) as http:
        statuses = [(await http.get(path)).status_code for path in ("/", "/static/main.js", "/swarm")]
    assert statuses == [200, 200, 503]


def test_an_upload_that_stalls_gets_408(peer, monkeypatch):
    monkeypatch.setattr(limits, "HTTP_STALL_SECONDS", 0.1)
    with posting(peer, CHAT, length=9999) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_a_client_that_stops_reading_is_cut_off_and_disturbs_nobody(peer, monkeypatch):
    monkeypatch.setattr(limits, "HTTP_STALL_SECONDS", 0.2)
    wordy = CHAT | {"stream": True, "max_tokens": 2000, "n": 4, "logprobs": True, "top_logprobs": 20}
    with posting(peer, wordy) as connection, connection.makefile("rb") as stream:
        assert stream.readline().startswith(b"HTTP/1.1 200")
        wait_until(lambda: is_idle(peer))
        assert b"[DONE]" not in stream.read()
    monkeypatch.undo()
    assert peer.http.post(PATH, json=CHAT).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_closed_connection_cancels_its_session(peer, engine_may_run, monkeypatch, stream):
    monkeypatch.setattr(limits, "ENDING_GRACE_SECONDS", 0.1)
    monkeypatch.setattr(limits, "HTTP_KEEP_ALIVE_SECONDS", 999)
    with posting(peer, CHAT | {"stream": stream}):
        wait_until(lambda: sessions_at(peer))
    wait_until(lambda: not sessions_at(peer))
    engine_may_run.set()
    wait_until(lambda: is_idle(peer))


def test_comments_keep_a_silent_stream_alive(peer, engine_may_run, monkeypatch):
    monkeypatch.setattr(limits, "HTTP_KEEP_ALIVE_SECONDS", 0.02)
    with peer.http.stream("POST", PATH, json=CHAT | {"stream": True}) as response:
        lines = response.iter_lines()
        assert ": keep-alive" in lines
        engine_may_run.set()
        assert data_of(lines)[-1]["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("limit", ["HTTP_REQUESTS", "SESSIONS"])
def test_a_full_gateway_or_entry_answers_429_with_retry_after(peer, engine_may_run, monkeypatch, limit):
    wait_until(lambda: is_idle(peer))
    with peer.http.stream("POST", PATH, json=CHAT | {"stream": True}) as first:
        monkeypatch.setattr(limits, limit, 1)
        refusal = peer.http.post(PATH, json=CHAT | {"stream": True})
        assert error_of(refusal)[:2] == (429, "rate_limit_exceeded") and int(refusal.headers["retry-after"])
        assert peer.http.get("/").status_code == 200
        engine_may_run.set()
        assert first.read().endswith(b"data: [DONE]\n\n")


def test_everything_but_the_page_and_the_probes_needs_the_key(peer):
    for key in ("", "Bearer wrong", f"Basic {KEY}", f"Bearer {KEY}x"):
        for path in ("/v1/models", "/metrics", "/swarm"):
            assert error_of(peer.http.get(path, headers={"authorization": key}))[:2] == (
                401,
                "invalid_api_key",
            )
    for path in ("/", "/static/main.js", "/health", "/ready"):
        assert peer.http.get(path, headers={"authorization": ""}).status_code != 401


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost:3001"}, 403),
        ({"host": "other.example", "origin": "http://other.example"}, 403),
        ({"host": "localhost.other.example"}, 403),
        ({"sec-fetch-site": "cross-site", "sec-fetch-dest": "script"}, 403),
        ({"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}, 200),
        ({"host": "localhost:8000", "origin": "http://localhost:8000"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"host": "host.docker.internal:8000"}, 200),
        ({"origin": FRIEND}, 200),
    ],
    ids=str,
)
def test_other_sites_are_kept_out_unless_allowed(peer, headers, status):
    assert peer.http.get("/v1/models", headers=headers).status_code == status
    assert (peer.http.get("/health", headers=headers).status_code == 403) == (status == 403)


def test_an_allowed_page_passes_its_preflight_and_can_read_a_refusal(peer):
    page = {"origin": FRIEND, "authorization": ""}
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    answers = peer.http.options(PATH, headers=page | asking), peer.http.post(PATH, headers=page)
    assert [answer.status_code for answer in answers] == [200, 401]
    assert all(answer.headers["access-control-allow-origin"] == FRIEND for answer in answers)


async def test_a_busy_port_or_a_missing_key_is_refused_before_the_model_is_opened(peer, monkeypatch):
    monkeypatch.delattr(Loader, "checkpoint")
    for address, words in [
        (peer.url.removeprefix("http://"), "already in use"),
        ("0.0.0.0:0", "needs a key"),
    ]:
        with pytest.raises(SetupError, match=words):
            async with run_peer("any", **LOCAL | {"http": address}):
                pass


@pytest.mark.parametrize(
    ("name", "value"), [("http", "127.0.0.1"), ("http_allow", "*"), ("api_key", "top secret")]
)
def test_a_bad_option_is_refused_and_a_key_is_not_repeated(name, value):
    with pytest.raises(SetupError, match="it must be") as refusal:
        load_settings({"model": "any", name: value}, {})
    assert "secret" not in str(refusal.value)


def test_missing_blocks_give_503_before_a_stream_starts(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MISSING_BLOCKS_SECONDS", 0.1)
    with gateway(tiny_model, tmp_path, blocks="none") as peer:
        assert error_of(peer.http.post(PATH, json=CHAT | {"stream": True}))[:2] == (503, "no_route")


def test_a_stop_ends_every_request_with_an_error(tiny_model, tmp_path, engine_may_run):
    with ThreadPoolExecutor() as pool, gateway(tiny_model, tmp_path) as peer, ExitStack() as stack:
        stack.callback(engine_may_run.set)
        client = stack.enter_context(official_client(peer.url))
        streams = [
            client.chat.completions.create(model="", messages=HELLO, stream=True),
            client.responses.create(input="Hi", stream=True),
        ]
        whole = pool.submit(peer.http.post, PATH, json=CHAT)
        wait_until(lambda: sessions_at(peer) == 3)
        pool.submit(ask_peer, tmp_path, "stop", object)
        for stream in streams:
            with pytest.raises(openai.APIError, match="this peer is stopping"):
                list(stream)
        assert error_of(whole.result())[:2] == (503, "unreachable")
