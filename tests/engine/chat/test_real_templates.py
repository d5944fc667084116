"""Chats through the real templates of the families that peerd runs, and their answers back."""

import itertools
import json
import random
import re

import jsonschema
import msgspec
import pytest

from peerd.daemon.gateway.openai.chat_completions import ChatRequest
from peerd.protocol.errors import InvalidRequest
from peerd.protocol.requests.chat import ChatMessage, ToolCall
from peerd.protocol.requests.events import Token
from peerd.protocol.requests.options import check_options
from peerd.protocol.text.streaming import TextStream
from tests.daemon.gateway.calling import HELLO
from tests.daemon.gateway.test_effort import prompt_of
from tests.engine.chat.real_templates import (
    END,
    FORMAT_OF,
    NOT_RUN,
    ONE_OF_EACH,
    UNKNOWN,
    answer_in,
    parse,
    paths,
    render,
    template,
    text_of,
    tokens_of,
)


def described(kind, **more):
    return {"type": kind, "description": "Any.", **more}


def closed(properties, **more):
    return described("object", properties=properties, additionalProperties=False, **more)


def holding(schema):
    return {"type": "object", "properties": {"x": schema}}


EDIT = closed(
    {
        "code": described("string"),
        "count": described("integer"),
        "force": described("boolean"),
        "lines": described("array", items=closed({"text": described("string")})),
        "version": described("string"),
    },
    required=["code"],
)
TOOLS = [
    {"name": "edit_file", "description": "Edits.", "parameters": EDIT},
    {"name": "edit", "description": "Lists.", "parameters": closed({"path": described("string")})},
]
ARGUMENTS = [
    {
        "code": '  if a < b:\n    say("Hi") # Köln ',
        "count": 3,
        "force": True,
        "lines": [{"text": "x"}],
        "version": "12",
    },
    {"path": "SecondPath"},
]
THINKING = {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}}


def said(role, content, **more):
    return ChatMessage(role, content, **more)


def calling(content="", reasoning=None, count=2, turn=0):
    calls = [
        ToolCall(f"call_{turn}_{index}", tool["name"], json.dumps(arguments, ensure_ascii=False))
        for index, (tool, arguments) in enumerate(zip(TOOLS[:count], ARGUMENTS, strict=False))
    ]
    results = [
        said("tool", f"Result{turn}x{index}", tool_call_id=call.id) for index, call in enumerate(calls)
    ]
    return [said("assistant", content, reasoning=reasoning, tool_calls=tuple(calls)), *results]


def calls_of(message):
    return [(call.name, json.loads(call.arguments)) for call in message.tool_calls]


def assert_in_order(prompt, texts):
    for text in texts:
        assert text in prompt
        prompt = prompt.partition(text)[2]


# It writes no calls, and removes all reasoning on purpose.
HIDE_REASONING = {"deepseek-ai-DeepSeek-R1-Distill-Llama-8B"}


def test_no_template_of_the_package_is_overlooked():
    assert {name for name in paths() if not NOT_RUN.search(name)} == {*FORMAT_OF, *UNKNOWN}


@pytest.mark.parametrize("name", [*FORMAT_OF, *UNKNOWN])
def test_nothing_of_a_chat_is_lost(name):
    parts = [{"type": "text", "text": "PartOne "}, {"type": "text", "text": "PartTwo"}]
    chat = [said("system", "Rules"), said("user", "First"), {"role": "user", "content": parts}]
    chat += calling("Beside", "Pondering")
    prompt, form = render(name, chat, tools=TOOLS, **THINKING)
    assert (form.call_format or form.dialect) == (FORMAT_OF.get(name) or "hermes")
    assert_in_order(prompt, ["Rules", "First", "PartOne PartTwo", "if a < b", "Result0x0", "Result0x1"])
    assert (prompt.count("Beside"), prompt.count("SecondPath")) == (1, 1)
    assert_in_order(prompt, ["Edits.", "Lists."])
    assert ("Pondering" in prompt) == (name not in HIDE_REASONING)


