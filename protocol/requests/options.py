"""A request's options, and the checks that a client and an entry both apply to them."""

import difflib
import math
import numbers
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

import msgspec

from peerd.protocol import limits
from peerd.protocol.errors import InvalidRequest, TooLong
from peerd.protocol.model import ADAPTER_NAME, ADAPTER_NAME_RULE, Sampling
from peerd.protocol.requests.chat import TOOL_NAME, ChatMessage, NamedTool, Tool, ToolChoice
from peerd.protocol.requests.structures import flat_function, flat_message, plain_json


class Options(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """None stands for the checkpoint's default. A later release's option is refused, never ignored."""

    max_new_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    adapter: str | None = None
    timeout: float | None = None
    speculate: bool = True
    token_ceiling: int | None = None  # like `max_new_tokens`, but it need not fit, and is not reserved
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    logprobs: int | None = None
    json_schema: dict[str, Any] | None = None
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    stop_token_ids: tuple[int, ...] = ()  # end the answer as an end token does, even with `ignore_eos`
    min_new_tokens: int | None = None  # no end token or stop token is chosen among so many first ones
    typical_p: float | None = None
    repetition_window: int | None = None  # `repetition_penalty` counts only the last so many tokens
    suffix: str | None = None  # the answer fills the gap between a text prompt and this
    prompt_logprobs: int | None = None  # of how many rivals

    @property
    def offered_tools(self) -> tuple[Tool, ...]:
        """Those that may be called. The prompt has the others too."""
        return () if self.tool_choice == "none" else tuple(tool for tool in self.tools if tool.allowed)

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def needs_grammar(self) -> bool:
        if self.json_schema is not None or len(offered := self.offered_tools) < len(self.tools):
            return True
        binding = self.forces_call or not self.parallel_tool_calls
        return any(binding or tool.strict for tool in offered)

    def sampling(self, defaults: Sampling, grammar: str | None = None, answer_start: int = 0) -> Sampling:
        given = {name: getattr(self, name, None) for name in Sampling.__struct_fields__}
        given |= {"grammar": grammar, "answer_start": answer_start}
        sampling = msgspec.structs.replace(defaults, **{k: v for k, v in given.items() if v is not None})
        if sampling.repetition_penalty == 1:  # so that a window with no effect rules out no older peer
            return msgspec.structs.replace(sampling, repetition_window=None)
        return sampling


class OptionArguments(TypedDict, total=False):
    """`Options` as callers write them."""

    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool
    adapter: str | None
    timeout: float | None
    speculate: bool
    token_ceiling: int | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    json_schema: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any] | Tool] | None
    tool_choice: str | Mapping[str, Any] | NamedTool | None
    parallel_tool_calls: bool
    chat_template_kwargs: Mapping[str, Any] | None
    stop_token_ids: Sequence[int] | None
    min_new_tokens: int | None
    typical_p: float | None
    repetition_window: int | None
    suffix: str | None
    prompt_logprobs: int | None


_NUMBERS: dict[str, tuple[type, str, Callable[[Any], bool]]] = {
    "max_new_tokens": (int, "a whole number, 0 or more", lambda n: 0 <= n < 2**63),
    "max_length": (int, "a whole number, 1 or more", lambda n: 1 <= n < 2**63),
    "top_k": (int, "a whole number, 0 (no limit) or more", lambda n: 0 <= n < 2**63),
    "seed": (int, "a whole number that fits in 64 bits", lambda n: -(2**63) <= n < 2**64),
    "temperature": (float, "a finite number, 0 (greedy) or more", lambda x: 0 <= x < math.inf),
    "top_p": (float, "a number above 0, at most 1", lambda x: 0 < x <= 1),
    "min_p": (float, "a number from 0 to 1", lambda x: 0 <= x <= 1),
    "repetition_penalty": (float, "a finite number above 0 (1 is none)", lambda x: 0 < x < math.inf),
    "token_ceiling": (int, "a whole number, 1 or more", lambda n: 1 <= n < 2**63),
    "frequency_penalty": (float, "a number from -2 to 2", lambda x: -2 <= x <= 2),
    "presence_penalty": (float, "a number from -2 to 2", lambda x: -2 <= x <= 2),
    "logit_bias": (float, "a number from -100 to 100 for each token", lambda x: -100 <= x <= 100),
    "logprobs": (int, f"a whole number, 0 to {limits.TOP_LOGPROBS}", lambda n: 0 <= n <= limits.TOP_LOGPROBS),
    "timeout": (float, "a finite number of seconds above 0", lambda x: 0 < x < math.inf),
}
_NUMBERS |= {
    "min_new_tokens": _NUMBERS["max_new_tokens"],
    "typical_p": _NUMBERS["top_p"],
    "repetition_window": (int, "a whole number, 0 (no penalty) or more", lambda n: 0 <= n < 2**63),
    "prompt_logprobs": _NUMBERS["logprobs"],
}


