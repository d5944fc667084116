"""OpenAI's API on a swarm of real processes, through the clients that people use."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Literal

import httpx
import jsonschema
import openai
import pydantic
import pytest
from langchain_openai import ChatOpenAI
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from bench.swarm import local_swarm
from peerd.client import connect
from peerd.daemon.admin.commands import Handover, ask_peer
from tests.daemon.gateway.calling import (
    ENDLESS,
    HELLO,
    KEY,
    PATH,
    comments_of,
    data_of,
    error_of,
    official_client,
    plain_client,
    strictly,
    url_of,
)
from tests.dialects import CITY, WEATHER, save_tool_model
from tests.product.harness import is_idle, launch_rigged, rig, rigged, start_rigged, wait_held, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the package says of /v1/completions

MODEL = "tiny"
CHAT = {"model": MODEL, "messages": HELLO, "max_tokens": 24, "seed": 1}
TOOLS = [{"type": "function", "function": WEATHER | {"strict": True}}]
THINK_END = 321
NO_THINKING = {"chat_template_kwargs": {"thinking": False}}
TRIP = {"type": "array", "items": {"enum": ["Paris", "Köln", "Oslo"]}, "minItems": 12, "maxItems": 12}


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Köln"]


@pytest.fixture(scope="module")
def swarm(tmp_path_factory):
    with local_swarm(save_tool_model(tmp_path_factory.mktemp("models") / MODEL, "hermes", blocks=2)) as swarm:
        launch_rigged(swarm, "0:1", "--http", "127.0.0.1:0", "--api-key", KEY).wait_ready()
        start_rigged(swarm, "1:2", "1:2", "1:2")
        yield swarm


@pytest.fixture(scope="module")
def client(swarm):
    with official_client(url_of(swarm.peers[0])) as client:
        yield client


@pytest.fixture(scope="module")
def http(swarm):
    with plain_client(url_of(swarm.peers[0])) as http:
        yield http


def chat(client, **fields):
    raw = client.chat.completions.with_raw_response.create(**CHAT | {"extra_body": ENDLESS} | fields)
    return strictly(ChatCompletion, json.loads(raw.text))


def said(client, **fields):
    return chat(client, **fields).choices[0].message.content


def chunks(client, **fields):
    stream = client.chat.completions.create(**CHAT | {"extra_body": ENDLESS} | fields, stream=True)
    return [strictly(ChatCompletionChunk, chunk.to_dict()) for chunk in stream]


def joined(chunks, field="content", index=0):
    deltas = [choice.delta for chunk in chunks for choice in chunk.choices if choice.index == index]
    return "".join(getattr(delta, field, None) or "" for delta in deltas)


def test_the_model_is_listed_and_answers_to_its_short_name(swarm, client):
    assert [model.id for model in client.models.list()] == [swarm.model]
    assert client.models.retrieve(MODEL).id == client.models.retrieve(swarm.model).id == swarm.model
    with pytest.raises(openai.NotFoundError, match=swarm.model) as refusal:
        chat(client, model="gpt-4o")
    assert refusal.value.code == "model_not_found"


async def test_a_chat_gives_the_python_clients_answer(swarm, client):
    options = {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.5, "presence_penalty": -0.5}
    extras = {"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.1} | ENDLESS
    async with (
        connect(swarm.invite) as python,
        python.generate(messages=HELLO, max_new_tokens=24, seed=1, **options, **extras) as stream,
    ):
        expected = "".join([token.text async for token in stream])
    reply = chat(client, **options, extra_body=extras)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (expected, "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (stream.result.prompt_tokens, 24)


def test_a_stream_holds_the_whole_answer_and_then_its_usage(client):
    whole = chat(client, n=2)
    *body, last = chunks(client, n=2, stream_options={"include_usage": True})
    assert [joined(body, index=index) for index in (0, 1)] == [c.message.content for c in whole.choices]
    assert [c.finish_reason for chunk in body for c in chunk.choices if c.finish_reason] == ["length"] * 2
    assert not last.choices and not any(chunk.usage for chunk in body)
    assert last.usage.total_tokens == whole.usage.prompt_tokens + 48
    assert 0 < last.usage.prompt_tokens_details.cached_tokens <= last.usage.prompt_tokens


def test_choices_differ_and_only_a_seed_repeats_them(client):
    first, second = (choice.message.content for choice in chat(client, n=2).choices)
    assert said(client) == first != second
    assert said(client, seed=None) != said(client, seed=None)


def test_other_spellings_and_harmless_fields_change_nothing(client):
    parts = [{"type": "text", "text": "The capital"}, {"type": "text", "text": " of France is"}]
    harmless = {"user": "u", "metadata": {"a": "b"}, "store": False, "modalities": ["text"], "audio": None}
    assert said(client) == said(
        client,
        messages=[{"role": "user", "content": parts}],
        max_tokens=None,
        max_completion_tokens=24,
        response_format={"type": "text"},
        tools=[],
        stop=[],
        extra_body=ENDLESS | {"top_k": -1},
        **harmless,
    )
    system, developer = ([{"role": role, "content": "Hi"}, *HELLO] for role in ("system", "developer"))
    assert said(client, messages=developer) == said(client, messages=system) != said(client)


def test_a_stop_string_ends_the_answer_before_itself(client):
    text = said(client, max_tokens=64)
    stop = next(letter for letter in text[5:] if letter.isascii() and letter.isalpha())
    [choice] = chat(client, max_tokens=64, stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == (text.partition(stop)[0], "stop")


def test_logprobs_spell_the_answer_and_follow_a_bias(client):
    asked = {"logprobs": True, "top_logprobs": 3, "logit_bias": {"66": 100}, "max_tokens": 4}
    [choice] = chat(client, **asked).choices
    scores = choice.logprobs.content
    assert choice.message.content == scores[0].token * 4 == b"".join(bytes(s.bytes) for s in scores).decode()
    assert all(len(s.top_logprobs) == 3 and s.logprob <= s.top_logprobs[0].logprob < 0 for s in scores)
    streamed = [c.logprobs for chunk in chunks(client, **asked) for c in chunk.choices if c.logprobs]
    assert [score for each in streamed for score in each.content] == scores


def test_a_huge_limit_is_only_a_ceiling_but_a_huge_prompt_is_refused(client):
    reply = client.completions.with_raw_response.create(
        model=MODEL, prompt=[5] * 2040, max_tokens=10**9, extra_body=ENDLESS
    )
    reply = strictly(Completion, json.loads(reply.text))
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (2048, "length")
    with pytest.raises(openai.BadRequestError) as refusal:
        chunks(client, messages=[{"role": "user", "content": "\x01" * 3000}])
    assert refusal.value.code == "context_length_exceeded"


def test_completions_take_several_prompts_whole_or_streamed(client, http):
    asked = {"model": MODEL, "prompt": ["Once upon", "The quick"], "n": 2, "seed": 3, "logprobs": 1}
    whole = client.completions.create(**asked, extra_body=ENDLESS)
    alone = client.completions.create(**asked | {"prompt": "The quick", "n": 1}, extra_body=ENDLESS)
    assert whole.choices[2].text == alone.choices[0].text
    assert whole.usage.completion_tokens == 4 * 16
    # The package's type has no room for the null `finish_reason` that OpenAI's own chunks carry.
    lines = http.post("/v1/completions", json=asked | ENDLESS | {"stream": True}).text.split("\n")
    pieces = [choice for chunk in data_of(lines) for choice in chunk["choices"]]
    assert lines[-3] == "data: [DONE]"
    for choice in whole.choices:
        own = [piece for piece in pieces if piece["index"] == choice.index]
        assert "".join(piece["text"] for piece in own) == choice.text
        assert [at for piece in own for at in piece["logprobs"]["text_offset"]] == choice.logprobs.text_offset
        assert [piece["finish_reason"] for piece in own[-2:]] == [None, "length"]


def test_a_tool_is_called_whole_or_streamed_and_its_result_goes_back(client):
    asked = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 400}
    [choice] = chat(client, **asked, extra_body=NO_THINKING).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name, choice.message.content) == (
        "tool_calls",
        "weather",
        None,
    )
    jsonschema.validate(json.loads(call.function.arguments), CITY)
    named = {"tool_choice": {"type": "function", "function": {"name": "weather"}}}
    with client.chat.completions.stream(**CHAT | asked | named, extra_body=NO_THINKING) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments
    turns = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    other = [*turns[:2], turns[2] | {"content": "Sun"}]
    assert said(client, messages=turns, tools=TOOLS) != said(client, messages=other, tools=TOOLS)


def test_reasoning_has_its_own_field(client):
    asked = {
        "logit_bias": {THINK_END: -100},
        "extra_body": ENDLESS | {"chat_template_kwargs": {"thinking": True}},
    }
    reply = chat(client, **asked)
    message = reply.choices[0].message
    assert (
        message.reasoning_content == message.reasoning == joined(chunks(client, **asked), "reasoning") != ""
    )
    assert not message.content and reply.usage.completion_tokens_details.reasoning_tokens > 0


def respond(client, **fields):
    """Gives the names of a stream's events, without repeats, and its last response."""
    events = [
        strictly(ResponseStreamEvent, event.to_dict())
        for event in client.responses.create(model=MODEL, stream=True, **fields)
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return list(dict.fromkeys(event.type.removeprefix("response.") for event in events)), events[-1].response


def test_a_response_is_the_chats_answer_with_every_event_in_order(client):
    asked = {"input": HELLO[0]["content"], "max_output_tokens": 24, "extra_body": ENDLESS | {"seed": 1}}
    raw = client.responses.with_raw_response.create(model=MODEL, top_logprobs=2, **asked)
    whole = strictly(Response, json.loads(raw.text))
    names, streamed = respond(client, **asked)
    assert whole.output_text == streamed.output_text == said(client)
    assert (whole.incomplete_details.reason, whole.usage.output_tokens) == ("max_output_tokens", 24)
    assert len(whole.output[0].content[0].logprobs) == 24
    assert names == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "incomplete"),
    ]


