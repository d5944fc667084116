"""Reads a request's JSON, and the fields that the endpoints share."""

import difflib
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec

from peerd.daemon.gateway.error_bodies import ApiError, invalid, unsupported
from peerd.protocol import limits
from peerd.protocol.requests.chat import NamedTool, Thinking, Tool
from peerd.protocol.requests.options import show
from peerd.protocol.requests.structures import flat_function

MessageContent = str | list[dict[str, Any]]
TokenLimit = Annotated[int, msgspec.Meta(ge=1)]
Choices = Annotated[int, msgspec.Meta(ge=1, le=limits.HTTP_CHOICES)]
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
    "min_tokens": (0,),
    "moderation": (),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "use_beam_search": (False,),
}
_UNKNOWN_HINT = "this endpoint knows no such field. Leave it out"
_NEUTRAL_HINT = "it would change the answer, and this server cannot honour it. Leave it out"


def _has_too_many_parts(body: bytes) -> bool:
    """Decoding holds the GIL, and each object, array or string costs many times its text."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if (strings := unescaped.count(b'"') // 2) > limits.HTTP_JSON_PARTS:
        return True
    outside = b"".join(unescaped.split(b'"')[::2])
    return strings + outside.count(b"[") + outside.count(b"{") > limits.HTTP_JSON_PARTS


def read_json(body: bytes) -> dict[str, Any]:
    if _has_too_many_parts(body):
        parts = f"{limits.HTTP_JSON_PARTS:,} objects, arrays and strings"
        raise invalid(None, f"the body has more than {parts}; shorten it")
    too_deep = invalid(None, f"the body is nested more than {limits.HTTP_JSON_DEPTH} levels deep; flatten it")
    try:
        document = msgspec.json.decode(body)
    except RecursionError:
        raise too_deep from None
    except (msgspec.MsgspecError, ValueError) as error:
        raise invalid(None, f"the body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise invalid(None, "the body must be a JSON object")
    level: list[Any] = [document]
    for _ in range(limits.HTTP_JSON_DEPTH):
        values = [v for each in level for v in (each.values() if isinstance(each, dict) else each)]
        if any(type(value) is int and not -(2**63) <= value < 2**64 for value in values):
            raise invalid(None, "the body holds a whole number that does not fit in 64 bits")
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return document
    raise too_deep


def convert(value: Any, kind: Any, path: str = "") -> Any:
    """`path` says where the value stands in the request."""
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        what, _, where = str(error).partition(" - at `")
        param = (path + where.partition("$")[2].rstrip("`")).lstrip(".")
        if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", what, re.DOTALL):
            raise unsupported(f"{param}.{unknown[1][:100]}", _UNKNOWN_HINT) from None
        missing = re.fullmatch(r"Object missing required field `(\w+)`", what)
        if missing:
            param = f"{param}.{missing[1]}".lstrip(".")
        raise invalid(param or None, f"{param} is missing" if missing else f"{param}: {what[:200]}") from None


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

    @classmethod
    def read(cls, body: bytes) -> Self:
        neutral, known = _NEUTRAL | dict(cls.neutral), {}
        for name, value in read_json(body).items():
            if name in cls.__struct_fields__:
                if value is not None:
                    known[name] = value
            elif value is None or name in _HARMLESS or value in neutral.get(name, ()):
                continue
            elif name in neutral:
                raise unsupported(name, _NEUTRAL_HINT)
            elif near := difflib.get_close_matches(name[:100], cls.__struct_fields__, n=1, cutoff=0.85):
                raise unsupported(name[:100], f"{_UNKNOWN_HINT}, or write {near[0]} if you meant that")
            else:
                raise unsupported(name[:100], _UNKNOWN_HINT)
        if known.get("max_tokens") == -1:  # llama.cpp's way to ask for no limit
            known["max_tokens"] = limits.PROMPT_TOKENS
        fields: Self = convert(known, cls)
        return fields

    @classmethod
    def naming_field(cls, error: ApiError) -> ApiError:
        """The checks that all clients share begin their message with the option at fault."""
        first = re.split(r"\W", error.message, maxsplit=1)[0]
        name = cls.renamed.get(first, first)
        if error.status == 400 and error.param is None and name in cls.__struct_fields__:
            error.param = name
        return error

    def sampling_options(self) -> dict[str, Any]:
        same = ("temperature", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty", "seed")
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return {name: getattr(self, name) for name in same} | {
            "top_p": self.top_p or None,
            "top_k": 1 if self.top_p == 0 else 0 if self.top_k == -1 else self.top_k,
            "logit_bias": self.logit_bias or None,
            "stop": [stop for stop in stops if stop],
            "ignore_eos": self.ignore_eos,
        }


def ceiling(limit: int | None) -> dict[str, Any]:
    return {"token_ceiling": limit and min(limit, limits.PROMPT_TOKENS)}


class Function(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[dict[str, Any]]


def _function(given: dict[str, Any], path: str) -> Tool:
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

    def tool_options(self) -> dict[str, Any]:
        tools = [_function(tool, f"tools[{index}]") for index, tool in enumerate(self.tools)]
        choice: Any = self.tool_choice
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            allowed = convert(choice.get("allowed_tools", choice), _AllowedTools, "tool_choice")
            names = {_function(tool, "tool_choice").name for tool in allowed.tools}
            if unknown := names - {tool.name for tool in tools}:
                raise invalid(
                    "tool_choice", f"tool_choice allows {show(min(unknown))}, which is not in tools"
                )
            tools, choice = [tool for tool in tools if tool.name in names], allowed.mode
        elif isinstance(choice, dict):
            choice = NamedTool(_function(choice, "tool_choice").name)
        return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": self.parallel_tool_calls}

    def template_options(self, thinking: Thinking, effort: str | None, path: str) -> dict[str, Any]:
        variables = {} if effort is None else _effort_variables(thinking, effort, path)
        return {"chat_template_kwargs": variables | self.chat_template_kwargs or None}


def _effort_variables(thinking: Thinking, effort: str, path: str) -> dict[str, Any]:
    variables: dict[str, Any] = dict.fromkeys(thinking.switches, effort != "none")
    if thinking.takes_effort:
        return variables | {"reasoning_effort": effort}
    if thinking.switches and effort not in ("none", "medium"):
        raise unsupported(path, "this model's thinking can only be on ('medium') or off ('none')")
    if thinking.mentioned and not thinking.switches and effort != "medium":
        raise unsupported(path, "this model's thinking can only be left as it is ('medium')")
    return variables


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
