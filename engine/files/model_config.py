"""What `config.json` says, read without transformers wherever it suffices."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from peerd.engine.files.generation_config import EndTokens, GenerationConfig
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Count, Manifest, ModelInfo, Positive
from peerd.protocol.weight_formats import QUANTIZED

DEFAULT_CONTEXT = 2048  # for families such as BLOOM, whose configs name no limit
UNPACKED_METHODS = ("fp8", "mxfp4")
DEFAULTED = ("num_hidden_layers", "vocab_size", "max_position_embeddings")


def describe_model(
    manifest: Manifest, config: Mapping[str, Any], generation: GenerationConfig, more_ends: Sequence[int] = ()
) -> ModelInfo:
    _check_packing(manifest.name, config)
    if config.get("is_encoder_decoder"):
        raise SetupError(f"{manifest.name} is an encoder-decoder model. Use a decoder-only language model.")
    try:
        text = _text_settings(config)
        blocks = _setting(text, Positive, "num_hidden_layers", "n_layer", "n_layers", "num_layers")
        vocabulary = _setting(text, Positive, "vocab_size")
        context = _context(text)
        ends = [generation.eos_token_id, _setting(text, EndTokens, "eos_token_id")]
    except msgspec.ValidationError as error:
        raise SetupError(f"config.json of {manifest.name} is not valid: {error}. Correct it.") from error
    if blocks is None or vocabulary is None:
        raise SetupError(
            f"config.json of {manifest.name} gives no number of layers or no vocabulary size. "
            "Use a decoder-only language model in the transformers format."
        )
    end_tokens = frozenset(token for end in ends for token in ([end] if isinstance(end, int) else end or ()))
    end_tokens |= {token for token in more_ends if 0 <= token < vocabulary}
    sampling, stops = generation.sampling(end_tokens), manifest.stops or generation.stops
    return ModelInfo(
        manifest, blocks, vocabulary, context, end_tokens, sampling, stops, generation.min_new_tokens or 0
    )


def _check_packing(name: str, config: Mapping[str, Any]) -> None:
    packing = config.get("quantization_config") or config.get("quantization")  # the second is MLX's
    if not packing:
        return
    details = packing if isinstance(packing, dict) else {}
    method = details.get("quant_method") or ("bitsandbytes" if "load_in_8bit" in details else None)
    if method in UNPACKED_METHODS and "fp4" not in (details.get("expert_dtype"), config.get("expert_dtype")):
        return
    raise SetupError(
        f"{name} is already quantised, in a format{f' ({method})' if method else ''} that peerd cannot load. "
        "Use the 16-bit model that it was made from, which its model card names, "
        f"with --quantize {' or '.join(QUANTIZED)} if memory is short."
    )


def _text_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """A multimodal config may leave out whatever is its text family's default, as Gemma 3's does."""
    nested = msgspec.convert(config.get("text_config") or {}, dict[str, Any])
    text = {**config, **nested}
    if not nested or text.keys() >= set(DEFAULTED):
        return text
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING

    kind = str(nested.get("model_type"))
    defaults = CONFIG_MAPPING[kind] if kind in CONFIG_MAPPING else None  # noqa: SIM401 (its `get` finds nothing)
    return {name: getattr(defaults, name, None) for name in DEFAULTED} | text


def _context(config: Mapping[str, Any]) -> int:
    names = ["max_position_embeddings", "n_positions", "max_seq_len", "seq_length"]
    rope = _setting(config, dict[str, Any], "rope_parameters", "rope_scaling") or {}
    # Dynamic scaling starts only past this limit.
    limits = [_setting(config, Count, *names) or DEFAULT_CONTEXT]
    for scaling in [rope, *(each for each in rope.values() if isinstance(each, dict))]:  # by kind of block
        kind = scaling.get("rope_type", scaling.get("type"))
        if kind in ("longrope", "su") or "long_factor" in scaling:
            # Past the original context, these embeddings depend on how the prompt was cut into chunks.
            limits += [
                _setting(each, Count, "original_max_position_embeddings") for each in (scaling, config)
            ]
    return int(min(filter(None, limits)))


def _setting(config: Mapping[str, Any], kind: Any, *names: str) -> Any:
    """The first of a setting's spellings that the config uses, or None."""
    for name in names:
        if config.get(name) is not None:
            try:
                return msgspec.convert(config[name], kind)
            except msgspec.ValidationError as error:
                raise msgspec.ValidationError(f"{name}: {error}") from error
    return None
