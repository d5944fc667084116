"""Schemas and tool calls, from the options to the mask."""

import functools
import json
import random

import jsonschema
import msgspec
import numpy as np
import pytest

from bench.greedy import costly_schema
from peerd.engine.chat import grammar as grammars
from peerd.engine.chat.model_text import load_text
from peerd.engine.sampler import sample
from peerd.protocol import limits
from peerd.protocol.engine import Work
from peerd.protocol.errors import InvalidRequest
from peerd.protocol.model import Blocks, Sampling
from peerd.protocol.requests.chat import Prepared, ReplyForm, SchemaTooComplex
from peerd.protocol.requests.events import Token
from peerd.protocol.requests.options import check_messages, check_options
from peerd.protocol.text.replies import ReplyParser, message_of
from tests.dialects import CITY, DIALECTS, WEATHER, save_tool_model
from tests.engine.driving import checkpoint_of, load

END = 1
HELLO = [{"role": "user", "content": "Hello"}]
STRICT = [WEATHER | {"strict": True}, {"name": "time", "strict": True}]
CALLS = {
    "hermes": '<tool_call>\n{"name": "weather", "arguments": %s}\n</tool_call>',
    "llama": '{"name": "weather", "parameters": %s}',
    "mistral-list": '[TOOL_CALLS] [{"name": "weather", "arguments": %s}]',
    "mistral-args": "[TOOL_CALLS]weather[ARGS]%s",
}
PARIS, ROME = '{"city": "Paris"}', '{"city": "Rome"}'


@pytest.fixture(scope="module")
def text_of(tmp_path_factory):
    @functools.cache
    def load(dialect, markers=True):
        folder = save_tool_model(tmp_path_factory.mktemp("tools"), dialect, markers=markers)
        return load_text(checkpoint_of(folder))

    return load


def follow(text, grammar):
    return text.follower(grammar, lambda: None)


def prepare(text, messages=HELLO, **options):
    options = check_options(options)
    prompt, form = text.render_chat(check_messages(messages), options)
    grammar = text.grammar(options, form, lambda: None) if options.needs_grammar else None
    return Prepared(text.encode(prompt, first=False), grammar, form)


def plain_grammar(text, schema, check=lambda: None):
    return text.grammar(check_options({"json_schema": schema}), ReplyForm(), check)


def admits(text, prepared, reply):
    follower, ids = follow(text, prepared.grammar), text.encode(reply, first=False)
    try:
        return END in follower.allowed(ids)
    except ValueError:
        return False


def wander(text, prepared, seed):
    """The reply of a model that picks any allowed token."""
    follower, ids, choose = follow(text, prepared.grammar), [], random.Random(seed).choice
    while END not in ids:
        allowed = follower.allowed(ids).tolist()
        if len(ids) % 16 == seed:
            assert allowed == follow(text, prepared.grammar).allowed(ids).tolist()  # as at a new tail
        ids.append(choose(allowed))
    parser, tokens = ReplyParser(prepared.form), []
    for count, token in enumerate(ids, 1):
        new = text.decode(ids[:count]).rstrip("\ufffd")[sum(len(each.text) for each in tokens) :]
        tokens.append(Token(token, new, finish="stop" if token == END else None))
    return message_of(part for token in tokens for part in parser.push(token))


@pytest.mark.parametrize("markers", [True, False])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_whatever_a_forced_model_picks_is_parsed_as_valid_calls(text_of, dialect, markers):
    text = text_of(dialect, markers)
    prepared = prepare(
        text, tools=[WEATHER], tool_choice="required", chat_template_kwargs={"thinking": False}
    )
    assert prepared.form.dialect == dialect
    for seed in range(2):
        message = wander(text, prepared, seed)
        assert message.tool_calls
        assert not message.content
        for call in message.tool_calls:
            jsonschema.validate(json.loads(call.arguments), CITY)


