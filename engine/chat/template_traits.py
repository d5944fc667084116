"""Learns what a chat template takes and how it writes calls. What it makes of small chats tells more than
its source would.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgspec

from peerd.engine.chat import schemas
from peerd.engine.chat.chat_template import ChatTemplate
from peerd.engine.chat.template_input import shaped_messages, shaped_tool
from peerd.protocol.errors import InvalidRequest
from peerd.protocol.requests.chat import ChatMessage, ReplyForm, Tool, ToolCall
from peerd.protocol.requests.events import Token
from peerd.protocol.text.replies import ReplyParser, formats, message_of
from peerd.protocol.text.replies.json_calls import parsed

THINKING_SWITCHES = ("enable_thinking", "thinking")  # Qwen's; DeepSeek's and Granite's
PROBE_TOOL = Tool("offered_probe", "A probe.", {"type": "object", "properties": {}})
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan")
_CALL, _SECOND_CALL = (
    ToolCall("123456789", "called_probe", '{"a": 1}'),
    ToolCall("987654321", "second_probe", "{}"),
)
_ASKING, _ASKING_AGAIN = ChatMessage("user", "ProbeAsks"), ChatMessage("user", "ProbeAsksAgain")
_SYSTEM, _ANSWER = ChatMessage("system", "ProbeRules"), ChatMessage("assistant", "ProbeAnswers")
_CALLING = ChatMessage("assistant", "", tool_calls=(_CALL,))
_RESULT = ChatMessage("tool", "ProbeResult", _CALL.name, tool_call_id=_CALL.id)
_SECOND_RESULT = ChatMessage("tool", "ProbeSecond", _SECOND_CALL.name, tool_call_id=_SECOND_CALL.id)
_SPLIT_AT_TAG = re.compile(r"""\.split\(['"]([<\[][^'"\\]{2,})['"]""")
_THOUGHT_TAG = re.compile(r"</?[\w:|]*think[\w:|]*>")


class Traits:
    """Some templates treat the other messages differently once there are tools."""

    def __init__(self, template: ChatTemplate, *, with_tools: bool) -> None:
        self.template = template
        self._with_tools = with_tools

    @cached_property
    def no_tools(self) -> list[Any] | None:
        """A template made for tools alone may insist on a list of them."""
        try:
            self.template.render(shaped_messages([_ASKING], None), None, {})
        except InvalidRequest:
            return []
        return None

    @cached_property
    def _blanks(self) -> dict[str, str]:
        """K2 Horizon's refuses an answer that has no reasoning, but takes an empty one."""
        try:
            self.template.render(shaped_messages([_ASKING, _ANSWER, _ASKING_AGAIN], None), self.no_tools, {})
        except InvalidRequest:
            return {_REASONING_KEYS[0]: ""}
        return {}

    def shaped(self, chat: Sequence[ChatMessage], reasoning_key: str | None) -> list[dict[str, Any]]:
        messages = shaped_messages(chat, reasoning_key)
        return [self._blanks | each if each["role"] == "assistant" else each for each in messages]

    @cached_property
    def quotes_messages(self) -> bool:
        return self._keeps(_ASKING)

    @cached_property
    def thought_format(self) -> str | None:
        source = self.template.source
        if f"{formats.CHANNEL}final" in source or (formats.CHANNEL in source and formats.RECIPIENT in source):
            return formats.HARMONY
        rows = formats.THOUGHT_FORMATS.items()
        return next((name for name, row in rows if (row.sign or row.end) in source), None)

    @cached_property
    def cutting_tags(self) -> set[str]:
        """Those at which it may cut a message's text, mostly to take past reasoning out."""
        source = self.template.source
        return {*_SPLIT_AT_TAG.findall(source), *_THOUGHT_TAG.findall(source)}

    @cached_property
    def reasoning_key(self) -> str | None:
        turns = [msgspec.structs.replace(turn, reasoning="ProbeThinks") for turn in (_CALLING, _ANSWER)]
        chats = [_ASKING, turns[0], _RESULT], [_ASKING, turns[1]]
        keys = (key for key in _REASONING_KEYS for chat in chats if "ProbeThinks" in self._render(chat, key))
        return next(keys, None)

    @cached_property
    def shows_reasoning_beside_calls(self) -> bool:
        calling = msgspec.structs.replace(_CALLING, reasoning="ProbeThinks")
        return "ProbeThinks" in self._render([_ASKING, calling, _RESULT], self.reasoning_key)

    @cached_property
    def lists_tools(self) -> bool:
        return PROBE_TOOL.name in self._render([_ASKING])

    def can_list(self, tool: Tool) -> bool:
        return bool(self._render([_ASKING], tool=tool))

    def shows_schema(self, tool: Tool) -> bool:
        """Templates that rewrite a schema leave out what they do not know, each in its own way."""
        parameters, marks = schemas.marked(tool.parameters or {})
        probe = msgspec.structs.replace(PROBE_TOOL, parameters=parameters)
        return not marks or marks <= set(schemas.MARK.findall(self._render([_ASKING], tool=probe)))

    @cached_property
    def written_format(self) -> str | None:
        """The format in which the template writes calls, if it is a known one."""
        turn = self._render([_ASKING, _CALLING, _RESULT]).partition(_ASKING.content)[2]
        if self.thought_format == formats.HARMONY:
            return formats.HARMONY if _CALL.name in turn else None
        return next((name for name in formats.CALL_FORMATS if _reads_call(name, turn)), None)

    @cached_property
    def call_format(self) -> str | None:
        """The format that the model was trained for, if the template tells it."""
        prompt, rows = self._render([_ASKING]), formats.CALL_FORMATS.items()
        signed = (name for name, row in rows if any(sign in prompt for sign in row.signs))
        return self.written_format or next(signed, None)

    @cached_property
    def takes_results(self) -> bool:
        return self._keeps(_ASKING, _CALLING if self.written_format else _ANSWER, _RESULT)

    @cached_property
    def takes_several_calls(self) -> bool:
        both = msgspec.structs.replace(_CALLING, tool_calls=(_CALL, _SECOND_CALL))
        prompt = self._render([_ASKING, both, _RESULT, _SECOND_RESULT])
        in_calls = _SECOND_CALL.name in prompt.partition(_RESULT.content)[0]
        return in_calls and self.thought_format != formats.HARMONY

    @cached_property
    def keeps_content_beside_calls(self) -> bool:
        """Still once the chat has gone on."""
        calling = msgspec.structs.replace(_CALLING, content="ProbeSays")
        chat = [_ASKING, calling, _RESULT, _ANSWER, _ASKING_AGAIN]
        return self._keeps(*chat) and _CALL.name in self._render(chat)

    @cached_property
    def takes_user_after_result(self) -> bool:
        return self._keeps(_ASKING, _CALLING if self.written_format else _ANSWER, _RESULT, _ASKING_AGAIN)

    @cached_property
    def takes_system(self) -> bool:
        round_trip = (
            (_CALLING, _RESULT) if self._with_tools and self.written_format and self.takes_results else ()
        )
        return self._keeps(_SYSTEM, _ASKING, *round_trip)

    @cached_property
    def takes_later_system(self) -> bool:
        """In its place: moved to the top, it would defeat prefix reuse."""
        later = ChatMessage("system", "ProbeLater")
        return self.takes_system and self._keeps(_SYSTEM, _ASKING, _ANSWER, later, _ASKING_AGAIN)

    @cached_property
    def takes_assistant_first(self) -> bool:
        return self._keeps(_ANSWER, _ASKING)

    @cached_property
    def shows_names(self) -> bool:
        return "ProbeName" in self._render([msgspec.structs.replace(_ASKING, name="ProbeName")])

    @cached_property
    def repeatable_roles(self) -> set[str]:
        """Those of which two messages in a row stay two."""
        chats = {
            "system": [_SYSTEM, ChatMessage("system", "ProbeMore"), _ASKING],
            "user": [_ASKING, ChatMessage("user", "ProbeMore")],
            "assistant": [_ASKING, _ANSWER, ChatMessage("assistant", "ProbeMore"), _ASKING_AGAIN],
        }
        return {
            role
            for role, chat in chats.items()
            if self._keeps(*chat) and not any(f"{m.content}ProbeMore" in self._render(chat) for m in chat)
        }

    def _keeps(self, *chat: ChatMessage) -> bool:
        """Whether their texts all reach the prompt, in their order."""
        rest = self._render(chat)
        for message in chat:
            if message.content not in rest:
                return False
            rest = rest.partition(message.content)[2] if message.content else rest
        return True

    def _render(
        self, chat: Sequence[ChatMessage], reasoning_key: str | None = None, tool: Tool = PROBE_TOOL
    ) -> str:
        switches = dict.fromkeys(THINKING_SWITCHES, True) if reasoning_key else {}
        try:
            tools = [shaped_tool(tool)] if self._with_tools else self.no_tools
            return self.template.render(self.shaped(chat, reasoning_key), tools, switches)
        except InvalidRequest:
            return ""


def _reads_call(name: str, turn: str) -> bool:
    marker = next(iter(formats.CALL_FORMATS[name].triggers), "{")
    start = turn.rfind(marker, 0, max(turn.find(_CALL.name), 0))
    if start < 0 or (marker == "{" and '"parameters"' not in turn):
        return False
    parser = ReplyParser(ReplyForm(tools=(_CALL.name,), call_format=name))
    calls = message_of(parser.push(Token(0, turn[start:], finish="stop"))).tool_calls
    return [(call.name, parsed(call.arguments)) for call in calls[:1]] == [
        (_CALL.name, parsed(_CALL.arguments))
    ]