@pytest.mark.parametrize("tools", [[], TOOLS], ids=["plain", "tools"])
@pytest.mark.parametrize("name", [*FORMAT_OF, *UNKNOWN])
def test_any_order_of_roles_is_kept(name, tools):
    chat = [said("system", "Rules"), said("developer", "More"), said("assistant", "Welcome")]
    chat += [said("user", "Asked"), said("user", "Again", name="Ann"), said("assistant", "Aside")]
    chat += [*calling("Beside"), said("system", "Reminder"), said("user", "Interrupted")]
    chat += [
        said("assistant", "Done"),
        said("assistant", "Truly"),
        said("system", "Late"),
        said("user", "Last"),
    ]
    prompt, _ = render(name, chat, tools=tools)
    texts = [message.content for message in chat if message.content != "Beside"]
    assert_in_order(prompt, texts[2:])
    assert all(text in prompt for text in ["Rules", "More", "Ann", "Beside", "SecondPath"])


def own_answer(name, count, **options):
    """The form of a reply, and the template's own rendering of it."""
    ask = [said("user", "Well?")]
    prompt, form = render(name, ask, **THINKING, **options)
    reasoning = "Pondering" if form.reasoning_state and name not in HIDE_REASONING else None
    content = "" if form.dialect == "llama" or "tool_choice" in options else "Beside"
    turn = calling(content, reasoning, count)
    answer = answer_in(render(name, ask + turn, **THINKING, **options)[0], prompt)
    if form.reasoning_state == "opened" and not reasoning:
        answer = f"</think>{answer}"
    return form, answer, turn[0]


@pytest.mark.parametrize("special", [True, False], ids=["special", "spelt"])
@pytest.mark.parametrize("name", FORMAT_OF)
def test_the_models_form_of_an_answer_parses_back_wherever_it_is_cut(name, special):
    count = 1 if FORMAT_OF[name] in ("llama", "harmony", "gigachat") else 2
    form, answer, meant = own_answer(name, count, special=special, tools=TOOLS)
    if name == "LFM2.5-VL":  # which forgets to escape quotes
        answer = answer.replace('"Hi"', r"\"Hi\"")
    text = text_of(name, special)
    tokens = tokens_of(text, text.encode(answer, first=False))
    message = parse(form, tokens)
    assert (calls_of(message), message.content, message.reasoning) == (
        calls_of(meant),
        meant.content,
        meant.reasoning,
    )
    choose = random.Random(0)
    for chance in (0, 0.1, 0.5):
        cuts = itertools.accumulate(
            not token.text or choose.random() < chance for token in [Token(0, "x"), *tokens]
        )
        groups = [
            [token for token, _ in group]
            for _, group in itertools.groupby(zip(tokens, cuts, strict=False), lambda pair: pair[1])
        ]
        assert (
            parse(form, [Token(group[-1].id, "".join(t.text for t in group)) for group in groups]) == message
        )


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_call_that_is_cut_off_is_never_taken_for_whole_and_may_be_sent_back(name):
    form, answer, meant = own_answer(name, 1, special=False, tools=TOOLS)
    for end in range(0, len(answer), 3):
        for call in parse(form, [Token(0, answer[:end])], "length").tool_calls:
            try:
                assert json.loads(call.arguments) == ARGUMENTS[0]
            except ValueError:
                broken = call
    chat = [said("user", "Well?"), msgspec.structs.replace(meant, tool_calls=(broken,))]
    assert "if a < b" in render(name, [*chat, said("tool", "Bad", tool_call_id=broken.id)], tools=TOOLS)[0]


# These write a turn, or what leads to it, differently once another follows.
REWRITE_THE_LAST_TURN = {
    "Apriel-1.6-15b-Thinker-fixed",
    "Bielik-11B-v3.0-Instruct",
    "CohereForAI-c4ai-command-r-plus-tool_use",
    "LFM2.5-Instruct",
    "LFM2.5-VL",
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
}


