"""Puts a chat and its tools through the model's template, and learns from it how the reply will look."""

import re
from collections.abc import Sequence
from typing import Any, cast, get_args

from msgspec.structs import replace

from peerd.engine.chat import schemas
from peerd.engine.chat.calls_as_text import can_write, describe_tools
from peerd.engine.chat.chat_template import ChatTemplate
from peerd.engine.chat.fitting import fit
from peerd.engine.chat.prompt_writing import write_prompt
from peerd.engine.chat.template_traits import THINKING_SWITCHES, Traits
from peerd.protocol.errors import InvalidRequest
from peerd.protocol.requests.chat import THINK_END, ChatMessage, Dialect, ReasoningState, ReplyForm, Thinking
from peerd.protocol.requests.options import Options
from peerd.protocol.text.replies import formats
from peerd.protocol.text.replies.formats import CALL_FORMATS, HARMONY, Tags

_PROBE_EFFORTS = ("none", "low", "medium", "high")


class Conversation:
    def __init__(self, template: ChatTemplate, tool_template: ChatTemplate) -> None:
        self._template = template
        self._plain = Traits(template, with_tools=False)
        self._tooled = Traits(tool_template, with_tools=True)

    def render(self, messages: Sequence[ChatMessage], options: Options) -> tuple[str, ReplyForm]:
        tools = options.offered_tools
        calling = bool(tools) or any(message.tool_calls for message in messages)
        own = self._own_format() if calling else None
        traits, name = (self._tooled, own) if own else (self._plain, "hermes")
        listed = tools if own and traits.lists_tools else ()
        description = describe_tools(tools, CALL_FORMATS[name]) if tools and not listed else ""
        as_text = calling and not (own and traits.written_format)
        turns = fit(messages, traits, CALL_FORMATS[name] if as_text else None, description)
        prompt = write_prompt(turns, listed, traits, options.chat_template_kwargs or {})
        form = _with_thoughts(ReplyForm(), traits.thought_format, prompt)
        return prompt, _with_calls(form, name, options, trained=own is not None) if tools else form

    def _own_format(self) -> str | None:
        """None unless the model can also be told of its tools."""
        name = self._tooled.call_format
        describable = name in CALL_FORMATS and can_write(CALL_FORMATS[name])
        return name if self._tooled.lists_tools or describable else None

    def thinking(self) -> Thinking:
        switches = tuple(name for name in THINKING_SWITCHES if self._heeds(name, (True, False), {}))
        return Thinking(
            mentioned=bool(re.search("think|reasoning", self._template.source, re.IGNORECASE)),
            switches=switches,
            takes_effort=self._heeds("reasoning_effort", _PROBE_EFFORTS, dict.fromkeys(switches, True)),
        )

    def _heeds(self, variable: str, values: Sequence[object], others: dict[str, Any]) -> bool:
        greeting = [{"role": "user", "content": "Hello"}]
        prompts: set[str | None] = set()
        for value in values:
            try:
                prompts.add(self._template.render(greeting, None, others | {variable: value}))
            except InvalidRequest:
                prompts.add(None)
        return len(prompts) > 1


def _with_thoughts(form: ReplyForm, name: str | None, prompt: str) -> ReplyForm:
    thoughts, tail = formats.THOUGHT_FORMATS.get(name or formats.THINK), prompt.rstrip()
    state: ReasoningState | None = "possible" if name else None
    if thoughts and tail.endswith(thoughts.start):
        state = "opened"
    elif thoughts and tail.endswith(thoughts.end) and not thoughts.end.startswith(formats.END):
        state = None  # but Solar ends every message as it ends its reasoning
    if thoughts and thoughts.end == THINK_END:  # which clients of the first release know too
        form = replace(form, reasoning=state)
    return form if name in (None, formats.THINK) else replace(form, thought_format=name, thought=state)


def _with_calls(form: ReplyForm, name: str, options: Options, *, trained: bool) -> ReplyForm:
    tools = options.offered_tools
    form = replace(
        form, tools=tuple(tool.name for tool in tools), one_call=options.forces_call and not trained
    )
    if name in get_args(Dialect):
        return replace(form, dialect=cast(Dialect, name))
    texts = {
        tool.name: schemas.text_arguments(
            schemas.enforceable(tool.parameters), enforced=tool.strict or options.forces_call
        )
        for tool in tools
        if tool.parameters and name != HARMONY and isinstance(CALL_FORMATS[name].body, Tags)
    }
    return replace(form, call_format=name, text_arguments=texts)