def test_a_response_reasons_calls_a_function_and_takes_both_back(client):
    tools = [{"type": "function", "strict": True} | WEATHER]
    thinking = {"seed": 1, "chat_template_kwargs": {"thinking": True}, "logit_bias": {THINK_END: 3}}
    forced = {"tool_choice": {"type": "function", "name": "weather"}, "parallel_tool_calls": False}
    names, response = respond(client, input=HELLO, tools=tools, **forced, extra_body=thinking)
    thought, call = response.output
    assert thought.content[0].text and call.name == "weather" and response.status == "completed"
    jsonschema.validate(json.loads(call.arguments), CITY)
    assert {"reasoning_text.delta", "reasoning_text.done"} < set(names)
    assert names[-3:] == ["function_call_arguments.delta", "function_call_arguments.done", "completed"]

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    asked = {"instructions": "Hi", "max_output_tokens": 24, "extra_body": ENDLESS | {"seed": 1}}
    _, after = respond(client, input=[*HELLO, *response.output, result], **asked)
    made = {
        "id": call.call_id,
        "type": "function",
        "function": {"name": "weather", "arguments": call.arguments},
    }
    turns = [{"role": "system", "content": "Hi"}, *HELLO]
    turns.append({"role": "assistant", "reasoning": thought.content[0].text, "tool_calls": [made]})
    turns.append({"role": "tool", "tool_call_id": call.call_id, "content": "Rain"})
    assert after.output_text == said(client, messages=turns)


