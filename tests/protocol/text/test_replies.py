import itertools
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerd.protocol.requests import chat
from peerd.protocol.requests.chat import CallArguments, CallStarted, Content, ReplyForm
from peerd.protocol.requests.events import Token
from peerd.protocol.text.replies import ReplyParser, formats, message_of
from peerd.protocol.text.replies.formats import CALL_FORMATS
from peerd.protocol.text.replies.reader import Reader
from tests.protocol.seeded import seeded

SPECIAL = dict(enumerate([chat.PYTHON_TAG, chat.CALLS, chat.CALL_ID, chat.ARGUMENTS], 1))
TAG, CALLS, CALL_ID, ARGS = SPECIAL
TRICKY = '{"a": "}\\"</tool_call>\\\\", "b": [{}]}'
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
F, G = ("f", '{"a": 1}'), ("g", "{}")

# The dialect, the reply (a number is a special token), its content and its calls.
REPLIES = [
    ("hermes", [f"Let me see.\n{CALL}\n{CALL}\n"], "Let me see.", [F, F]),
    ("hermes", [f"{CALL}\nDone. "], "Done. ", [F]),
    ("hermes", [f'<tool_call>{{"name":"f","arguments":{TRICKY}}}</tool_call>'], "", [("f", TRICKY)]),
    ("hermes", ['<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>'], "", [F]),
    (
        "hermes",
        ['<tool_call>{"name": "g", "arguments": "{}"}</tool_call><tool_call>{"name": "g"}'],
        "",
        [G, G],
    ),
    ("hermes", [f"Use <tool_call> so: {CALL}"], "Use <tool_call> so:", [F]),
    ("hermes", ['<tool_call>{"name": "f", "arguments": {"a": "Pa'], "", [("f", '{"a": "Pa')]),
    ("llama", [TAG, '{"name": "f", "parameters": {"a": 1}}; {"name": "g", "parameters": {}}'], "", [F, G]),
    ("llama", [' {"type": "function", "name": "f", "parameters": {"a": 1}}'], "", [F]),
    ("llama", [TAG, '{"name": "unknown", "parameters": {}}'], "", [("unknown", "{}")]),
    ("llama", [TAG, "print(1)"], "print(1)", []),
    (
        "mistral-list",
        [CALLS, ' [{"name": "f", "arguments": {"a": 1}, "id": "x"}, {"name": "g"}]'],
        "",
        [F, G],
    ),
    (
        "mistral-args",
        ["So", CALLS, "f", ARGS, '{"a": 1}', CALLS, "g", CALL_ID, "x", ARGS, "{}"],
        "So",
        [F, G],
    ),
]
LOOK_ALIKES = [
    ("hermes", CALL.replace('"f"', '"..."')),
    ("llama", '{"name": "unknown", "parameters": {}}'),
    ("hermes", '  a <tool_call>\n{"name": "f", "argu'),
    ("hermes", "1 <tool"),
    ("hermes", '<tool_call>{"name": ["f"], "arguments": {}}'),
    ("llama", '{"name": "f"}'),
    ("llama", '{"name": "f", "age": 3}'),
    ("llama", 'Like {"name": "f", "parameters": {}}'),
    ("mistral-args", "[TOOL_CALLS]f[ARGS]{}"),
    (None, f"a <think>b</think> {CALL}"),
]


def form(dialect, reasoning="possible"):
    return ReplyForm(dialect, ("f", "g"), reasoning, SPECIAL)


def parse(form, pieces, finish="length"):
    parser = ReplyParser(form)
    tokens = [Token(0, piece) if isinstance(piece, str) else Token(piece, "") for piece in pieces]
    return [part for token in [*tokens, Token(0, "", finish=finish)] for part in parser.push(token)]


def letters(pieces):
    return [each for piece in pieces for each in (piece if isinstance(piece, str) else [piece])]


@pytest.mark.parametrize(("dialect", "reply", "content", "calls"), REPLIES)
def test_calls_are_parted_from_content(dialect, reply, content, calls):
    message = message_of(parse(form(dialect), reply))
    assert (message.content, [(call.name, call.arguments) for call in message.tool_calls]) == (content, calls)
    assert len({call.id for call in message.tool_calls}) == len(calls)


@pytest.mark.parametrize(("dialect", "reply"), LOOK_ALIKES)
def test_what_only_looks_like_a_call_stays_content_wherever_it_is_cut_off(dialect, reply):
    for end in range(len(reply) + 1):
        assert message_of(parse(form(dialect), reply[:end])) == chat.ChatMessage("assistant", reply[:end])


@pytest.mark.parametrize(
    ("state", "reply", "reasoning", "content"),
    [
        ("possible", "\n<think>\na < b\n</think>\n\nYes", "a < b", "Yes"),
        ("opened", f"{CALL}</think>No", CALL, "No"),
        ("opened", "Hm </thi", "Hm </thi", ""),
        (None, "<think>a</think>", None, "<think>a</think>"),
    ],
)
def test_reasoning_has_its_own_part(state, reply, reasoning, content):
    assert message_of(parse(form("hermes", state), reply)) == chat.ChatMessage(
        "assistant", content, reasoning=reasoning
    )


