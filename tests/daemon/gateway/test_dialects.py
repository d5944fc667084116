"""Anthropic's and Ollama's APIs on a swarm of real processes, through their own packages."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import anthropic
import ollama
import pytest

from bench.swarm import local_swarm
from tests.daemon.gateway.calling import KEY, official_client, plain_client, url_of
from tests.dialects import CITY, WEATHER
from tests.product.harness import is_idle, launch_rigged, rig, start_rigged, wait_until
from tests.scripted import ANSWER, ARGUMENTS, THOUGHT, save_scripted_model

HELLO = [{"role": "user", "content": "How is the weather?"}]
ASK = {"model": "claude-x", "max_tokens": 30, "messages": HELLO}
TOOL = {"name": "weather", "description": "Today's weather.", "input_schema": CITY}
FUNCTION = {"type": "function", "function": WEATHER}
THINK = {"type": "enabled", "budget_tokens": 1024}
# Ids, times, and what a cache held. Anthropic's `input_tokens` leave out the cached ones.
LABELS = re.compile(r"(.*_)?id|created|.*_at|.*_duration|cache.*_tokens|input_tokens")


@pytest.fixture(scope="module")
def swarm(tmp_path_factory):
    with local_swarm(save_scripted_model(tmp_path_factory.mktemp("models") / "Tiny")) as swarm:
        options = "--http", "127.0.0.1:0", "--api-key", KEY, "--alias", "claude-x", "--max-length", "1500"
        launch_rigged(swarm, "0:1", *options).wait_ready()
        start_rigged(swarm, "1:2", "1:2")
        yield swarm


@pytest.fixture(scope="module")
def claude(swarm):
    options = {"http_client": anthropic.DefaultHttpxClient(trust_env=False), "max_retries": 0}
    url = url_of(swarm.peers[0])
    with anthropic.Anthropic(
        base_url=url, api_key=KEY, _strict_response_validation=True, **options
    ) as client:
        yield client


@pytest.fixture(scope="module")
def llama(swarm):
    return ollama.Client(url_of(swarm.peers[0]), headers={"authorization": f"Bearer {KEY}"}, trust_env=False)


@pytest.fixture(scope="module")
def gpt(swarm):
    with official_client(url_of(swarm.peers[0])) as client:
        yield client


@pytest.fixture(scope="module")
def http(swarm):
    with plain_client(url_of(swarm.peers[0])) as http:
        yield http


def streamed(claude, **fields):
    with claude.messages.stream(**ASK | fields) as stream:
        return stream.get_final_message()


def blocks_of(message):
    return [block.model_dump(exclude_none=True, exclude={"id"}) for block in message.content]


def test_a_message_is_the_same_whole_and_streamed_and_its_tokens_were_counted(claude):
    for thinking, thoughts in ({"type": "disabled"}, []), (THINK, [THOUGHT]):
        fields = {"thinking": thinking, "system": [{"type": "text", "text": "Be brief."}]}
        whole, pieced = claude.messages.create(**ASK | fields), streamed(claude, **fields)
        assert blocks_of(whole) == blocks_of(pieced)
        assert [block.thinking for block in whole.content[:-1]] == thoughts
        assert (whole.content[-1].text, pieced.stop_reason, whole.model) == (ANSWER, "end_turn", "claude-x")
        counted = claude.messages.count_tokens(model="tiny", messages=HELLO, **fields).input_tokens
        assert counted == pieced.usage.input_tokens + pieced.usage.cache_read_input_tokens
        assert pieced.usage.input_tokens <= 1 and pieced.usage.output_tokens == 4 + 3 * len(thoughts)


def test_a_message_says_why_it_stopped(claude):
    stopped, cut = streamed(claude, stop_sequences=["x", "ln to"]), streamed(claude, max_tokens=1)
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "Sunny in Kö",
        "stop_sequence",
        "ln to",
    )
    assert (cut.content[0].text, cut.stop_reason) == ("Sunny", "max_tokens")


def test_the_anthropic_package_completes_a_tool_round_trip(claude):
    called = streamed(claude, tools=[TOOL])
    assert blocks_of(called) == [{"type": "tool_use", "name": "weather", "input": ARGUMENTS}]
    assert (called.stop_reason, blocks_of(claude.messages.create(**ASK, tools=[TOOL]))) == (
        "tool_use",
        blocks_of(called),
    )
    result = {"type": "tool_result", "tool_use_id": called.content[0].id, "content": "20 degrees"}
    turns = [*HELLO, {"role": "assistant", "content": called.content}, {"role": "user", "content": [result]}]
    assert streamed(claude, tools=[TOOL], messages=turns).content[0].text == ANSWER


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"model": "other"}, 404, "no model 'other'"),
        ({"messages": [{"role": "user", "content": "ab " * 2000}]}, 400, "prompt is too long"),
        (
            {"messages": [{"role": "user", "content": [IMAGE]}]},
            400,
            "messages[0].content[0] is not supported",
        ),
        ({"messages": [*HELLO, {"role": "assistant", "content": "{"}]}, 400, "messages[1] is not supported"),
        (
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
            400,
            "tools[0] is not supported",
        ),
        ({"api_key": "wrong"}, 401, "x-api-key"),
    ],
)
def test_a_refusal_has_anthropics_shape(claude, fields, status, words):
    with pytest.raises(anthropic.APIStatusError) as refusal:
        streamed(claude.with_options(api_key=fields.pop("api_key", KEY)), **fields)
    kinds = {400: "invalid_request_error", 401: "authentication_error", 404: "not_found_error"}
    assert (refusal.value.status_code, refusal.value.body["error"]["type"]) == (status, kinds[status])
    assert words in refusal.value.body["error"]["message"]


def test_a_coding_agents_request_is_taken_and_its_changing_note_does_not_defeat_the_cache(http):
    def ask(note):
        cached = {"type": "text", "text": "You write code. " * 20, "cache_control": {"type": "ephemeral"}}
        fields = {
            "system": [{"type": "text", "text": f"x-anthropic-billing-header: cch={note};"}, cached],
            "metadata": {"user_id": "someone"},
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "max"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        }
        return http.post("/v1/messages?beta=true", json=ASK | fields).json()["usage"]

    assert ask(1)["input_tokens"] > 100 and ask(2)["input_tokens"] <= 1


def test_ollamas_chat_is_the_same_whole_and_streamed(llama):
    options = {"num_ctx": 8192, "repeat_penalty": 1.1, "num_predict": -1, "seed": -1, "mirostat": 0}
    for think, thought in (False, ""), (True, THOUGHT), ("high", THOUGHT):
        fields = {
            "model": "tiny:latest",
            "messages": HELLO,
            "think": think,
            "options": options,
            "keep_alive": 0,
        }
        whole, pieces = llama.chat(**fields), list(llama.chat(**fields, stream=True))
        assert whole.message.content == "".join(piece.message.content for piece in pieces) == ANSWER
        assert (whole.message.thinking or "") == "".join(p.message.thinking or "" for p in pieces) == thought
        assert [piece.done for piece in pieces] == [False] * (len(pieces) - 1) + [True]
        assert (whole.done_reason, whole.eval_count) == ("stop", pieces[-1].eval_count)
        assert 0 < whole.eval_duration < whole.total_duration


def test_the_ollama_package_completes_a_tool_round_trip(llama):
    called = llama.chat("tiny", HELLO, tools=[FUNCTION]).message
    pieces = llama.chat("tiny", HELLO, tools=[FUNCTION], stream=True)
    assert [call for piece in pieces for call in piece.message.tool_calls or ()] == called.tool_calls
    assert [(each.function.name, each.function.arguments) for each in called.tool_calls] == [
        ("weather", ARGUMENTS)
    ]
    turns = [*HELLO, called, {"role": "tool", "tool_name": "weather", "content": "20 degrees"}]
    assert llama.chat("tiny", turns, tools=[FUNCTION]).message.content == ANSWER


def test_ollamas_generate_takes_a_context_a_raw_prompt_and_a_format(llama):
    first = llama.generate("tiny", "Hello", system="Be brief.", logprobs=True, top_logprobs=2)
    second = llama.generate("tiny", "Again", context=first.context)
    assert (
        first.response == second.response == "".join(each.token for each in first.logprobs[:1]) + ANSWER[5:]
    )
    assert second.context[: len(first.context)] == first.context
    assert len(second.context) == second.prompt_eval_count + second.eval_count
    raw = llama.generate("tiny", "Sunny", raw=True, options={"num_predict": 1})
    assert (raw.response, raw.done_reason, raw.prompt_eval_count) == (" in Köln", "length", 1)
    assert json.loads(llama.generate("tiny", "Where?", format=CITY).response).keys() == {"city"}
    assert llama.generate("tiny").done_reason == llama.chat("tiny").done_reason == "load"


def test_ollamas_lists_describe_the_swarm(llama, http, swarm):
    assert [model.model for model in llama.list().models] == [swarm.model, "claude-x"]
    assert [model.context_length for model in llama.ps().models] == [1500, 1500]
    shown = llama.show("tiny")
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 1500
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert llama.pull("tiny").status == "success" and "version" in http.get("/api/version").json()


@pytest.mark.parametrize(
    ("call", "status", "words"),
    [
        (lambda llama: llama.chat("other", HELLO), 404, "no model 'other'"),
        (lambda llama: llama.pull("other"), 404, "no model 'other'"),
        (lambda llama: llama.chat("tiny", HELLO, options={"mirostat": 2}), 400, "options.mirostat is not"),
        (lambda llama: llama.generate("tiny", "Hi", template="{{ .Prompt }}"), 400, "template is not"),
        (lambda llama: llama.embed("tiny", "Hi"), 404, "--embedding"),
        (lambda llama: llama.delete("tiny"), 501, "cannot be changed"),
    ],
)
def test_a_refusal_has_ollamas_shape(llama, call, status, words):
    with pytest.raises(ollama.ResponseError) as refusal:
        call(llama)
    assert refusal.value.status_code == status and words in refusal.value.error


def without_labels(value):
    """Leaves out what differs between any two requests."""
    if isinstance(value, dict):
        kept = (name for name in value if not LABELS.fullmatch(name))
        return {name: without_labels(value[name]) for name in kept}
    return list(map(without_labels, value)) if isinstance(value, list) else value


def test_a_peer_killed_in_mid_stream_changes_nothing_in_any_dialect(swarm, claude, llama, gpt):
    """Each gives all its events, and the length of its prompt."""

    def through_chat():
        asked = {"messages": HELLO, "tools": [FUNCTION], "stream_options": {"include_usage": True}}
        chunks = list(gpt.chat.completions.create(model="tiny", **asked, stream=True))
        return chunks, chunks[-1].usage.prompt_tokens

    def through_responses():
        tools = [{"type": "function"} | WEATHER]
        events = list(gpt.responses.create(model="tiny", input=HELLO, tools=tools, stream=True))
        return events, events[-1].response.usage.input_tokens

    def through_anthropic():
        events = list(claude.messages.create(**ASK, tools=[TOOL], stream=True))
        return events, events[0].message.usage.input_tokens + events[0].message.usage.cache_read_input_tokens

    def through_ollama():
        pieces = list(llama.chat("tiny", HELLO, tools=[FUNCTION], stream=True))
        return pieces, pieces[-1].prompt_eval_count

    def seen(events):
        return without_labels([event.model_dump() for event in events])

    tails, victim = swarm.peers[1:], None
    for dialect in (through_chat, through_responses, through_anthropic, through_ollama):
        if victim:
            victim.launch()
            victim.wait_ready()
        undisturbed, prompt = dialect()
        with ThreadPoolExecutor() as pool:
            for peer in tails:
                rig(peer, hold=prompt + 3)
            disturbed = pool.submit(dialect)
            victim = wait_until(
                lambda: next((p for p in tails if p.state_dir.with_suffix(".held").exists()), 0)
            )
            victim.kill()
            for peer in tails:
                rig(peer, hold=None)
            assert seen(disturbed.result()[0]) == seen(undisturbed)
    wait_until(lambda: is_idle(swarm.peers[0]))