def test_the_packages_own_parsers_get_their_objects(client):
    seeded = {"model": MODEL, "extra_body": NO_THINKING | {"seed": 1}}
    parsed = client.chat.completions.parse(messages=HELLO, response_format=Place, **seeded)
    with client.responses.stream(input=HELLO, text_format=Place, **seeded) as stream:
        assert stream.get_final_response().output_parsed == parsed.choices[0].message.parsed is not None


@pytest.mark.parametrize("responses", [False, True])
def test_langchain_streams_calls_tools_and_gets_structured_output(swarm, client, responses):
    def model(**options):
        url = f"{url_of(swarm.peers[0])}/v1"
        return ChatOpenAI(model=MODEL, base_url=url, api_key=KEY, use_responses_api=responses, **options)

    with httpx.Client(trust_env=False) as direct:
        short = model(max_tokens=24, extra_body=ENDLESS | {"seed": 1}, http_client=direct)
        assert "".join(chunk.text for chunk in short.stream(HELLO)) == said(client)
        bound = model(extra_body=NO_THINKING | {"seed": 1}, http_client=direct)
        assert isinstance(bound.with_structured_output(Place).invoke(HELLO), Place)
        caller = bound.bind_tools([Place], tool_choice="Place", strict=True, parallel_tool_calls=False)
        [call] = caller.invoke(HELLO).tool_calls
        assert Place(**call["args"])


