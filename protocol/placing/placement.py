"""How one peer's blocks and cache share its memory."""

from humanfriendly import format_size

from peerd.protocol.errors import DoesNotFit, SetupError
from peerd.protocol.membership.records import DeviceOffer, Offer
from peerd.protocol.model import Blocks, Footprint

# Unless told the cache's size, a peer leaves room for the first and takes up to the second.
LEAST_CACHE_TOKENS = 2048
_USUAL_CACHE_TOKENS = 16384
# The contexts that placement aims for, best first.
LONG_CONTEXT = 8192
CONTEXTS = (LONG_CONTEXT, 4096, LEAST_CACHE_TOKENS)


def spans_in(blocks: Blocks, offer: Offer) -> dict[int, Blocks]:
    """A span for some of the rooms, by index. They fill in order, leaving cache for the longest context.

    If the blocks do not fit, the last room gets all that is left, for `cache_budget` to judge.
    """
    for tokens in CONTEXTS:
        spans, rest = {}, blocks
        for index, device in enumerate(offer.devices):
            if span := _leading(rest, device, offer.cache, min(tokens, offer.max_length)):
                spans[index], rest = span, Blocks(span.end, rest.end)
        if not rest.count:
            return spans
    last = len(offer.devices) - 1
    return spans | {last: Blocks(spans.get(last, rest).start, rest.end)}


def _leading(wanted: Blocks, device: DeviceOffer, cache: int | None, tokens: int) -> Blocks | None:
    for end in range(wanted.end, wanted.start, -1):
        blocks, sizes = Blocks(wanted.start, end), device.footprint
        if sizes.weights(blocks) + (cache or sizes.cache.size(blocks.count, tokens)) <= device.memory:
            return blocks
    return None


def refusal(offer: Offer) -> DoesNotFit:
    """Why a peer with this offer can hold no block."""
    if offer.only_on_disk and not offer.on_disk:
        return DoesNotFit(
            "neither the model's folder nor another peer has the weights of a whole block. Copy the weight "
            "files here, start a peer that has them, or use `--blocks none` to be only an entry."
        )
    device = max(offer.devices, key=lambda device: device.memory)
    sizes = device.footprint
    runs = offer.on_disk if offer.only_on_disk else (Blocks(0, len(sizes.block_bytes)),)
    weights, block = min((sizes.weights(Blocks(b, b + 1)), b) for r in runs for b in range(r.start, r.end))
    cache = offer.cache or sizes.cache.size(1, min(offer.max_length, LEAST_CACHE_TOKENS))
    return DoesNotFit(
        f"not even block {block} fits: it needs {format_size(weights)} of weights and "
        f"{format_size(cache)} of cache, and this peer may use {format_size(device.memory)}. "
        "Raise --memory, or use `--blocks none` to be only an entry."
        + _cache_advice(weights, offer.cache, device.memory)
    )


def _cache_advice(weights: int, cache: int | None, memory: int) -> str:
    if cache is None or weights >= memory:
        return ""
    return " The weights alone fit, so a lower --attn-cache-size may do."


def check_cache_size(cache: int | None, footprint: Footprint, blocks: int) -> int:
    """Returns the least that will do."""
    least = footprint.cache.size(blocks, 1)
    if cache is not None and cache < least:
        raise SetupError(
            f"--attn-cache-size {format_size(cache)} holds no token; it needs at least {format_size(least)}. "
            "A size without a unit is in bytes, so write it like 300MB."
        )
    return least


def cache_budget(
    blocks: Blocks, footprint: Footprint, memory: int, cache: int | None, max_length: int
) -> int:
    weights = footprint.weights(blocks)
    least = check_cache_size(cache, footprint, blocks.count)
    if weights + (cache or least) > memory:
        raise DoesNotFit(
            f"blocks {blocks} need {format_size(weights)} of weights and {format_size(cache or least)} of "
            f"cache, and this peer may use {format_size(memory)}. "
            "Take fewer --blocks, raise --memory, or use smaller weights (a smaller GGUF file, or "
            "--quantize for safetensors); `swarmctl plan` shows what fits."
            + _cache_advice(weights, cache, memory)
        )
    usual = footprint.cache.size(blocks.count, max(max_length, _USUAL_CACHE_TOKENS))
    return cache or min(usual, memory - weights)