@pytest.mark.parametrize("markers", [True, False])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_choice_admits_only_its_replies(text_of, dialect, markers):
    text, call = text_of(dialect, markers), CALLS[dialect] % PARIS
    twice = {"hermes": f"{call}\n{call}", "mistral-list": f"{call[:-1]}, {call[14:]}"}.get(dialect, call * 2)
    replies = {"prose": "It is <b> [sunny].", "call": call, "twice": twice, "json": PARIS}
    replies |= {"bad": CALLS[dialect] % ROME, "thought": f"<think>Hm.</think>\n\n{call}"}

    def admitted(**options):
        prepared = prepare(text, **options)
        return {name for name, reply in replies.items() if admits(text, prepared, reply)}

    calls, several = {"call", "thought"}, set() if dialect == "llama" else {"twice"}
    free = {"prose"} if dialect == "llama" else {"prose", "json"}
    assert admitted(tools=STRICT) == calls | several | free
    assert admitted(tools=STRICT, tool_choice="required") == calls | several
    assert admitted(tools=STRICT, tool_choice={"name": "weather"}) == calls
    assert admitted(tools=STRICT, tool_choice={"name": "time"}) == set()
    assert admitted(tools=[WEATHER], parallel_tool_calls=False) == calls | free | {"bad"}
    assert admitted(tools=STRICT, json_schema=CITY) == calls | several | {"json"}
    assert admitted(tools=STRICT, json_schema=CITY, tool_choice="none") == {"json"}
    assert admitted(tools=[WEATHER, {"name": "time", "allowed": False}]) == calls | several | free | {"bad"}


@pytest.mark.parametrize("markers", [True, False])
def test_a_schema_applies_after_the_reasoning(text_of, markers):
    text = text_of("hermes", markers)
    replies = [PARIS, f"<think>a</think>{PARIS}", f"a {{</think>\n{PARIS}", "<think>a</think>b"]
    for thinking, expected in [(None, [0, 1]), (True, [2] if markers else [1, 2]), (False, [0])]:
        prepared = prepare(text, json_schema=CITY, chat_template_kwargs={"thinking": thinking})
        assert [i for i, reply in enumerate(replies) if admits(text, prepared, reply)] == expected


def test_json_mode_bounds_whitespace_whatever_the_schema_asks(text_of):
    text = text_of("hermes")
    prepared = prepare(text, json_schema={"type": "object", "x-guidance": {"whitespace_flexible": True}})
    assert admits(text, prepared, '{"a": [1,2], "b":null}')
    assert not admits(text, prepared, '{"a":  1}')
    assert not admits(text, prepared, "[]")


def chain(length, link):
    links = {f"{i}": link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {f"{length}": {"type": "object"}}}


EXPLOSIVE = [{"anyOf": [{"properties": {f"{i}{j}": {"const": j}}} for j in range(5)]} for i in range(20)]
BAD_SCHEMAS = {
    "Invalid type": {"type": "thing"},
    "uniqueItems": {"type": "array", "uniqueItems": True},
    "does not fetch": {"$ref": "other.json"},
    "Unsatisfiable": {"type": "integer", "minimum": 2, "maximum": 1},
    "too large": {"allOf": EXPLOSIVE},
    "over the limit": {"enum": ["x" * 300_000]},
    "cannot be enforced": {"$ref": "#"},
    "could nest": chain(5000, lambda reference: reference),
    "multipleOf": {"type": "integer", "multipleOf": 99991},
    "common multiple": {"allOf": [{"type": "integer", "multipleOf": n} for n in (997, 991)]},
    "too big": {"properties": {f"p{i}": {} for i in range(5000)}},
}


@pytest.mark.parametrize("reason", BAD_SCHEMAS)
def test_a_schema_that_cannot_be_enforced_is_refused_briefly(text_of, reason):
    with pytest.raises(InvalidRequest, match=f"^json_schema.*{reason}") as refusal:
        plain_grammar(text_of("hermes"), BAD_SCHEMAS[reason])
    assert len(refusal.value.message) < 400


