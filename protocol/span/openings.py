"""Whether a span could run the leg that it is asked to open."""

from peerd.protocol.membership.records import SpanInfo
from peerd.protocol.model import ModelInfo
from peerd.protocol.wire.messages import Follow, OpenLeg


def objection_to(opening: OpenLeg, span: SpanInfo, model: ModelInfo) -> str | None:
    if reason := _misfit(opening, span, model):
        return reason
    if opening.next is None and opening.blocks.end != model.blocks:
        return "the route does not end at the last block"
    if opening.backward and opening.sampling.grammar is not None:
        return "a backward pass follows no grammar"
    if opening.backward and not (span.backward and sum(opening.backward) <= opening.reserve):
        return "it cannot run that backward pass"
    return None


def objection_to_following(order: Follow, span: SpanInfo, model: ModelInfo) -> str | None:
    if bool(order.source and order.source.contact) != bool(order.blocks.start):
        return "a spare has a source unless it begins the model"
    return _misfit(order, span, model)


def _misfit(opening: OpenLeg | Follow, span: SpanInfo, model: ModelInfo) -> str | None:
    if opening.model != model.manifest.digest:
        return f"it serves {model.manifest}, not model {opening.model[:12]!r}"
    if not span.blocks.covers(opening.blocks):
        return f"it holds blocks {span.blocks}, not {opening.blocks}"
    if opening.adapter and all(adapter.digest != opening.adapter for adapter in span.adapters):
        return f"it has no adapter {opening.adapter[:12]}"
    if not len(opening.tokens) <= opening.reserve <= span.max_length:
        return f"{opening.reserve} tokens is under the prompt or over its limit of {span.max_length}"
    return None
