"""The `options` of Ollama's requests, which its front ends send to OpenAI's routes too."""

from typing import Any

import msgspec

from peerd.daemon.gateway.choices import ceiling
from peerd.daemon.gateway.reading import Neutral, convert, known_fields

# They say how Ollama loads a model, how it cuts a chat that is too long, or tune what is refused below.
_HARMLESS = frozenset(
    {
        *("embedding_only", "f16_kv", "logits_all", "low_vram", "main_gpu", "numa", "num_batch", "num_gpu"),
        *("num_thread", "use_mlock", "use_mmap", "vocab_only", "num_ctx", "num_keep"),
        *("mirostat_eta", "mirostat_tau"),
    }
)
_NEUTRAL: Neutral = {"mirostat": (0,), "penalize_newline": (True,), "tfs_z": (1,)}
_USUAL_WINDOW = 64
_SAME = ("temperature", "min_p", "typical_p", "presence_penalty", "frequency_penalty")


class _Options(msgspec.Struct, kw_only=True):
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    seed: int = -1
    num_predict: int = -1
    stop: str | list[str] = []


OPTION_NAMES = _HARMLESS.union(_NEUTRAL, _Options.__struct_fields__)


def sampling_options(given: dict[str, Any], path: str = "options") -> dict[str, Any]:
    """In Ollama a negative number means no limit, or any seed."""
    known = known_fields(given, _Options, _HARMLESS, _NEUTRAL, path)
    options: _Options = convert(known, _Options, path)
    window = options.repeat_last_n
    if window is None and options.repeat_penalty:
        window = _USUAL_WINDOW
    stops = [options.stop] if isinstance(options.stop, str) else options.stop
    return {
        **{name: getattr(options, name) for name in _SAME},
        **ceiling(options.num_predict if options.num_predict > 0 else None),
        "top_k": 1 if options.top_p == 0 else options.top_k and max(options.top_k, 0),
        "top_p": options.top_p or None,
        "repetition_penalty": options.repeat_penalty or None,
        "repetition_window": None if window is None or window < 0 else window,
        "seed": None if options.seed == -1 else options.seed,
        "stop": [stop for stop in stops if stop],
    }