def test_a_schema_a_thousand_levels_deep_compiles(text_of):
    def nested(schema):
        return functools.reduce(lambda inner, _: {"items": inner}, range(50), schema)

    assert plain_grammar(text_of("hermes"), chain(24, nested))


def test_a_leg_refuses_an_oversized_grammar_and_survives_the_deepest_that_fits(text_of):
    def grammar(length):
        return "start: %json " + json.dumps(chain(length, lambda link: link), separators=(",", ":"))

    assert END not in follow(text_of("hermes"), grammar(8400)).allowed([])
    with pytest.raises(ValueError, match="over the limit"):
        follow(text_of("hermes"), grammar(9000))
    for fields in ({"grammar": grammar(9000)}, {"logit_bias": dict.fromkeys(range(5000), 1.0)}):
        with pytest.raises(msgspec.ValidationError, match="length"):
            msgspec.convert(fields, Sampling)


def test_a_schema_is_compiled_once_for_all_its_choices_and_legs(text_of, monkeypatch):
    compiled, matcher = [], grammars.LLMatcher
    monkeypatch.setattr(
        grammars, "LLMatcher", lambda *given, **named: compiled.append(1) or matcher(*given, **named)
    )
    text = text_of("hermes")
    for answer in ("15", "0.25", "15"):
        assert admits(text, prepare(text, json_schema={"type": "number", "multipleOf": 0.25}), answer)
    assert len(compiled) == 1


def test_only_an_entry_refuses_a_schema_for_being_slow(text_of, monkeypatch):
    text, grammar = text_of("hermes"), "start: %json " + json.dumps(costly_schema(60))
    monkeypatch.setattr(limits, "COMPILE_SECONDS", 0.001)
    with pytest.raises(InvalidRequest, match="too long to compile"):
        text.check_answer(grammar, [], lambda: None)
    assert len(follow(text, grammar).allowed([]))


def test_a_leg_stops_compiling_too(text_of, monkeypatch):
    monkeypatch.setattr(limits, "LEG_COMPILE_SECONDS", 0.05)
    with pytest.raises(ValueError, match="too long to compile"):
        follow(text_of("hermes"), "start: %json " + json.dumps(costly_schema(500)))


def test_the_tools_of_one_request_share_a_time_limit(text_of, monkeypatch):
    monkeypatch.setattr(limits, "COMPILE_SECONDS", 0.05)
    monkeypatch.setattr(limits, "REQUEST_COMPILE_SECONDS", 0.12)
    tools = [{"name": f"tool{n}", "parameters": costly_schema(500 + n)} for n in range(10)]
    with pytest.raises(InvalidRequest, match="give fewer or simpler"):
        prepare(text_of("hermes"), tools=tools, tool_choice="required")


def test_a_limit_met_in_mid_answer_is_blamed_on_the_schema(text_of):
    text = text_of("hermes")
    follower = follow(text, 'start: "x" many\nmany: ' + " | ".join(f'"a" "{i}"' for i in range(2500)))
    with pytest.raises(SchemaTooComplex):
        follower.allowed(text.encode("xa", first=False))
    with pytest.raises(ValueError, match="does not follow"):
        follow(text, 'start: "x"').allowed(text.encode("y", first=False))


@pytest.mark.parametrize(("size", "indexed"), [(49_152, 0), (150_000, 1)])
def test_only_a_large_vocabulary_is_indexed_before_it_is_needed(text_of, monkeypatch, size, indexed):
    text, made = text_of("hermes"), []
    monkeypatch.setattr(text, "_model", msgspec.structs.replace(text._model, vocabulary=size))
    monkeypatch.setattr(text, "_grammar_vocabulary", lambda: made.append(size))
    text.index_large_vocabulary()
    assert len(made) == indexed


def test_only_a_strict_tool_is_refused_for_its_schema(text_of):
    tool = {"name": "tag", "parameters": {"properties": {"tags": BAD_SCHEMAS["uniqueItems"]}}}
    assert prepare(text_of("hermes"), tools=[tool], tool_choice="required").grammar
    with pytest.raises(InvalidRequest, match=r"of tag .*uniqueItems"):
        prepare(text_of("hermes"), tools=[tool | {"strict": True}])


