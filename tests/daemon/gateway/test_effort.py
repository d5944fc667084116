"""What `reasoning_effort` does to the prompt, for each kind of chat template."""

import json

import pytest

from peerd.daemon.gateway.efforts import effort_variables
from peerd.daemon.gateway.error_bodies import ApiError
from peerd.daemon.gateway.openai.chat_completions import ChatRequest
from peerd.daemon.gateway.openai.response_store import ResponseStore
from peerd.daemon.gateway.openai.responses import ResponseRequest
from peerd.engine.chat.chat_template import ChatTemplate
from peerd.engine.chat.conversation import Conversation
from tests.daemon.gateway.calling import HELLO
from tests.engine.chat.real_templates import text_of

EFFORTS = ("none", "low", "medium", "high")
REFUSED = None
# The prompt at each of those efforts.
TEMPLATES = {
    "plain": ("Hi", ["Hi"] * 4),
    "graded": ("{{ reasoning_effort | default('medium') }}", ["low", *EFFORTS[1:]]),
    "on unless told": ("{{ 'off' if enable_thinking is false else 'on' }}", ["off", "on", "on", "on"]),
    "off unless told": ("{{ 'on' if thinking else 'off' }}", ["off", "on", "on", "on"]),
    "graded once on": ("{{ reasoning_effort if thinking else 'off' }}", ["off", *EFFORTS[1:]]),
    "always on": ("<think>", [REFUSED, *["<think>"] * 3]),
}


def prompt_of(source, kind, **fields):
    template = ChatTemplate("{% for each in messages %}{{ each.content }}{% endfor %}|" + source, {})
    conversation = Conversation(template, template)
    request, thinking = kind.read(json.dumps(fields).encode()), conversation.thinking()
    if kind is ResponseRequest:
        [call] = request.exchange("tiny", {}, thinking, ResponseStore()).calls
    else:
        [call] = request.calls({}, thinking)
    return conversation.render(call.messages, call.options)[0].partition("|")[2]


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_effort_is_passed_on_unused_or_refused(name):
    source, prompts = TEMPLATES[name]
    for effort, expected in zip(EFFORTS, prompts, strict=True):
        for kind, param, fields in [
            (ChatRequest, "reasoning_effort", {"messages": HELLO, "reasoning_effort": effort}),
            (ResponseRequest, "reasoning.effort", {"input": "Hi", "reasoning": {"effort": effort}}),
        ]:
            if expected is REFUSED:
                with pytest.raises(ApiError) as refusal:
                    prompt_of(source, kind, **fields)
                assert (refusal.value.code, refusal.value.param) == ("unsupported_parameter", param)
            else:
                assert prompt_of(source, kind, **fields) == expected


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("openai-gpt-oss-120b", "low low low medium high high high"),
        ("tencent-Hy3", "no_think low low high high high high"),
        ("deepseek-ai-DeepSeek-V4-Flash-0731", "off low low medium high max max"),
    ],
)
def test_a_real_template_gets_only_efforts_that_it_knows(name, given):
    thinking = text_of(name).thinking()
    asked = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]
    assert [
        effort_variables(thinking, each, "").get("reasoning_effort", "off") for each in asked
    ] == given.split()
    with pytest.raises(ApiError, match="can only be none, minimal"):
        effort_variables(thinking, "hihg", "effort")


def test_template_variables_beat_the_effort():
    fields = {"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "high"}}
    assert prompt_of(TEMPLATES["graded"][0], ChatRequest, messages=HELLO, **fields) == "high"
