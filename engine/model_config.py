"""What `config.json` and `generation_config.json` say, read without importing transformers."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from peerd.protocol.errors import SetupError
from peerd.protocol.model import Count, Manifest, ModelInfo, Positive, Sampling

DEFAULT_CONTEXT = 2048  # for families such as BLOOM, whose configs name no limit

Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
EndTokens = int | list[int] | None


class GenerationConfig(msgspec.Struct, frozen=True):
    eos_token_id: EndTokens = None
    do_sample: bool | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    top_k: int | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0)] | None = None

    def sampling(self) -> Sampling:
        temperature = 1.0 if self.temperature is None else self.temperature
        return Sampling(
            temperature=0.0 if self.do_sample is False else temperature,
            top_k=max(self.top_k or 0, 0),
            top_p=1.0 if self.top_p is None else self.top_p,
            min_p=self.min_p or 0.0,
            repetition_penalty=self.repetition_penalty or 1.0,
        )


def describe_model(manifest: Manifest, config: Mapping[str, Any], generation: GenerationConfig) -> ModelInfo:
    if config.get("quantization_config"):
        raise SetupError(f"{manifest.name} is already quantised. Use the model that it was made from.")
    if config.get("is_encoder_decoder"):
        raise SetupError(f"{manifest.name} is an encoder-decoder model. Use a decoder-only language model.")
    try:
        text = {**config, **msgspec.convert(config.get("text_config") or {}, dict[str, Any])}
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
    return ModelInfo(manifest, blocks, vocabulary, context, end_tokens, generation.sampling())


def _context(config: Mapping[str, Any]) -> int:
    names = ["max_position_embeddings", "n_positions", "max_seq_len", "seq_length"]
    rope = _setting(config, dict[str, Any], "rope_parameters", "rope_scaling") or {}
    if rope.get("rope_type", rope.get("type")) in ("longrope", "su"):
        # Past the original context, these embeddings depend on how the prompt was cut into chunks.
        names.insert(0, "original_max_position_embeddings")
    return _setting({**rope, **config}, Count, *names) or DEFAULT_CONTEXT


def _setting(config: Mapping[str, Any], kind: Any, *names: str) -> Any:
    """The first of a setting's spellings that the config uses, or None."""
    for name in names:
        if config.get(name) is not None:
            try:
                return msgspec.convert(config[name], kind)
            except msgspec.ValidationError as error:
                raise msgspec.ValidationError(f"{name}: {error}") from error
    return None
