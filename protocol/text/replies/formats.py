"""How each family writes its reasoning and its tool calls: one table for the parser and the grammar.

In a pattern, white space stands for any or none, and `ID` for a call's id. Of several patterns for one place,
the first is the usual one. The rows' names travel to clients, so they never change.
"""
# ruff: noqa: RUF001

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from peerd.protocol.requests import chat

ID = "{id}"
HARMONY = "harmony"  # gpt-oss: a series of messages, each on a channel, so it has rules and no row
START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, TURN_ENDS = "<|end|>", ("<|call|>", "<|return|>")
NEXT_MESSAGE, RECIPIENT = f"{START}assistant", "to=functions."


class ThoughtFormat(NamedTuple):
    start: str
    end: str
    framing: tuple[str, ...] = ()  # before the answer, after it, and elsewhere; no part of it
    sign: str = ""  # tells the format in a template's source, where `end` would not


class Envelope(NamedTuple):
    """One JSON object holds the name and the arguments."""

    name: str = "name"
    arguments: str = "arguments"
    id: str | None = None


class Json(NamedTuple):
    """The name, then a JSON object."""


class Tags(NamedTuple):
    """The name, then each argument in tags. Strings are bare, so only the tool's schema tells their type."""

    key: str
    value: str
    end: str
    padding: str = ""  # on each side of a value
    json_value: str | None = None  # in place of `value`, where the format says what is not a string
    wrapper: tuple[str, str] | None = None  # may stand round a string


class Literals(NamedTuple):
    """The name, then arguments as in a programming language."""

    brackets: str
    assign: str
    quote: str | None = None  # a marker on each side of a string, which then has no escapes


class CallFormat(NamedTuple):
    """`opening`, then calls with `between` them, then `closing`. A call is `start`, its body and `end`."""

    body: Envelope | Json | Tags | Literals
    opening: str = ""
    start: tuple[str, ...] = ("",)
    after_name: tuple[str, ...] = ("",)
    end: str = ""
    between: str = "\n"
    closing: str = ""
    id: str = "[0-9]{1,4}"  # as a regular expression
    single: bool = False  # a turn has one call at most
    signs: tuple[str, ...] = ()  # tell the format in the prompt of a template that does not write calls

    @property
    def beginnings(self) -> list[str]:
        return [f"{self.opening} {start}" for start in self.start]

    @property
    def triggers(self) -> list[str]:
        """The markers that end the content. Llama has none."""
        return [word for beginning in self.beginnings for word in words(beginning)[:1]]


THINK = "think"
THOUGHT_FORMATS = {
    "granite": ThoughtFormat(
        chat.THINK, chat.THINK_END, ("<response>", "</response>"), "<response></response>"
    ),
    "seed": ThoughtFormat("<seed:think>", "</seed:think>"),
    "hy": ThoughtFormat("<think:opensource>", "</think:opensource>", sign="</think{}>"),
    "mistral": ThoughtFormat("[THINK]", "[/THINK]"),
    "gemma": ThoughtFormat("<|channel>thought", "<channel|>"),
    "command": ThoughtFormat(
        "<|START_THINKING|>", "<|END_THINKING|>", ("<|START_RESPONSE|>", "<|END_RESPONSE|>")
    ),
    "apriel": ThoughtFormat(
        "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", ("", "[END FINAL RESPONSE]")
    ),
    "solar": ThoughtFormat(
        "<|think|>", f"{END}<|begin|>assistant", ("<|content|>", END, "<|begin|>assistant"), "<|think|>"
    ),
    THINK: ThoughtFormat(chat.THINK, chat.THINK_END),
}


def _listed(opening: str, closing: str = "", body: Envelope | Literals | None = None) -> CallFormat:
    return CallFormat(body or Envelope(), f"{opening} [ ", between=", ", closing=f" ] {closing}")


def _deepseek(start: str, after_name: str, end: str = "") -> CallFormat:
    return CallFormat(
        Json(),
        "<｜tool▁calls▁begin｜>",
        (f"<｜tool▁call▁begin｜>{start}",),
        (after_name,),
        f"{end}<｜tool▁call▁end｜>",
        closing="<｜tool▁calls▁end｜>",
    )


def _invoked(section: str, prefix: str, value: str = '">', json_value: str | None = None) -> CallFormat:
    return CallFormat(
        Tags(f'\n<{prefix}parameter name="', value, f"</{prefix}parameter>", json_value=json_value),
        f"<{prefix}{section}>\n",
        (f'<{prefix}invoke name="',),
        ('">',),
        f"\n</{prefix}invoke>",
        closing=f"\n</{prefix}{section}>",
    )


_DSML = ("｜DSML｜", '" string="true">', '" string="false">')
_PARAMETERS = Tags("\n<parameter=", ">", "</parameter>")
MISTRAL_ID = "[a-zA-Z0-9]{9}"

