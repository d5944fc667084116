"""Renders fitted messages, puts back what the template drops beside a call, and refuses any other loss."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from peerd.engine.chat.fitting import as_written
from peerd.engine.chat.template_input import shaped_tool
from peerd.engine.chat.template_traits import PROBE_TOOL, Traits
from peerd.protocol.errors import InvalidRequest
from peerd.protocol.requests.chat import THINK, THINK_END, ChatMessage, Tool
from peerd.protocol.text.replies import formats

_MARK = f"m{secrets.token_hex(8)}"  # no message has it, and no prompt keeps it
_SHIELD = f"{_MARK}s"  # inside a tag, hides it from the template


def write_prompt(
    turns: Sequence[ChatMessage], tools: Sequence[Tool], traits: Traits, variables: Mapping[str, Any]
) -> str:
    told = [tool if traits.shows_schema(tool) else _with_schema_in_words(tool) for tool in tools]
    try:
        prompt = _write(turns, told, traits, variables)
    except InvalidRequest:
        # Templates that rewrite schemas fail on some: gpt-oss's on an integer enum with a default.
        simpler = [
            each if traits.can_list(each) else replace(_with_schema_in_words(tool), parameters=None)
            for tool, each in zip(tools, told, strict=True)
        ]
        if simpler == told:
            raise
        prompt = _write(turns, simpler, traits, variables)
    if traits.quotes_messages:
        _refuse_if_any_is_dropped(turns, [PROBE_TOOL] if tools else [], traits, variables)
    return prompt


def _with_schema_in_words(tool: Tool) -> Tool:
    words = f"Its arguments follow this JSON schema: {json.dumps(tool.parameters, ensure_ascii=False)}"
    return replace(tool, description=f"{tool.description or ''} {words}".lstrip())


def _shielded(turn: ChatMessage, traits: Traits) -> ChatMessage:
    """Only an answer's opening block is reasoning, for the template to cut. Other tags are quoted text."""

    def shield(text: str) -> str:
        for tag in traits.cutting_tags:
            text = text.replace(tag, tag[: len(tag) // 2] + _SHIELD + tag[len(tag) // 2 :])
        return text

    content = shield(turn.content)
    thoughts = formats.THOUGHT_FORMATS.get(traits.thought_format or "")
    if thoughts and turn.role == "assistant" and turn.content.lstrip().startswith(thoughts.start):
        before, start, rest = turn.content.partition(thoughts.start)
        reasoning, end, answer = rest.partition(thoughts.end)
        content = before + start + shield(reasoning) + end + shield(answer) if end else content
    return replace(turn, content=content, reasoning=turn.reasoning and shield(turn.reasoning))


def _write(
    turns: Sequence[ChatMessage], tools: Sequence[Tool], traits: Traits, variables: Mapping[str, Any]
) -> str:
    shown, withheld = list(turns), {}
    asked = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    for index, turn in enumerate(turns):
        if turn.tool_calls and (text := _to_put_back(turn, traits, current=index > asked)):
            first, *others = turn.tool_calls
            marked = replace(first, name=f"{_MARK}{index}_{first.name}")
            shown[index], withheld[index] = replace(turn, content="", tool_calls=(marked, *others)), text
    key = traits.reasoning_key if any(turn.reasoning for turn in turns) else None
    listed = list(map(shaped_tool, tools)) or traits.no_tools
    messages = traits.shaped([_shielded(turn, traits) for turn in shown], key)
    prompt = traits.template.render(messages, listed, variables).replace(_SHIELD, "")
    pieces = re.split(rf"{_MARK}(\d+)_", prompt)
    texts = pieces[::2]
    for place, number in enumerate(pieces[1::2]):
        if text := withheld.pop(int(number), ""):
            texts[place] = _before_call(texts[place], text, traits.written_format or "")
    return "".join(texts)


def _to_put_back(turn: ChatMessage, traits: Traits, *, current: bool) -> str:
    """As the model wrote it. Reasoning from before the user's last message is the template's to drop."""
    content = turn.content
    if content and traits.thought_format == formats.HARMONY:
        content = f"{formats.CHANNEL}commentary{formats.MESSAGE}{content}{formats.END}{formats.NEXT_MESSAGE}"
    if current and turn.reasoning and not traits.shows_reasoning_beside_calls:
        return as_written(turn.reasoning, content, traits)
    return content if content and not traits.keeps_content_beside_calls else ""


def _before_call(prompt: str, text: str, call_format: str) -> str:
    """`prompt` ends where a call's name begins."""
    calls = formats.CALL_FORMATS.get(call_format)
    opening = calls.opening.strip() if calls else ""
    start = [*formats.words(calls.start[0]), *calls.triggers, "{"][0] if calls else f" {formats.RECIPIENT}"
    place = prompt.rfind(start.partition(formats.ID)[0])
    if place < 0:
        return prompt
    before = prompt[:place]
    if opening and before.rstrip().endswith(opening):
        before = before.rstrip().removesuffix(opening)
    # An empty pair is DeepSeek's sign that there was no reasoning.
    return before.removesuffix((THINK + THINK_END) * text.startswith(THINK)) + text + prompt[len(before) :]


def _refuse_if_any_is_dropped(
    turns: Sequence[ChatMessage], tools: Sequence[Tool], traits: Traits, variables: Mapping[str, Any]
) -> None:
    """Renders marks in place of the texts, since a template may trim or escape those.

    Whether past reasoning is shown is the template's own choice.
    """
    parts: list[str] = []

    def mark(part: str) -> str:
        parts.append(part)
        return f"{_MARK}x{len(parts) - 1}_"

    marked = [
        replace(
            turn,
            content=turn.content
            and mark(f"the message with the role {turn.role[:32]!r} and the text {turn.content[:32]!r}"),
            reasoning=turn.reasoning and "Hm",
            tool_calls=tuple(
                replace(call, arguments=json.dumps({"a": mark(f"the call of {call.name[:64]!r}")}))
                for call in turn.tool_calls
            ),
        )
        for turn in turns
    ]
    shown = set(re.findall(rf"{_MARK}x(\d+)_", _write(marked, tools, traits, variables)))
    for index, part in enumerate(parts):
        if str(index) not in shown:
            raise InvalidRequest(
                f"messages: the model's chat template would drop {part}; give it another role or place"
            )