def test_parts_come_as_soon_as_they_are_certain():
    parser = ReplyParser(form("hermes"))
    assert parser.push(Token(0, "Hi <tool")) == [Content("Hi")]
    started, arguments = parser.push(Token(0, '_call>{"name": "f", "arguments": {"a'))
    assert (started, arguments) == (CallStarted(0, started.id, "f"), CallArguments(0, '{"a'))
    assert parser.push(Token(0, '": 1}}')) == [CallArguments(0, '": 1}')]


FRAGMENTS = [
    *SPECIAL,
    *SPECIAL.values(),
    chat.THINK,
    chat.THINK_END,
    chat.CALL,
    chat.CALL_END,
    *'{}[]",:;\\ \nf<',
    '{"name": "f", "arguments": {',
    CALL,
]


@seeded(150)
@given(
    st.sampled_from(REPLIES),
    st.lists(st.sampled_from(FRAGMENTS), max_size=6),
    st.randoms(use_true_random=True),
)
def test_any_splitting_into_tokens_gives_the_same_parts(case, noise, chance):
    dialect, reply = case[0], letters(case[1])
    for fragment in noise:
        at = chance.randrange(len(reply) + 1)
        reply[at:at] = letters([fragment])
    split = []
    for is_text, run in itertools.groupby(reply, lambda piece: isinstance(piece, str)):
        for piece in run:
            if is_text and split and isinstance(split[-1], str) and chance.random() < 0.85:
                split[-1] += piece
            else:
                split.append(piece)
    assert message_of(parse(form(dialect), split)) == message_of(parse(form(dialect), reply))


TEXTS = {"f": {"text": (), "maybe": ("null",)}}
NEXT = "<|end|><|start|>assistant"


def qwen(**values):
    members = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{members}</function>\n</tool_call>"


def in_format(name, **more):
    thoughts = "harmony" if name == "harmony" else None
    arguments = {"text_arguments": TEXTS, "tagged_arguments": {"f": ("text", "maybe", "n")}}
    return ReplyForm(tools=("f", "g"), call_format=name, thought_format=thoughts, **arguments | more)


@pytest.mark.parametrize(
    ("name", "reply", "arguments"),
    [
        ("qwen-xml", qwen(text=12, n=12, maybe=12), {"text": "12", "n": 12, "maybe": "12"}),
        ("qwen-xml", qwen(text="null", maybe=None, n="[True]"), {"text": "null", "maybe": None, "n": [True]}),
        ("qwen-xml", qwen(text='\n"a" </parameter> b\n'), {"text": '\n"a" </parameter> b\n'}),
        ("qwen-xml", qwen(n="1e999", m="{1, 2}", k="[1j]"), {"n": "1e999", "m": "{1, 2}", "k": "[1j]"}),
        ("qwen-xml", qwen(text="").removeprefix("<tool_call>"), {"text": ""}),
        (
            "gemma",
            '<|tool_call>call:f{a:[<|"|>,}\\<|"|>,None,-1.5]}<tool_call|>',
            {"a": [",}\\", None, -1.5]},
        ),
        ("lfm", r"""<|tool_call_start|>[f(a='it\'s "\d"', b=(1,),)]""", {"a": 'it\'s "\\d"', "b": [1]}),
        (
            "harmony",
            '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>',
            {"a": 1},
        ),
        ("harmony", "<|channel|>analysis to=functions.f code<|message|>{}", {}),
    ],
)
def test_arguments_become_json_of_the_schemas_types(name, reply, arguments):
    message = message_of(parse(in_format(name), reply))
    assert (message.content, message.reasoning) == ("", None)
    assert [json.loads(call.arguments) for call in message.tool_calls] == [arguments]


def said_by(form, reply, finish="stop"):
    message = message_of(parse(form, reply, finish))
    assert message == message_of(parse(form, [reply], finish))
    return message.reasoning, message.content, [json.loads(call.arguments) for call in message.tool_calls]


ONE, TWO = qwen(n=1), qwen(n=2)
BEGUN = "<tool_call>\n<function=f>\n<parameter=text>\nand so on"


@pytest.mark.parametrize(
    ("reply", "finish", "reasoning", "content", "calls"),
    [
        (f"Hm.\n\n{ONE}\n{TWO}\n", "stop", "Hm.", "", [1, 2]),
        (f"Not {ONE} but <tool_call>\n{TWO}", "stop", f"Not {ONE} but <tool_call>", "", [2]),
        (f"Hm {ONE}\n</think>\n\nNo.", "stop", f"Hm {ONE}", "No.", []),
        (f"Hm {ONE}</think>", "stop", f"Hm {ONE}", "", []),
        (f"{BEGUN}\n</think>\n\n{TWO}", "stop", BEGUN, "", [2]),
        (f"{ONE} would be rash.", "stop", f"{ONE} would be rash.", "", []),
        (f"Hm {ONE}", "length", f"Hm {ONE}", "", []),
        (f"{ONE}\n{BEGUN}", "stop", f"{ONE}\n{BEGUN}", "", []),
    ],
)
def test_calls_in_reasoning_count_only_if_they_end_the_reply(reply, finish, reasoning, content, calls):
    form = in_format("qwen-xml", reasoning="opened")
    assert said_by(form, reply, finish) == (reasoning, content, [{"n": n} for n in calls])