CODEX_SEARCH = {"type": "web_search", "external_web_access": False}
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("chat/completions", {"modalities": ["text", "audio"]}, "modalities"),
        ("chat/completions", {"web_search_options": {}}, "web_search_options"),
        ("chat/completions", {"functions": [WEATHER]}, "functions"),
        ("chat/completions", {"mirostat": 2}, "mirostat"),
        ("chat/completions", {"messages": IMAGE}, "messages[0].content[0]"),
        ("chat/completions", {"options": {"mirostat": 2}}, "options.mirostat"),
        ("chat/completions", {"echo": True}, "echo"),
        ("completions", {"best_of": 3}, "best_of"),
        ("responses", {"conversation": "conv_1"}, "conversation"),
        ("responses", {"reasoning": {"max_tokens": 5}}, "reasoning.max_tokens"),
        ("responses", {"text": {"format": {"type": "text", "regex": "a"}}}, "text.format.regex"),
        ("responses", {"truncation": "auto"}, "truncation"),
        ("responses", {"tools": [{"type": "local_shell"}]}, "tools[0]"),
        ("responses", {"tools": [CODEX_SEARCH], "tool_choice": "required"}, "tool_choice"),
        ("responses", {"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ("responses", {"input": [{"type": "compaction", "id": "cmp_1"}]}, "input[0]"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(http, path, fields, param):
    usual = {"completions": {"prompt": "Hi"}, "responses": {"input": "Hi"}}.get(path, CHAT)
    assert error_of(http.post(f"/v1/{path}", json=usual | fields)) == (400, "unsupported_parameter", param)


def test_a_mistyped_field_is_told_its_right_name(http):
    mistyped, foreign = (http.post(PATH, json=CHAT | {name: 2}).text for name in ("max_token", "mirostat"))
    assert "write max_tokens" in mistyped and "write" not in foreign


def test_a_drain_lets_a_stream_finish_and_turns_new_ones_away(swarm):
    entry, head = swarm.launch("none", "--http", "127.0.0.1:0").wait_ready(), swarm.peers[0]
    refused = CHAT | {"logit_bias": {"9999": 1}}  # by the session actor, at once
    with ThreadPoolExecutor() as pool, plain_client(url_of(entry)) as http, ExitStack() as stack:
        with rigged(head, hold=1):
            response = stack.enter_context(http.stream("POST", PATH, json=CHAT | ENDLESS | {"stream": True}))
            drained = pool.submit(ask_peer, entry.state_dir, "drain", Handover)
            wait_until(lambda: http.post(PATH, json=refused).status_code == 503)
        assert data_of(response.iter_lines())[-1]["choices"][0]["finish_reason"] == "length"
        assert drained.result().complete and entry.process.wait() == 0


@pytest.mark.parametrize("schema", [None, TRIP], ids=["plain", "schema"])
def test_a_stream_goes_on_unchanged_when_its_last_peer_is_killed(swarm, client, schema):
    form = {"type": "json_schema", "json_schema": {"name": "trip", "schema": schema}}
    fields = {"response_format": form, "max_tokens": 400, "extra_body": NO_THINKING} if schema else {}
    whole = chat(client, **fields)
    tails = [peer for peer in swarm.peers[1:4] if peer.process.poll() is None]
    for peer in tails:
        rig(peer, hold=whole.usage.prompt_tokens + 20)
    asked = CHAT | {"extra_body": ENDLESS} | fields
    with client.chat.completions.with_streaming_response.create(**asked, stream=True) as response:
        stream = response.iter_lines()
        lines = [next(line for line in stream if line.startswith(": route"))]
        victim = swarm.peer(comments_of(lines, "route")[0]["legs"][-1]["peer"])
        wait_held(victim)
        victim.kill()
        for peer in tails:
            rig(peer, hold=None)
        lines += stream
    text = joined([strictly(ChatCompletionChunk, chunk) for chunk in data_of(lines)])
    assert text == whole.choices[0].message.content
    assert comments_of(lines, "route")[-1]["legs"][-1]["peer"] != victim.id
    if schema:
        jsonschema.validate(json.loads(text), schema)
    wait_until(lambda: is_idle(swarm.peers[0]))
    assert KEY not in swarm.peers[0].log
