"""Puts a chat and its tools through the model's template, and learns from it how the reply will look."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, cast, get_args

from msgspec.structs import replace

from peerd.engine.chat import schemas
from peerd.engine.chat.calls_as_text import can_write, describe_tools
from peerd.engine.chat.chat_template import ChatTemplate
from peerd.engine.chat.fitting import fit
from peerd.engine.chat.prompt_writing import write_prompt
from peerd.engine.chat.template_traits import THINKING_SWITCHES, Traits
from peerd.protocol.errors import InvalidRequest
from peerd.protocol.requests.chat import (
    EFFORTS,
    NO_EFFORT,
    THINK_END,
    ChatMessage,
    Dialect,
    ReasoningState,
    ReplyForm,
    Thinking,
)
from peerd.protocol.requests.options import Options
from peerd.protocol.text.replies import formats
from peerd.protocol.text.replies.formats import CALL_FORMATS, HARMONY, Tags

_USUAL_EFFORTS = ("low", "medium", "high")


class Conversation:
    def __init__(self, template: ChatTemplate, tool_template: ChatTemplate) -> None:
        self._template = template
        self._plain = Traits(template, with_tools=False)
        self._tooled = Traits(tool_template, with_tools=True)

    def render(self, messages: Sequence[ChatMessage], options: Options) -> tuple[str, ReplyForm]:
        tools = options.tools  # even those that may not be called, or the prompt's start would change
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
        switches = tuple(
            name
            for name in THINKING_SWITCHES
            if self._greeting({name: True}) != self._greeting({name: False})
        )
        mentioned = bool(re.search("think|reasoning", self._template.source, re.IGNORECASE))
        return Thinking(mentioned, switches, self._efforts(dict.fromkeys(switches, True)))

    def _efforts(self, switched_on: dict[str, bool]) -> tuple[str, ...]:
        """gpt-oss's template would print any word, so an unusual one counts only if the source names it."""
        prompts = {
            effort: prompt
            for effort in (*NO_EFFORT, *EFFORTS)
            if effort in _USUAL_EFFORTS or re.search(f"['\"]{effort}['\"]", self._template.source)
            if (prompt := self._greeting(switched_on | {"reasoning_effort": effort})) is not None
        }
        return tuple(prompts) if len(set(prompts.values())) > 1 else ()

    def _greeting(self, variables: Mapping[str, Any]) -> str | None:
        try:
            return self._template.render([{"role": "user", "content": "Hello"}], None, variables)
        except InvalidRequest:
            return None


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
    if name == HARMONY or not isinstance(CALL_FORMATS[name].body, Tags):
        return replace(form, call_format=name)
    texts, tagged = {}, {}
    for tool in tools:
        schema, enforced = schemas.enforceable(tool.parameters or {}), tool.strict or options.forces_call
        texts[tool.name] = schemas.text_arguments(schema, enforced=enforced)
        if not enforced:
            tagged[tool.name] = tuple(schemas.properties(schema))
    return replace(form, call_format=name, text_arguments=texts, tagged_arguments=tagged)
