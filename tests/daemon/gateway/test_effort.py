"""What `reasoning_effort` does to the prompt, for each kind of chat template."""

import json

import pytest

from peerd.daemon.gateway.error_bodies import ApiError
from peerd.daemon.gateway.openai.chat_completions import ChatRequest
from peerd.daemon.gateway.openai.response_store import ResponseStore
from peerd.daemon.gateway.openai.responses import ResponseRequest
from peerd.engine.chat.chat_template import ChatTemplate
from peerd.engine.chat.conversation import Conversation
from tests.daemon.gateway.calling import HELLO

EFFORTS = ("none", "low", "medium", "high")
REFUSED = None
# The prompt at each of those efforts.
TEMPLATES = {
    "plain": ("Hi", ["Hi"] * 4),
    "graded": ("{{ reasoning_effort | default('medium') }}", EFFORTS),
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


def test_template_variables_beat_the_effort():
    fields = {"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "high"}}
    assert prompt_of(TEMPLATES["graded"][0], ChatRequest, messages=HELLO, **fields) == "high"