# A template gets the first row that reads its calls.
CALL_FORMATS = {
    "hermes": CallFormat(Envelope(), start=(f"{chat.CALL}\n",), end=f"\n{chat.CALL_END}"),
    "mistral-list": _listed(chat.CALLS)._replace(id=MISTRAL_ID),
    "mistral-args": CallFormat(
        Json(),
        start=(chat.CALLS,),
        after_name=(chat.ARGUMENTS, f"{chat.CALL_ID}{ID}{chat.ARGUMENTS}"),
        between="",
        id=MISTRAL_ID,
    ),
    "seed": CallFormat(
        _PARAMETERS,
        start=("<seed:tool_call>\n<function=",),
        after_name=(">",),
        end="\n</function>\n</seed:tool_call>",
    ),
    "qwen-xml": CallFormat(
        _PARAMETERS._replace(padding="\n"),
        start=(f"{chat.CALL}\n<function=", "<function="),  # Qwen3-Coder often forgets the first tag
        after_name=(">",),
        end=f"\n</function>\n{chat.CALL_END}",
    ),
    "glm": CallFormat(
        Tags("\n<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"),
        start=(chat.CALL,),
        end=f"\n{chat.CALL_END}",
    ),
    "hy": CallFormat(
        Tags(
            "\n<arg_key:opensource>",
            "</arg_key:opensource>\n<arg_value:opensource>",
            "</arg_value:opensource>",
        ),
        "<tool_calls:opensource>\n",
        ("<tool_call:opensource>",),
        ("<tool_sep:opensource>",),
        "\n</tool_call:opensource>",
        closing="\n</tool_calls:opensource>",
    ),
    "minimax": _invoked("minimax:tool_call", ""),
    "deepseek-v3.2": _invoked("function_calls", *_DSML),
    "deepseek-v4": _invoked("tool_calls", *_DSML),
    "deepseek-v3.1": _deepseek("", "<｜tool▁sep｜>"),
    "deepseek-r1": _deepseek("function<｜tool▁sep｜>", "\n```json\n", "\n```"),
    "kimi": CallFormat(
        Json(),
        "<|tool_calls_section_begin|>",
        ("<|tool_call_begin|>functions.",),
        (f":{ID}<|tool_call_argument_begin|>",),
        "<|tool_call_end|>",
        closing="<|tool_calls_section_end|>",
    ),
    "solar": CallFormat(
        Json(),
        "<|tool_calls|>",
        (f"<|tool_call:begin|>{ID}<|tool_call:name|>",),
        ("<|tool_call:args|>",),
        "<|tool_call:end|>",
        id="[a-zA-Z0-9_-]{1,40}",
    ),
    "functionary": CallFormat(Json(), start=("<function=",), after_name=(">",), end="</function>"),
    "gemma": CallFormat(Literals("{}", ":", '<|"|>'), start=("<|tool_call>call:",), end="<tool_call|>"),
    "lfm": _listed("<|tool_call_start|>", "<|tool_call_end|>", Literals("()", "="))._replace(
        signs=("List of tools: <|tool_list_start|>", "List of tools: [")
    ),
    "minicpm": CallFormat(
        Tags('<param name="', '">', "</param>", wrapper=("<![CDATA[", "]]>")),
        start=('<function name="',),
        after_name=('">',),
        end="</function>",
    ),
    "granite": _listed("<|tool_call|>")._replace(signs=("<|tool_call|>",)),
    "nemotron": _listed("<TOOLCALL>", "</TOOLCALL>"),
    "apriel": _listed("<tool_calls>", "</tool_calls>")._replace(id=MISTRAL_ID),
    "command": _listed(
        "<|START_ACTION|>", "<|END_ACTION|>", Envelope("tool_name", "parameters", "tool_call_id")
    ),
    "command-plus": _listed("Action: ```json", "```", Envelope("tool_name", "parameters")),
    "gigachat": CallFormat(Envelope(), start=("<|function_call|>",), single=True),
    "llama": CallFormat(Envelope(arguments="parameters"), single=True),
}


def words(pattern: str) -> list[str]:
    return [word for word in re.split(rf"\s+|({re.escape(ID)})", pattern) if word]


def _texts(row: object) -> Iterator[str]:
    if isinstance(row, str):
        yield row
    elif isinstance(row, tuple):
        for field in row:
            yield from _texts(field)


_HARMONY_MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, *TURN_ENDS)
_EVERY_PATTERN = " ".join(
    _texts((*CALL_FORMATS.values(), *THOUGHT_FORMATS.values(), _HARMONY_MARKERS, chat.PYTHON_TAG))
)


def is_marker(token: str) -> bool:
    """Whether a tokenizer's added token spells some of a pattern."""
    return len(token) > 2 and token.split() == [token] and token in _EVERY_PATTERN


def own_markers(form: chat.ReplyForm, markers: Mapping[int, str]) -> dict[int, str]:
    """Those that this reply is parsed by. Any other may be part of a stop string."""
    calls = call_format(form)
    harmony = _HARMONY_MARKERS if form.thought_format == HARMONY else None
    tag = chat.PYTHON_TAG if calls and not calls.triggers else None
    patterns = " ".join(_texts((calls, thought_format(form), harmony, tag)))
    return {token: marker for token, marker in markers.items() if marker in patterns}


def split_at_markers(text: str, markers: Iterable[str]) -> list[str]:
    """As a tokenizer does. The markers are at the odd places."""
    present = sorted((marker for marker in markers if marker and marker in text), key=len, reverse=True)
    return re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]


def call_format(form: chat.ReplyForm) -> CallFormat | None:
    """A format that only a later release knows is read as content."""
    return CALL_FORMATS.get(form.call_format or form.dialect or "")


def thought_format(form: chat.ReplyForm) -> ThoughtFormat | None:
    return THOUGHT_FORMATS.get(form.thought_format or (THINK if form.reasoning else ""))