def test_a_chat_reaches_the_template_in_the_shapes_of_transformers(text_of):
    text = text_of("mistral-args", False)
    call = {
        "id": "call_1",
        "type": "function",
        "function": {"name": "weather", "arguments": '{"city":"Paris"}'},
    }
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "assistant", "content": None, "refusal": None, "tool_calls": [call]},
        {"role": "tool", "content": "Sun ", "tool_call_id": "call_1"},
    ]
    tools = [{"type": "function", "function": WEATHER}]
    prepared = prepare(text, messages, tools=tools)
    prompt = text.decode(prepared.ids)
    short = prompt.partition("[CALL_ID]")[2][:9]
    turns = f"system Be brief.assistant [TOOL_CALLS]weather[CALL_ID]{short}[ARGS]{PARIS}tool Sun {short}"
    assert prompt == f"{json.dumps(tools, ensure_ascii=False)}{turns}assistant "
    assert prepared.grammar is None
    assert text.decode(prepare(text, messages, tools=tools, tool_choice="none").ids) == prompt
    for name in ("messages", "tools", "bos_token", "pad_token"):
        with pytest.raises(InvalidRequest, match=f"cannot set '{name}'"):
            prepare(text, chat_template_kwargs={name: "x"})


def test_a_template_without_tools_gets_tools_calls_and_results_as_text(tiny):
    text = load_text(checkpoint_of(tiny))
    free = prepare(text, tools=[WEATHER])
    assert (free.form.dialect, free.grammar) == ("hermes", None)
    prepared = prepare(text, tools=[WEATHER], tool_choice="required")
    assert "Today's weather." in text.decode(prepared.ids)
    message = wander(text, prepared, 0)
    assert [call.name for call in message.tool_calls] == ["weather"]
    assert not admits(text, prepared, "\n".join([CALLS["hermes"] % PARIS] * 2))
    result = {"role": "tool", "content": "Sun", "tool_call_id": message.tool_calls[0].id}
    for tools in ([], [WEATHER]):
        prompt = text.decode(prepare(text, [*HELLO, message, result], tools=tools).ids)
        assert '<tool_call>\n{"name": "weather", "arguments": {"city": ' in prompt
        assert "<tool_response>\nSun\n</tool_response>" in prompt


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0}, {"temperature": 1e300}, {"top_k": 1}, {"top_k": 5}, {"top_p": 0.1, "min_p": 0.5}],
)
def test_no_bias_or_filter_brings_back_a_masked_token(settings):
    logits = np.array([1e30, -1e30, 5, -1e30, 0], np.float32)
    for seed in range(20):
        sampling = Sampling(seed=seed, logit_bias={2: 100}, repetition_penalty=2, **settings)
        assert sample(logits, sampling, [1], 1, np.array([1, 3])) in (1, 3)


def test_guesses_right_or_against_the_grammar_leave_the_answer_unchanged(tmp_path):
    model = save_tool_model(tmp_path, "hermes")
    grammar = plain_grammar(load_text(checkpoint_of(model)), CITY)
    engine, sampling = load(model, 0, 1), Sampling(seed=5, grammar=grammar, answer_start=2)
    cache, compiled = engine.new_cache(Blocks(0, 1)), engine.prepare(grammar, lambda: None)

    def step(tokens, guesses=()):
        work = Work(
            cache, [*tokens, *guesses], 0, samples=1 + len(guesses), sampling=sampling, compiled=compiled
        )
        return list(engine.run([work])[0].sampled)

    tokens = [10, 11]
    while tokens[-1] != END:
        tokens += step(tokens)
    assert step(tokens[:2], tokens[2:]) == [*tokens[2:], END]
    for length in range(2, len(tokens) - 1):
        assert step(tokens[:length], [tokens[length], 0, END])[:2] == tokens[length : length + 2]