@pytest.mark.parametrize("name", FORMAT_OF)
def test_each_turn_of_an_agent_extends_the_last_prompt_and_answer(name):
    text, chat = text_of(name), [said("system", "Rules"), said("user", "Well?")]
    prompt, form = render(name, chat, tools=TOOLS, **THINKING)
    for turn in range(10):
        reasoning = f"Pondering{turn}" if form.reasoning_state else None
        message, result = calling("", reasoning, 1, turn)
        choice = ["auto", "required", {"name": "edit_file"}][turn % 3]
        later, next_form = render(name, [*chat, message, result], tools=TOOLS, tool_choice=choice, **THINKING)
        if name in REWRITE_THE_LAST_TURN:
            assert later.startswith(prompt[: prompt.index(f"Result{turn - 2}" if turn > 1 else "Well?")])
        else:
            assert later.startswith(prompt)
            answer = answer_in("?" + later.removeprefix(prompt), "?")
            ids = text.encode(prompt, first=False) + (answered := text.encode(answer, first=False))
            parsed = parse(form, tokens_of(text, answered))
            assert calls_of(parsed) == calls_of(message)
            returned = [parsed, msgspec.structs.replace(result, tool_call_id=parsed.tool_calls[0].id)]
            again = render(name, chat + returned, tools=TOOLS, **THINKING)[0]
            if parsed.tool_calls[0].id in again or FORMAT_OF[name] in (
                "mistral-args",
                "mistral-list",
                "apriel",
            ):
                again = later  # the template writes our id for the call in place of the model's
            assert text.encode(again, first=False)[: len(ids)] == ids
        chat, prompt, form = [*chat, message, result], later, next_form


def constrained(name, special, **options):
    form = render(name, [said("user", "Well?")], special, **THINKING, **options)[1]
    text = text_of(name, special)
    return form, text.follower(text.grammar(check_options(options), form, lambda: None), lambda: None)


def admits(text, follower, reply):
    try:
        return END in follower.fresh().allowed(text.encode(reply, first=False))
    except ValueError:
        return False


STRICT = [tool | {"strict": True} for tool in TOOLS]
PICKY = closed(
    {
        "city": {"$ref": "#/$defs/city"},
        "day": described("string", format="date"),
        "note": {"anyOf": [{"type": "string", "minLength": 1, "maxLength": 3}, {"type": "null"}]},
        "stops": described("array", items={"$ref": "#/$defs/city"}, minItems=1, maxItems=2),
        "more": closed({"fast": described("boolean"), "seats": described("integer", minimum=1, maximum=9)}),
    },
    required=["city", "day", "stops"],
) | {"$defs": {"city": {"enum": ["Paris", "Paris Nord", "12"]}}}


SPELLING_MARKERS = ["openai-gpt-oss-120b", "Qwen3-Coder", "GLM-4.6", "google-gemma-4-31B-it"]


@pytest.mark.parametrize(
    ("name", "special"),
    [*((name, True) for name in ONE_OF_EACH), *((name, False) for name in SPELLING_MARKERS)],
)
def test_a_strict_call_is_constrained_in_the_models_own_format(name, special):
    text = text_of(name, special)
    form, follower = constrained(name, special, tools=STRICT)
    count = 1 if FORMAT_OF[name] in ("llama", "harmony", "gigachat") else 2
    answer = own_answer(name, count, special=special, tools=STRICT)[1]
    if FORMAT_OF[name] in ("seed", "minicpm", "qwen-xml"):  # whose templates print values as Python does
        answer = answer.replace("True", "true").replace("'", '"')
    if FORMAT_OF[name] == "command-plus":  # whose template indents
        answer = re.sub(r"(?<=[\[{])\n *|\n *(?=[\]}])|(?<=,)\n *", "", answer).lstrip()
    assert admits(text, follower, answer)
    assert not admits(text, follower, answer.replace("count", "other"))

    tools = [{"name": "go", "parameters": PICKY, "strict": True}]
    form, follower = constrained(name, special, tools=tools, tool_choice={"name": "go"})
    thought = answer[: answer.find("Beside")] if form.reasoning_state == "opened" else ""
    for seed in range(3):
        ids, choose = text.encode(thought, first=False), random.Random(seed).choice
        while END not in ids and len(ids) < 2000:
            allowed = follower.allowed(ids).tolist()
            if len(allowed) > 100 and form.reasoning_state == "possible" and len(ids) < 40:
                ids = []  # it began to think, which takes a random model too long
                follower.rewind(0)
                continue
            ids.append(choose(allowed))
        message = parse(form, tokens_of(text, ids))
        [(called, arguments)] = calls_of(message)
        assert (called, message.content) == ("go", "")
        jsonschema.validate(arguments, PICKY)