def test_reasoning_streams_again_once_it_has_gone_on_from_a_call():
    parser = ReplyParser(in_format("qwen-xml", reasoning="opened"))
    assert parser.push(Token(0, f"Hm {ONE}")) == [chat.Reasoning("Hm")]
    assert parser.push(Token(0, " or")) == [chat.Reasoning(f" {ONE} or")]


def unclosed(call):
    return call.replace("</parameter>\n", "", 1)


@pytest.mark.parametrize(
    ("name", "reply", "calls"),
    [
        ("qwen-xml", unclosed(qwen(text="a.py", n=3)), [{"text": "a.py", "n": 3}]),
        ("qwen-xml", unclosed(qwen(n=3, text="a.py")), [{"text": "a.py", "n": 3}]),
        ("qwen-xml", f"{unclosed(ONE)}\n{unclosed(TWO)}\n", [{"n": 1}, {"n": 2}]),
        (
            "glm",
            "<tool_call>f<arg_key>text</arg_key><arg_value>a<arg_key>n</arg_key><arg_value>3</tool_call>",
            [{"text": "a", "n": 3}],
        ),
    ],
)
def test_a_value_without_its_end_tag_ends_where_the_call_goes_on(name, reply, calls):
    assert said_by(in_format(name), reply) == (None, "", calls)


@pytest.mark.parametrize(
    "text",
    [
        "a\n<parameter=n>\n3",
        "a\n<parameter=other>\n3",
        "a <parameter=maybe>",
        "a\n</function>\n</tool_call>\nb",
    ],
)
def test_tags_that_cannot_be_the_calls_own_stay_in_a_value(text):
    assert said_by(in_format("qwen-xml"), qwen(n=1, text=text))[2] == [{"n": 1, "text": text}]


def test_harmonys_built_in_tools_are_called_by_their_address():
    reply = '<|channel|>analysis to=browser.search code<|message|>{"query": "a"}'
    assert [call.name for call in message_of(parse(in_format("harmony"), reply)).tool_calls] == [
        "browser.search"
    ]


def test_harmonys_channels_are_apart_and_only_the_turns_end_ends_it():
    reply = (
        f"<|channel|>analysis<|message|>Hm{NEXT}<|channel|>commentary<|message|>Wait.{NEXT}"
        f"<|channel|>analysis to=python<|message|>1+1{NEXT}<|channel|>final<|message|>2 < 3<|return|>"
    )
    assert message_of(parse(in_format("harmony"), reply)) == chat.ChatMessage(
        "assistant", "Wait.\n\nto=python 1+1\n\n2 < 3", reasoning="Hm"
    )
    assert message_of(parse(in_format("harmony"), "No header")).content == "No header"


def test_a_tagged_string_streams():
    parser = ReplyParser(in_format("qwen-xml"))
    assert (
        parser.push(Token(0, "<tool_call>\n<function=f>\n<parameter=text>\nab\n"))[1].text == '{"text": "ab'
    )
    assert parser.push(Token(0, "c")) == [CallArguments(0, r"\nc")]


def test_a_format_of_a_later_release_is_content():
    assert parse(in_format("unheard-of"), [CALL]) == [Content(CALL)]


@pytest.mark.parametrize("name", [*CALL_FORMATS, "harmony"])
def test_any_jumble_of_a_formats_markers_is_read_alike_however_it_is_cut(name):
    pieces = [text for text in formats._texts(CALL_FORMATS.get(name, formats._HARMONY_MARKERS)) if text]
    pieces += [*pieces, "f", "f", " to=functions.f", *'{}[]()",: \n<\\', '{"name": "f", "arguments": {']
    for seed in range(30):
        reply = "".join(random.Random(seed).choices(pieces, k=25))
        assert message_of(parse(in_format(name), reply)) == message_of(parse(in_format(name), [reply]))


@pytest.mark.parametrize("filler", [" ", "<", "\n</parameter> x", "<tool_call>"])
@pytest.mark.parametrize("start", ["", "<function=f><parameter=text>", "<function=f><parameter=n>"])
def test_the_work_is_linear_in_the_replys_length(start, filler, monkeypatch):
    peeks, peek = [], Reader.peek
    monkeypatch.setattr(Reader, "peek", lambda *given: peeks.append(1) or peek(*given))
    reply = start + filler * 300
    parse(in_format("qwen-xml"), reply)
    assert len(reply) <= len(peeks) < 20 * len(reply)
    peeks.clear()
    parse(in_format("qwen-xml", reasoning="opened"), reply + start * 100, "stop")
    assert len(peeks) < 50 * len(reply + start * 100)
