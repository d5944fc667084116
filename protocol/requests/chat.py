"""What goes into a chat, and the parts that its reply has."""

from typing import Any, Literal

import msgspec

THINK, THINK_END = "<think>", "</think>"
CALL, CALL_END = "<tool_call>", "</tool_call>"  # Qwen and Hermes
PYTHON_TAG = "<|python_tag|>"  # Llama 3
CALLS, CALL_ID, ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"  # Mistral

TOOL_NAME = "[a-zA-Z0-9_.:-]{1,128}"
NO_EFFORT = ("none", "no_think")  # as different templates have it
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

SCHEMA_TOO_COMPLEX = "the request's schema is too complex to follow any further; simplify it"

Dialect = Literal["hermes", "llama", "mistral-list", "mistral-args"]
ReasoningState = Literal["possible", "opened"]  # the template may have opened it


class SchemaTooComplex(ValueError):
    """An answer has taken its grammar beyond llguidance's limits, as it would on any peer."""


class ToolCall(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    id: str
    name: str
    arguments: str  # JSON


class Tool(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema
    strict: bool = False  # enforce the schema whenever the tool is called
    allowed: bool = True  # if not, it is still in the prompt, so that the prompt's start can be reused


class NamedTool(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str


ToolChoice = Literal["auto", "none", "required"] | NamedTool


class ChatMessage(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    role: str
    content: str
    name: str | None = None
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None


class ReplyForm(msgspec.Struct, frozen=True, omit_defaults=True):
    """How this model marks reasoning and tool calls in this reply. The default is plain text."""

    dialect: Dialect | None = None
    tools: tuple[str, ...] = ()  # those that may be called; with none, nothing is a call
    reasoning: ReasoningState | None = None  # between THINK and THINK_END
    special: dict[int, str] = {}  # its markers that are special tokens, whose text is empty
    nonce: str = ""  # makes its calls' ids unlike any other reply's
    one_call: bool = False  # a model that was not trained for tools would repeat its call for ever
    # Clients of the first release ignore these, and so get the other formats as content.
    call_format: str | None = None  # in place of `dialect`
    thought_format: str | None = None
    thought: ReasoningState | None = None  # in place of `reasoning`, in that format
    # By tool, the arguments that are written as bare strings, and the other JSON types that each may have.
    text_arguments: dict[str, dict[str, tuple[str, ...]]] = {}
    # By tool, all its arguments, where they stand in tags and no schema is enforced.
    tagged_arguments: dict[str, tuple[str, ...]] = {}

    @property
    def reasoning_state(self) -> ReasoningState | None:
        return self.thought or self.reasoning


class Thinking(msgspec.Struct, frozen=True):
    """What a chat template lets a request say about reasoning. The default has no notion of it."""

    mentioned: bool = False
    switches: tuple[str, ...] = ()  # the variables that turn it on and off
    efforts: tuple[str, ...] = ()  # the values of `reasoning_effort` that it knows, least first


class Prepared(msgspec.Struct, frozen=True):
    """A prompt as tokens, and what its reply must be."""

    ids: list[int]
    grammar: str | None = None
    form: ReplyForm = ReplyForm()


class Content(msgspec.Struct, frozen=True):
    text: str


class Reasoning(msgspec.Struct, frozen=True):
    text: str


class CallStarted(msgspec.Struct, frozen=True):
    index: int
    id: str
    name: str


class CallArguments(msgspec.Struct, frozen=True):
    index: int
    text: str


Part = Content | Reasoning | CallStarted | CallArguments