def test_a_message_that_a_template_would_drop_is_refused_by_name():
    with pytest.raises(
        InvalidRequest, match="would drop the message with the role 'critic' and the text 'No'"
    ):
        render("openai-gpt-oss-120b", [said("user", "Hello"), said("critic", "No")])


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        (
            "openai-gpt-oss-120b",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>3",
        ),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]Hm[/THINK]3"),
        ("google-gemma-4-31B-it", "<|channel>thought\nHm\n<channel|>3"),
        ("ByteDance-Seed-OSS", "<seed:think>Hm</seed:think>3"),
        ("ibm-granite-granite-3.3-2B-Instruct", "<think>Hm</think><response>3</response>"),
        ("upstage-Solar-Open-100B", "<|think|>Hm<|end|><|begin|>assistant<|content|>3<|end|>"),
        ("GLM-4.6", "\n<think>Hm</think>\n3"),
        ("Qwen3.5-4B", "Hm\n</think>\n\n3"),
    ],
)
@pytest.mark.parametrize("special", [True, False], ids=["special", "spelt"])
def test_without_tools_reasoning_is_apart_and_a_schema_applies_after_it(name, reply, special):
    text = text_of(name, special)
    form, follower = constrained(name, special, json_schema={"type": "integer"})
    assert parse(form, tokens_of(text, text.encode(reply, first=False))) == said(
        "assistant", "3", reasoning="Hm"
    )
    assert admits(text, follower, reply)
    assert not admits(text, follower, reply.replace("3", "three"))


@pytest.mark.parametrize(
    ("name", "schema"),
    [
        ("openai-gpt-oss-120b", holding({"type": "integer", "enum": [1, 77], "default": 1})),
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", holding({"type": ["integer", "null"], "const": 77})),
        ("ByteDance-Seed-OSS", {"type": "object", "maxProperties": 77}),
    ],
)
def test_a_schema_that_breaks_the_template_is_shown_as_json_and_other_tools_as_ever(name, schema):
    prompt, form = render(
        name, [said("user", "Well?")], tools=[*TOOLS, {"name": "odd", "parameters": schema}]
    )
    others = render(name, HELLO, tools=TOOLS)[0].count("follow this JSON schema")
    assert (prompt.count("follow this JSON schema") - others, form.tools[-1]) == (1, "odd")
    assert json.dumps(schema) in prompt


NESTED = {
    "a reference": holding({"$ref": "#/$defs/a"})
    | {"$defs": {"a": closed({"InnerField": described("string")})}},
    "a union": holding({"anyOf": [{"type": "string", "enum": ["InnerField"]}, {"type": "null"}]}),
    "a list": holding(described("array", items=closed({"InnerField" + "s" * 50: described("string")}))),
    "a keyword's name": closed({"type": {"type": "string", "description": "InnerField"}}),
}


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "Qwen3.5-4B"])
def test_no_field_or_allowed_value_of_a_tool_is_lost(name):
    for kind, schema in NESTED.items():
        prompt = render(name, [said("user", "Well?")], tools=[{"name": "odd", "parameters": schema}])[0]
        assert "InnerField" in prompt, kind
        if FORMAT_OF[name] in ("hermes", "glm", "qwen-xml"):  # which show it as it is
            assert prompt.count("InnerField") == 1, kind


