"""RoPE's frequencies, with each scaling that does not depend on the length of the sequence."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from peerd.engine.backend import Floats
from peerd.engine.native.config_keys import Config, flag, positive, table, unsupported
from peerd.protocol.errors import SetupError

_ORIGINAL, _LONGEST = "original_max_position_embeddings", "max_position_embeddings"
_SHARE, _DIVISORS = "partial_rotary_factor", "gguf_divisors"
_STOPPING = 1e20


@dataclass(frozen=True, slots=True)
class Rope:
    frequencies: Floats  # radians a position, for each pair of a head's dimensions
    scale: float = 1.0  # of the sines and cosines

    @classmethod
    def of(cls, config: Config, head_size: int, *, partial: bool = False) -> "Rope":
        """transformers 5 writes `rope_parameters`. Earlier releases wrote `rope_theta` and `rope_scaling`."""
        key = "rope_scaling" if config["rope_scaling"] else "rope_parameters"
        given = table(config, key)
        if any(isinstance(value, Mapping) for value in given.values()):
            raise unsupported(key, given)
        rope = {"rope_theta": config["rope_theta"], _ORIGINAL: config[_LONGEST], **given}
        rope = {_SHARE: config.get(_SHARE), **rope, _LONGEST: config[_LONGEST]}
        if config.get(_ORIGINAL) is not None:
            rope[_ORIGINAL] = config[_ORIGINAL]
        kind = given.get("rope_type", given.get("type", "default"))
        if not isinstance(kind, str) or kind not in _SCALINGS:
            raise unsupported(key, given)
        if partial:
            head_size = _turned(rope, head_size)
        elif rope[_SHARE] not in (1, None) and kind != "proportional":
            raise unsupported(key, given)
        plain = _plain(positive(rope, "rope_theta"), head_size)
        try:
            scaled = _SCALINGS[kind](plain, rope)
        except (SetupError, ArithmeticError):
            raise unsupported(key, given) from None
        return _divided(scaled, rope[_DIVISORS]) if _DIVISORS in rope else scaled


def _divided(rope: Rope, divisors: object) -> Rope:
    """A GGUF file gives some scalings so. It stops a pair with a huge divisor."""
    if not isinstance(divisors, list) or len(divisors) != len(rope.frequencies):
        raise SetupError(f"RoPE's factors are not {len(rope.frequencies)} numbers")
    if not all(isinstance(each, float) and 1 / _STOPPING < each < math.inf for each in divisors):
        raise SetupError("RoPE's factors are not all positive")
    slowing = np.array(divisors, np.float32)
    return Rope(np.where(slowing < _STOPPING, rope.frequencies / slowing, np.float32(0)), rope.scale)


def _turned(rope: Config, head_size: int) -> int:
    """How many of a head's dimensions RoPE turns."""
    share = positive(rope, _SHARE, 1)
    turned = int(head_size * min(share, 1))
    if share > 1 or turned % 2 or not turned:
        raise unsupported(_SHARE, share)
    return turned


def _plain(theta: float, head_size: int) -> Floats:
    """Rounded as in transformers. Powers are taken in float64, as float32's vary by machine."""
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    return np.reciprocal(np.array([theta**power for power in exponents.tolist()], np.float32))


def _slowed(plain: Floats, factor: float, share: Floats) -> Floats:
    """Moves each frequency by its `share`, cut to between 0 and 1, towards being `factor` times slower."""
    share = np.clip(share, 0, 1)
    return np.asarray(plain / np.float32(factor) * share + plain * (1 - share), np.float32)


def _linear(plain: Floats, rope: Config) -> Rope:
    return Rope(_slowed(plain, positive(rope, "factor"), np.ones_like(plain)))


def _llama3(plain: Floats, rope: Config) -> Rope:
    """Slows the pairs that turn fewer than `low` times in the original context, and fades out by `high`."""
    low, high = positive(rope, "low_freq_factor"), positive(rope, "high_freq_factor")
    if high <= low:
        raise unsupported("high_freq_factor", high)
    turns = plain * np.float32(positive(rope, _ORIGINAL) / math.tau)
    share = np.asarray((high - turns) / np.float32(high - low), np.float32)
    return Rope(_slowed(plain, positive(rope, "factor"), share))


def _yarn(plain: Floats, rope: Config) -> Rope:
    """Like llama3, but it fades by the pair's index, and sharpens attention."""
    factor, pairs = positive(rope, "factor"), len(plain)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(positive(rope, _ORIGINAL) / (times * math.tau), rope["rope_theta"])

    first = pair_that_turns(positive(rope, "beta_fast", 32))
    last = pair_that_turns(positive(rope, "beta_slow", 1))
    if flag({"truncate": True, **rope}, "truncate"):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    share = (np.arange(pairs, dtype=np.float32) - np.float32(first)) / np.float32(last - first or 0.001)

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    scale = sharpening(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        scale = sharpening(positive(rope, "mscale")) / sharpening(positive(rope, "mscale_all_dim"))
    return Rope(_slowed(plain, factor, share), positive(rope, "attention_factor", scale))


def _longrope(plain: Floats, rope: Config) -> Rope:
    """Within the original context, which is where `files/model_config.py` ends a model's context."""
    factors, original = rope.get("short_factor"), positive(rope, _ORIGINAL)
    if not isinstance(factors, list) or len(factors) != len(plain):
        raise unsupported("short_factor", factors)
    slowing = np.array([positive({"factor": each}, "factor") for each in factors], np.float32)
    stretch = positive(rope, "factor", positive(rope, _LONGEST) / original)
    scale = math.sqrt(1 + math.log(max(stretch, 1), max(original, 1)))
    return Rope(np.asarray(plain / slowing, np.float32), positive(rope, "attention_factor", scale))


def _proportional(plain: Floats, rope: Config) -> Rope:
    """Only the fastest pairs turn."""
    frequencies = plain / np.float32(positive(rope, "factor", 1))
    frequencies[_turned(rope, 2 * len(plain)) // 2 :] = 0
    return Rope(frequencies)


# As in transformers, each ignores the keys that it does not read.
_SCALINGS: dict[str, Callable[[Floats, Config], Rope]] = {
    "default": lambda plain, _: Rope(plain),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
