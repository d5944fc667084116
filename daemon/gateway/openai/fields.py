"""The fields that the endpoints share."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec

from peerd.daemon.gateway import ollama_options
from peerd.daemon.gateway.choices import ceiling
from peerd.daemon.gateway.efforts import effort_variables, switch_variables
from peerd.daemon.gateway.error_bodies import ApiError, invalid, unsupported
from peerd.daemon.gateway.reading import convert, known_fields, read_json
from peerd.protocol import limits
from peerd.protocol.requests.chat import NamedTool, Thinking, Tool
from peerd.protocol.requests.options import show
from peerd.protocol.requests.structures import flat_function

MessageContent = str | list[dict[str, Any]]
TokenLimit = Annotated[int, msgspec.Meta(ge=1)]
Choices = Annotated[int, msgspec.Meta(ge=1, le=limits.HTTP_CHOICES)]
Verbosity = Literal["low", "medium", "high"]  # no open model's template takes it, so it changes nothing
Rivals = Annotated[int, msgspec.Meta(ge=0, le=limits.TOP_LOGPROBS)]

# They label a request, or steer billing, storage and caches. None changes the answer.
_HARMLESS = frozenset(
    {
        "access_programs",
        "cache_prompt",
        "client_metadata",
        "keep_alive",
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "request_id",
        "safety_identifier",
        "service_tier",
        "storage_routing",
        "store",
        "user",
    }
)
# Fields that are not supported, with the values at which they do nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "echo": (False,),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "moderation": (),
    "skip_special_tokens": (True,),
    "think": (False,),
    "use_beam_search": (False,),
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Fields(msgspec.Struct, kw_only=True):
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    renamed: ClassVar[Mapping[str, str]] = {}  # this endpoint's names for the client's options

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: str | list[str] = []
    ignore_eos: bool = False
    stop_token_ids: list[int] = []
    min_tokens: Annotated[int, msgspec.Meta(ge=0)] = 0
    options: dict[str, Any] = {}  # Ollama's, which `read` turns into ours

    @classmethod
    def read(cls, body: bytes) -> Self:
        given = read_json(body)
        loose = {name: given.pop(name) for name in [*given] if name in _LOOSE_OPTIONS}
        known = known_fields(given, cls, _HARMLESS, _NEUTRAL | dict(cls.neutral))
        if known.get("max_tokens") == -1:  # llama.cpp's way to ask for no limit
            known["max_tokens"] = limits.PROMPT_TOKENS
        fields: Self = convert(known, cls)
        nested = ollama_options.sampling_options(fields.options)
        fields.options = _set(nested) | _set(ollama_options.sampling_options(loose, ""))
        return fields

    @classmethod
    def naming_field(cls, error: ApiError) -> ApiError:
        """The checks that all clients share begin their message with the option at fault."""
        first = re.split(r"\W", error.message, maxsplit=1)[0]
        name = cls.renamed.get(first, first)
        if error.status == 400 and error.param is None and name in cls.__struct_fields__:
            error.param = name
        return error

    def sampling_options(self, limit: int | None) -> dict[str, Any]:
        """OpenAI's fields beat Ollama's."""
        same = ("temperature", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty", "seed")
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        own = {name: getattr(self, name) for name in same} | {
            "top_p": self.top_p or None,
            "top_k": 1 if self.top_p == 0 else 0 if self.top_k == -1 else self.top_k,
            "logit_bias": self.logit_bias or None,
            "stop": [stop for stop in stops if stop],
            "ignore_eos": self.ignore_eos,
            "stop_token_ids": self.stop_token_ids,
            "min_new_tokens": self.min_tokens or None,
        }
        return self.options | _set(own | ceiling(limit))


_LOOSE_OPTIONS = ollama_options.OPTION_NAMES.difference(Fields.__struct_fields__)


def _set(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, [])}


class Function(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[dict[str, Any]]


def function_of(given: dict[str, Any], path: str) -> Tool:
    if "type" in (flat := flat_function(given)):
        raise unsupported(path, f"it is of type {show(flat['type'])}, and the model can only call functions")
    function: Function = convert(flat, Function, f"{path}.function" if "function" in given else path)
    return Tool(function.name, function.description, function.parameters, bool(function.strict))


class ChatFields(Fields, kw_only=True):
    """What the two endpoints that go through the chat template share."""

    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    top_logprobs: Rivals | None = None
    chat_template_kwargs: dict[str, Any] = {}
    think: bool | str | None = None  # Ollama's

    def tool_options(self, tools: list[Tool], choice: Any) -> dict[str, Any]:
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            allowed = convert(choice.get("allowed_tools", choice), _AllowedTools, "tool_choice")
            names = {function_of(tool, "tool_choice").name for tool in allowed.tools}
            if unknown := names - {tool.name for tool in tools}:
                raise invalid(
                    "tool_choice", f"tool_choice allows {show(min(unknown))}, which is not in tools"
                )
            tools = [msgspec.structs.replace(tool, allowed=tool.name in names) for tool in tools]
            choice = allowed.mode
        elif isinstance(choice, dict):
            choice = NamedTool(function_of(choice, "tool_choice").name)
        return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": self.parallel_tool_calls}

    def template_options(self, thinking: Thinking, effort: str | None, path: str) -> dict[str, Any]:
        if effort is not None:
            variables = effort_variables(thinking, effort, path)
        elif isinstance(self.think, str):
            variables = effort_variables(thinking, self.think, "think")
        else:
            variables = {} if self.think is None else switch_variables(thinking, on=self.think)
        return {"chat_template_kwargs": variables | self.chat_template_kwargs or None}


class Format(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


def schema_options(kind: str, schema: dict[str, Any] | None, path: str) -> dict[str, Any]:
    if kind == "json_schema" and schema is None:
        raise invalid(path, f"{path} is missing")
    if kind != "json_schema" and schema is not None:
        raise invalid(path, f"{path} is enforced only if the format's type is 'json_schema'; set that type")
    return {"json_schema": {"text": None, "json_object": {"type": "object"}, "json_schema": schema}[kind]}