@pytest.mark.parametrize("name", [*FORMAT_OF, *UNKNOWN])
def test_a_message_that_quotes_the_tags_of_reasoning_is_kept_whole(name):
    text = "KEEP `</think>` and `<think>`, `<|channel>`, `[BEGIN FINAL RESPONSE]` or `</mm:think>` too"
    text = text.replace("<|", "") if name == "muse-spark" else text  # which escapes that on purpose
    chat = [said("user", text), said("assistant", text), said("user", "Well?"), *calling(text, count=1)]
    assert render(name, chat, tools=TOOLS)[0].count(text) == 3


@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "Qwen3.5-4B", "GLM-4.7-Flash"])
def test_a_block_of_reasoning_that_opens_an_answer_is_still_the_templates_to_cut(name):
    def prompt(answer):
        return render(name, [said("user", "Hi"), said("assistant", answer), said("user", "Well?")])[0]

    answer = "Split on `</think>`"
    assert prompt(f"<think>\nHm\n</think>\n\n{answer}") == prompt("Said").replace("Said", answer)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_marked_call_of_a_tool_that_was_not_offered_is_a_call(name):
    form, answer, _ = own_answer(name, 1, tools=TOOLS)
    text = text_of(name)
    tokens = tokens_of(text, text.encode(answer.replace("edit_file", "made_up"), first=False))
    names = [call.name for call in parse(form, tokens).tool_calls]
    assert names == ([] if FORMAT_OF[name] == "llama" else ["made_up"])


def test_qwen35s_slips_still_give_the_call():
    form, answer, meant = own_answer("Qwen3.5-4B", 1, special=False, tools=TOOLS)
    slipped = answer.replace("</think>", "").replace("</parameter>\n", "")
    assert calls_of(parse(form, [Token(0, slipped)])) == calls_of(meant)
    assert not render("Qwen3.5-4B", HELLO, tools=STRICT)[1].tagged_arguments


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_calls_are_restricted_by_a_grammar_and_not_by_another_prompt(name):
    text, (_, answer, _) = text_of(name), own_answer(name, 1, tools=TOOLS)
    plain = {"harmony": "<|channel|>final<|message|>Yes"}.get(FORMAT_OF[name], "Yes")
    for options in (
        {"tools": TOOLS, "tool_choice": "none"},
        {"tools": [TOOLS[0] | {"allowed": False}, TOOLS[1]]},
    ):
        assert render(name, HELLO, **options)[0] == render(name, HELLO, tools=TOOLS)[0]
        form, follower = constrained(name, True, **options)
        thought = answer[: answer.find("Beside")] if form.reasoning_state == "opened" else ""
        assert admits(text, follower, thought + plain) and not admits(text, follower, answer)


@pytest.mark.parametrize(
    ("name", "stop"),
    [
        ("microsoft-Phi-3.5-mini-instruct", "<|end|>"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "[TOOL_CALLS]"),
    ],
)
def test_a_stop_string_may_be_a_marker_that_this_reply_has_no_use_for(name, stop):
    text, form = text_of(name), render(name, HELLO)[1]
    stream = TextStream(text.decode, [], [stop], spell=text.spell, form=form)
    assert "".join(map(stream.push, text.encode(f"Paris{stop}", first=False))) == "Paris"
    assert stream.stop_string == stop


def test_an_effort_turns_qwen3s_thinking_on_or_off():
    source = template("Qwen-Qwen3-0.6B").source
    high, none = (
        prompt_of(source, ChatRequest, messages=HELLO, reasoning_effort=effort) for effort in ("high", "none")
    )
    assert none == high + "<think>\n\n</think>\n\n"


def test_results_reach_their_calls_in_whatever_order_they_come():
    message, first, second = calling()
    prompt = render("openai-gpt-oss-120b", [said("user", "Well?"), message, second, first], tools=TOOLS)[0]
    assert_in_order(prompt, ["functions.edit_file to=", first.content, "functions.edit to=", second.content])


@pytest.mark.parametrize("name", FORMAT_OF)
def test_an_ordinary_chat_is_rendered_just_as_it_stands(name):
    chat = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    assert render(name, chat)[0] == template(name).render(chat, [] if "tool_use" in name else None, {})
