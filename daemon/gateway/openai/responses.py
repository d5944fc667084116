"""A request to `/v1/responses`."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from peerd.daemon.gateway.answering import Json
from peerd.daemon.gateway.choices import plan_calls
from peerd.daemon.gateway.error_bodies import unsupported
from peerd.daemon.gateway.openai.fields import ChatFields, Format, TokenLimit, Verbosity, schema_options
from peerd.daemon.gateway.openai.response_events import ResponseReply
from peerd.daemon.gateway.openai.response_items import Item, chat_of, read_item
from peerd.daemon.gateway.openai.response_output import Wishes
from peerd.daemon.gateway.openai.response_store import ResponseStore
from peerd.daemon.gateway.openai.response_tools import Offer, read_choice, read_offers
from peerd.daemon.gateway.service import Exchange
from peerd.protocol import limits
from peerd.protocol.requests.chat import ChatMessage, Thinking

_REPEATED = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id"),
    *("store", "temperature", "tool_choice", "top_logprobs", "top_p"),
)


class _Text(msgspec.Struct, forbid_unknown_fields=True):
    format: Format | None = None
    verbosity: Verbosity | None = None


class _Effort(msgspec.Struct, forbid_unknown_fields=True):
    effort: str | None = None
    mode: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    summary: str | None = None
    generate_summary: str | None = None


class ResponseRequest(ChatFields, kw_only=True):
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "background": (False,),
        "background_options": (),
        "context_management": ([],),
        "truncation": ("disabled",),
    }
    renamed: ClassVar[Mapping[str, str]] = {"json_schema": "text", "messages": "input"}

    input: str | Annotated[list[dict[str, Any]], msgspec.Meta(max_length=limits.CHAT_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: TokenLimit | None = None
    max_tool_calls: int | None = None  # counts only hosted tools, and there are none
    include: tuple[str, ...] = ()
    text: _Text = msgspec.field(default_factory=_Text)
    reasoning: _Effort = msgspec.field(default_factory=_Effort)
    metadata: dict[str, Any] | None = None
    store: bool = True
    previous_response_id: str | None = None
    conversation: Any = None
    prompt: Any = None

    def exchange(
        self, model: str, selection: dict[str, Any], thinking: Thinking, store: ResponseStore
    ) -> Exchange:
        for name in ("conversation", "prompt"):
            if getattr(self, name):
                raise unsupported(
                    name, "only responses are stored. Use previous_response_id, or send it as input"
                )
        if self.reasoning.mode not in (None, "standard"):
            raise unsupported("reasoning.mode", "it can only be 'standard'")
        given = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        read = [read_item(item, f"input[{index}]") for index, item in enumerate(given)]
        items = store.conversation(self.previous_response_id, read)
        offers = self._offers(items)
        messages = [ChatMessage("system", self.instructions)] if self.instructions else []
        messages += chat_of(items, earlier_reasoning=self.reasoning.context != "current_turn")
        calls = plan_calls(self._options(items, offers, thinking) | selection, 1, messages=messages)
        wishes = Wishes(
            {offer.function.name: offer for offer in offers},
            summary=(self.reasoning.summary or self.reasoning.generate_summary) not in (None, "none"),
            packed_reasoning="reasoning.encrypted_content" in self.include,
        )
        keep = partial(store.keep, items) if self.store else None
        return Exchange(calls, ResponseReply(self._repeated(model), wishes, keep), self.stream)

    def _offers(self, items: list[Item]) -> list[Offer]:
        """An item may bring tools, which replace earlier ones of their names."""
        brought = {offer.function.name: offer for item in items for offer in item.offers}
        offers = [brought.pop(offer.function.name, offer) for offer in read_offers(self.tools, "tools")]
        if self.tool_choice == "required" and self.tools and not (offers or brought):
            raise unsupported("tool_choice", "it demands a hosted tool, and there are none. Offer a function")
        return [*offers, *brought.values()]

    def _options(self, items: list[Item], offers: list[Offer], thinking: Thinking) -> dict[str, Any]:
        form = self.text.format or Format("text")
        effort = next((item.effort for item in reversed(items) if item.effort), self.reasoning.effort)
        scores = self.top_logprobs or "message.output_text.logprobs" in self.include
        return (
            self.sampling_options(self.max_output_tokens)
            | self.tool_options([offer.function for offer in offers], read_choice(self.tool_choice))
            | self.template_options(thinking, effort, "reasoning.effort")
            | schema_options(form.type, form.schema, "text.format.schema")
            | {"logprobs": (self.top_logprobs or 0) if scores else None}
        )

    def _repeated(self, model: str) -> Json:
        form = self.text.format or Format("text")
        if form.type == "json_schema":
            form = msgspec.structs.replace(form, name=form.name or "response")
        usual = {"parameters": None, "strict": False}
        return {name: getattr(self, name) for name in _REPEATED} | {
            "model": model,
            "tools": [usual | tool if tool.get("type") == "function" else tool for tool in self.tools],
            "text": {"format": form},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
        }
