"""Each kind of item in a response's output: its shape, and the events that fill it."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar, NamedTuple

import msgspec

from peerd.daemon.gateway.answering import Json
from peerd.daemon.gateway.choices import arguments_of
from peerd.daemon.gateway.openai.response_items import pack_reasoning
from peerd.daemon.gateway.openai.response_tools import Offer, custom_input
from peerd.protocol.requests.chat import CallStarted, ChatMessage, Part, Reasoning, Tool, ToolCall

Events = Iterable[tuple[str, Json]]


class Wishes(NamedTuple):
    """What a request says about the shape of its output."""

    offers: Mapping[str, Offer]  # by the names that the model knows
    summary: bool
    packed_reasoning: bool


class Output(ABC):
    prefix: ClassVar[str]

    def __init__(self, index: int) -> None:
        self.index, self.id = index, f"{self.prefix}_{secrets.token_hex(12)}"
        self.status = "in_progress"
        self.logprobs: list[msgspec.Raw] = []
        self._pieces: list[str] = []
        self._place: Json = {"item_id": self.id, "output_index": index}

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def describe(self) -> Json:
        return {"id": self.id, "status": self.status} | self._fields()

    def opened(self) -> Events:
        return ()

    def fill(self, text: str, scores: list[msgspec.Raw]) -> Events:
        self._pieces.append(text)
        self.logprobs += scores
        return self._grown(text, scores)

    def closed(self) -> Events:
        return ()

    @abstractmethod
    def message(self) -> ChatMessage: ...

    @abstractmethod
    def _fields(self) -> Json: ...

    def _grown(self, text: str, scores: list[msgspec.Raw]) -> Events:
        return ()

    def _in_content(self, **fields: object) -> Json:
        return self._place | {"content_index": 0} | fields

    def _once_closed(self, part: Json) -> list[Json]:
        return [] if self.status == "in_progress" else [part]


class _Message(Output):
    prefix = "msg"

    def opened(self) -> Events:
        yield "content_part.added", self._in_content(part=self._part())

    def closed(self) -> Events:
        yield "output_text.done", self._in_content(text=self.text, logprobs=self.logprobs)
        yield "content_part.done", self._in_content(part=self._part())

    def message(self) -> ChatMessage:
        return ChatMessage("assistant", self.text)

    def _fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": self._once_closed(self._part())}

    def _grown(self, text: str, scores: list[msgspec.Raw]) -> Events:
        yield "output_text.delta", self._in_content(delta=text, logprobs=scores)

    def _part(self) -> Json:
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": list(self.logprobs)}


class _Reasoning(Output):
    """Its summary is the whole text, since many clients show nothing else."""

    prefix = "rs"

    def __init__(self, index: int, wishes: Wishes) -> None:
        super().__init__(index)
        self._summarised, self._packed = wishes.summary, wishes.packed_reasoning
        self._summary = self._place | {"summary_index": 0}

    def opened(self) -> Events:
        yield "content_part.added", self._in_content(part=self._part("reasoning_text"))
        if self._summarised:
            yield "reasoning_summary_part.added", self._summary | {"part": self._part("summary_text")}

    def closed(self) -> Events:
        if self._summarised:
            yield "reasoning_summary_text.done", self._summary | {"text": self.text}
            yield "reasoning_summary_part.done", self._summary | {"part": self._part("summary_text")}
        yield "reasoning_text.done", self._in_content(text=self.text)
        yield "content_part.done", self._in_content(part=self._part("reasoning_text"))

    def message(self) -> ChatMessage:
        return ChatMessage("assistant", "", reasoning=self.text or None)

    def _fields(self) -> Json:
        return {
            "type": "reasoning",
            "summary": self._once_closed(self._part("summary_text")) if self._summarised else [],
            "content": self._once_closed(self._part("reasoning_text")),
        } | ({"encrypted_content": pack_reasoning(self.text)} if self._packed else {})

    def _grown(self, text: str, scores: list[msgspec.Raw]) -> Events:
        yield "reasoning_text.delta", self._in_content(delta=text)
        if self._summarised:
            yield "reasoning_summary_text.delta", self._summary | {"delta": text}

    def _part(self, kind: str) -> Json:
        return {"type": kind, "text": self.text}


class _Call(Output):
    def __init__(self, index: int, call: CallStarted, offer: Offer) -> None:
        super().__init__(index)
        self._call = call
        namespace = {"namespace": offer.namespace} if offer.namespace else {}
        self._names = {"call_id": call.id, "name": offer.name} | namespace

    def message(self) -> ChatMessage:
        call = ToolCall(self._call.id, self._call.name, self.text or "{}")
        return ChatMessage("assistant", "", tool_calls=(call,))


class _FunctionCall(_Call):
    prefix = "fc"

    def closed(self) -> Events:
        yield (
            "function_call_arguments.done",
            self._place | {"name": self._names["name"], "arguments": self.text},
        )

    def _fields(self) -> Json:
        return {"type": "function_call", "arguments": self.text} | self._names

    def _grown(self, text: str, scores: list[msgspec.Raw]) -> Events:
        yield "function_call_arguments.delta", self._place | {"delta": text}


class _CustomCall(_Call):
    """Its input comes in one piece, since only the whole arguments show which text is meant."""

    prefix = "ctc"

    def closed(self) -> Events:
        text = custom_input(self.text)
        yield "custom_tool_call_input.delta", self._place | {"delta": text}
        yield "custom_tool_call_input.done", self._place | {"input": text}

    def _fields(self) -> Json:
        return {"type": "custom_tool_call", "input": custom_input(self.text)} | self._names


class _SearchCall(_Call):
    prefix = "tsc"

    def _fields(self) -> Json:
        call = {"call_id": self._call.id, "arguments": arguments_of(self.text)}
        return {"type": "tool_search_call", "execution": "client"} | call


_CALLS: dict[str, type[_Call]] = {
    "function": _FunctionCall,
    "custom": _CustomCall,
    "tool_search": _SearchCall,
}


def output_for(part: Part, index: int, wishes: Wishes) -> Output:
    """The item that `part` opens."""
    if isinstance(part, CallStarted):
        offer = wishes.offers.get(part.name) or Offer(Tool(part.name), part.name)
        return _CALLS[offer.kind](index, part, offer)
    return _Reasoning(index, wishes) if isinstance(part, Reasoning) else _Message(index)
