"""Merges, splits and rewrites messages where a template would otherwise refuse or drop them.

What becomes of a message never depends on later turns, so that each prompt extends the last.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec.structs import replace

from peerd.engine.chat.calls_as_text import write_calls, write_result
from peerd.engine.chat.template_traits import Traits
from peerd.protocol.requests.chat import ChatMessage, ToolCall
from peerd.protocol.text.replies import formats
from peerd.protocol.text.replies.formats import CallFormat

Chat = Sequence[ChatMessage]


def fit(
    messages: Chat, traits: Traits, text_format: CallFormat | None, description: str
) -> list[ChatMessage]:
    """Calls become text in `text_format`, if there is one. `description` joins the system message."""
    turns = _with_results_matched([_fit_one(message, traits) for message in messages], traits.written_format)
    if text_format:
        turns = [_with_calls_as_text(turn, text_format) for turn in turns]
    elif any(len(turn.tool_calls) > 1 for turn in turns) and not traits.takes_several_calls:
        turns = list(_one_call_a_turn(turns))
    if traits.written_format == "llama" and not traits.keeps_content_beside_calls:
        turns = list(_content_apart(turns))
    if any(turn.role == "tool" for turn in turns) and not (
        traits.takes_results and (traits.call_format or not text_format)
    ):
        turns = list(_results_as_text(turns))
    turns = _with_system_placed(turns, traits, description)
    first = next((index for index, turn in enumerate(turns) if turn.role != "system"), 0)
    if turns[first].role == "assistant" and not traits.takes_assistant_first:
        turns.insert(first, ChatMessage("user", ""))
    return _merged(turns, traits)


def _fit_one(message: ChatMessage, traits: Traits) -> ChatMessage:
    if message.role == "developer":
        return replace(message, role="system")
    if message.role == "user" and message.name and not traits.shows_names:
        return replace(message, content=f"{message.name}: {message.content}", name=None)
    if not message.reasoning:
        return message
    if message.role != "assistant":
        return replace(message, content=_joined(message.reasoning, message.content), reasoning=None)
    has_place = traits.reasoning_key or traits.thought_format == formats.HARMONY
    if has_place or (message.tool_calls and traits.written_format and traits.thought_format):
        return message
    return replace(message, content=as_written(message.reasoning, message.content, traits), reasoning=None)


def as_written(reasoning: str, content: str, traits: Traits) -> str:
    """Both in one text, as near as can be to how the model writes them."""
    if traits.thought_format == formats.HARMONY:
        analysis = f"{formats.CHANNEL}analysis{formats.MESSAGE}{reasoning}{formats.END}"
        return analysis + formats.NEXT_MESSAGE + content
    if not (thoughts := formats.THOUGHT_FORMATS.get(traits.thought_format or "")):
        return _joined(reasoning, content)
    gap = "\n" * any(thoughts.start + newline in traits.template.source for newline in ("\n", r"\n"))
    return f"{thoughts.start}{gap}{reasoning}{gap}{thoughts.end}{gap * 2}{content}"


def _with_results_matched(messages: Chat, call_format: str | None) -> list[ChatMessage]:
    """Templates know a result's call by its place, its name, or an id in the format's own style."""
    turns: list[ChatMessage] = []
    made: dict[str, tuple[int, ToolCall]] = {}
    count = 0
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            found = [(made.get(result.tool_call_id or ""), result) for result in run]
            for known, result in sorted(found, key=lambda pair: pair[0][0] if pair[0] else count):
                call = known[1] if known else None
                given = result.tool_call_id and _call_id(result.tool_call_id, "", count, call_format)
                name = result.name or (call.name if call else None)
                turns.append(replace(result, name=name, tool_call_id=call.id if call else given))
            continue
        for message in run:
            calls = []
            for call in message.tool_calls:
                calls.append(replace(call, id=_call_id(call.id, call.name, count, call_format)))
                made[call.id] = count, calls[-1]
                count += 1
            turns.append(replace(message, tool_calls=tuple(calls)))
    return turns


def _call_id(given: str, name: str, count: int, call_format: str | None) -> str:
    if call_format == "kimi" and name:
        return f"functions.{name}:{count}"
    row = formats.CALL_FORMATS.get(call_format or "")
    if row and row.id == formats.MISTRAL_ID and not re.fullmatch(formats.MISTRAL_ID, given):
        return hashlib.sha256(given.encode()).hexdigest()[:9]
    return given


def _with_calls_as_text(message: ChatMessage, calls: CallFormat) -> ChatMessage:
    if not message.tool_calls:
        return message
    content = "\n".join(filter(None, [message.content, write_calls(message.tool_calls, calls)]))
    return replace(message, content=content, tool_calls=())


def _one_call_a_turn(messages: Chat) -> Iterator[ChatMessage]:
    """Each further call waits until the result before its own has been given."""
    waiting: list[ToolCall] = []
    answered = False
    for message in [*messages, None]:
        is_result = message is not None and message.role == "tool"
        ids = [call.id for call in waiting] if is_result else []
        if message and is_result:
            due = ids.index(message.tool_call_id) + 1 if message.tool_call_id in ids else int(answered)
        else:
            due = len(waiting)
        yield from (ChatMessage("assistant", "", tool_calls=(call,)) for call in waiting[:due])
        waiting, answered = waiting[due:], is_result
        if message:
            yield replace(message, tool_calls=message.tool_calls[:1])
            waiting += message.tool_calls[1:]


def _content_apart(messages: Chat) -> Iterator[ChatMessage]:
    """Text before a bare call would teach the model to write calls that are read as content."""
    for message in messages:
        if message.content and message.tool_calls:
            yield replace(message, tool_calls=())
            yield ChatMessage("assistant", "", tool_calls=message.tool_calls)
        else:
            yield message


def _results_as_text(messages: Chat) -> Iterator[ChatMessage]:
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            yield ChatMessage("user", "\n".join(write_result(message.content) for message in run))
        else:
            yield from run


def _with_system_placed(messages: Chat, traits: Traits, description: str) -> list[ChatMessage]:
    """A system message that the template has no place for is the user's."""
    count = next((index for index, turn in enumerate(messages) if turn.role != "system"), len(messages))
    opening, rest = list(messages[:count]), messages[count:]
    if description:
        last = opening.pop() if opening else ChatMessage("system", "")
        opening.append(replace(last, content=_joined(last.content, description)))
    if opening and not traits.takes_system:
        opening = [replace(turn, role="user") for turn in opening]
    return opening + [
        replace(turn, role="user") if turn.role == "system" and not traits.takes_later_system else turn
        for turn in rest
    ]


def _merged(messages: Chat, traits: Traits) -> list[ChatMessage]:
    runs: list[list[ChatMessage]] = []
    for message in messages:
        if runs and _must_join(runs[-1][0].role, runs[-1][-1], message, traits):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [
        replace(
            run[0],
            content=_joined(*(turn.content for turn in run)),
            reasoning=_joined(*(turn.reasoning for turn in run)) or None,
            tool_calls=run[-1].tool_calls,
        )
        for run in runs
    ]


def _must_join(role: str, last: ChatMessage, message: ChatMessage, traits: Traits) -> bool:
    if role == "tool":
        return message.role == "user" and not traits.takes_user_after_result
    if role != message.role or last.tool_calls or role not in ("system", "user", "assistant"):
        return False
    return role not in traits.repeatable_roles


def _joined(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))