_STRUCTURES: dict[str, Any] = {
    "json_schema": dict[str, Any],
    "tools": tuple[Tool, ...],
    "tool_choice": ToolChoice,
    "chat_template_kwargs": dict[str, Any],
}


def show(value: object) -> str:
    """A short form of any value, for a message."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print a number of thousands of digits
        return "a number of that size"


def _refusal(name: str, expected: str, value: object) -> InvalidRequest:
    return InvalidRequest(f"{name} must be {expected}, not {show(value)}")


def check_number(name: str, value: Any) -> Any:
    kind, expected, in_range = _NUMBERS[name]
    if isinstance(value, numbers.Integral if kind is int else numbers.Real) and not isinstance(value, bool):
        try:
            if in_range(kind(value)):
                return kind(value)
        except OverflowError:
            pass
    raise _refusal(name, expected, value)


def check_text(name: str, text: Any) -> int:
    """Returns its size in bytes."""
    if not isinstance(text, str):
        raise _refusal(name, "text", text)
    try:
        return len(text.encode())
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"{name} is not valid Unicode at character {error.start}; send UTF-8") from None


def _check_stops(value: Any) -> tuple[str, ...]:
    stops = (value,) if isinstance(value, str) else value
    if not isinstance(stops, list | tuple):
        raise _refusal("stop", "text or a list of texts", value)
    if len(stops) > limits.STOP_STRINGS:
        raise InvalidRequest(f"stop has {len(stops)} strings; the limit is {limits.STOP_STRINGS}")
    for stop in stops:
        check_text("stop", stop)
        if not 0 < len(stop) <= limits.STOP_CHARACTERS:
            raise _refusal("stop", f"1 to {limits.STOP_CHARACTERS} characters long", stop)
    return tuple(stops)


def _check_stop_tokens(value: Any) -> tuple[int, ...]:
    if isinstance(value, list | tuple) and len(value) > limits.STOP_TOKENS:
        raise InvalidRequest(f"stop_token_ids has {len(value)} ids; the limit is {limits.STOP_TOKENS}")
    if not isinstance(value, list | tuple) or not all(map(_is_token_id, value)):
        raise _refusal("stop_token_ids", "a list of token ids", value)
    return tuple(map(int, value))


def _check_biases(value: Any) -> dict[int, float]:
    if isinstance(value, Mapping) and len(value) > limits.BIASED_TOKENS:
        raise InvalidRequest(f"logit_bias has {len(value)} tokens; the limit is {limits.BIASED_TOKENS}")
    if not isinstance(value, Mapping) or not all(map(_is_token_id, value)):
        raise _refusal("logit_bias", "a map from token ids to numbers", value)
    return {int(token): check_number("logit_bias", bias) for token, bias in value.items()}


def _is_token_id(token: Any) -> bool:
    return isinstance(token, numbers.Integral) and not isinstance(token, bool) and 0 <= int(token) < 2**31


def _check_structure(name: str, value: Any) -> Any:
    value = plain_json(name, value)
    if name == "tools" and isinstance(value, list):
        value = [flat_function(tool) for tool in value]
    elif name == "tool_choice":
        value = flat_function(value)
    try:
        return msgspec.convert(value, _STRUCTURES[name])
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"{name} is malformed: {error}") from None


def _check_tools(options: Options) -> None:
    names = [tool.name for tool in options.tools]
    if len(names) > limits.TOOLS:
        raise InvalidRequest(f"tools has {len(names)} entries; the limit is {limits.TOOLS}")
    for name in names:
        if not re.fullmatch(TOOL_NAME, name):
            raise _refusal("tools: a name", "1 to 128 letters, digits or any of _ . : -", name)
        if names.count(name) > 1:
            raise InvalidRequest(f"tools has two named {name}; give each its own name")
    offered = [tool.name for tool in options.offered_tools]
    if isinstance(choice := options.tool_choice, NamedTool) and choice.name not in offered:
        raise InvalidRequest(f"tool_choice names {show(choice.name)}, which is not among the tools to call")
    if options.forces_call and not offered:
        raise InvalidRequest("tool_choice is 'required', but there are no tools to call; give some")


def check_options(given: Mapping[str, Any]) -> Options:
    checked: dict[str, Any] = {}
    for name, value in given.items():
        if name not in Options.__struct_fields__:
            nearest = difflib.get_close_matches(name, Options.__struct_fields__, n=1, cutoff=0)[0]
            raise InvalidRequest(f"there is no option {name!r}; the nearest is {nearest!r}")
        if value is None:
            continue
        if name == "logit_bias":
            value = _check_biases(value)
        elif name in _STRUCTURES:
            value = _check_structure(name, value)
        elif name in _NUMBERS:
            value = check_number(name, value)
        elif name == "stop":
            value = _check_stops(value)
        elif name == "stop_token_ids":
            value = _check_stop_tokens(value)
        elif name == "suffix":
            _check_size(name, check_text(name, value), limits.PROMPT_BYTES, "bytes")
        elif name == "adapter":
            if not (isinstance(value, str) and re.match(ADAPTER_NAME, value)):
                raise _refusal(name, ADAPTER_NAME_RULE, value)
        elif not isinstance(value, bool):
            raise _refusal(name, "true or false", value)
        checked[name] = value
    options = Options(**checked)
    _check_tools(options)
    return options


def _check_size(name: str, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise TooLong(f"{name} has {size:,} {unit}, and one request may carry {limit:,}; shorten it")


def check_prompt(prompt: Any, suffix: str | None = None) -> str | list[int]:
    if suffix and prompt == "":  # the gap is at the start of a file
        return ""
    if hasattr(prompt, "tolist"):
        prompt = prompt.tolist()
    if not isinstance(prompt, str | list | tuple):
        raise _refusal("prompt", "text or a list of token ids", prompt)
    if not prompt:
        raise InvalidRequest("prompt is empty; give some text or token ids")
    if isinstance(prompt, str):
        _check_size("prompt", check_text("prompt", prompt), limits.PROMPT_BYTES, "bytes")
        return prompt
    _check_size("prompt", len(prompt), limits.PROMPT_TOKENS, "tokens")
    if set(map(type, prompt)) == {int} and 0 <= min(prompt) <= max(prompt) < 2**31:
        return list(prompt)  # the usual case, ten times as fast
    for token in prompt:
        if not _is_token_id(token):
            hint = "; pass a chat as messages=" if isinstance(token, Mapping) else ""
            raise InvalidRequest(f"prompt holds {show(token)}, which is not a token id{hint}")
    return [int(token) for token in prompt]


def check_messages(messages: Any) -> list[ChatMessage]:
    if isinstance(messages, list | tuple):
        _check_size("messages", len(messages), limits.CHAT_MESSAGES, "entries")
        messages = [flat_message(message) for message in messages]
    try:
        checked = msgspec.convert(messages, list[ChatMessage])
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidRequest(f"messages must be a list of {{'role': …, 'content': …}}: {error}") from None
    if not checked:
        raise InvalidRequest("messages is empty; give at least one")
    size = sum(check_text("messages", text) for message in checked for text in _texts_of(message))
    _check_size("messages", size, limits.PROMPT_BYTES, "bytes")
    return checked


def _texts_of(message: ChatMessage) -> list[str]:
    optional = (message.name, message.reasoning, message.tool_call_id)
    calls = (text for call in message.tool_calls for text in (call.id, call.name, call.arguments))
    return [message.role, message.content, *filter(None, optional), *calls]


def check_vocabulary(name: str, ids: Sequence[int], vocabulary: int) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocabulary:
        token = next(token for token in ids if not 0 <= token < vocabulary)
        raise InvalidRequest(f"{name} holds token id {token}; this model's ids are 0 to {vocabulary - 1}")
