"""What a checkpoint says about the choice of tokens and the end of an answer."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from peerd.engine.files.notices import notices
from peerd.protocol.model import Ban, Count, Sampling, Stop, Stops

GENERATION = "generation_config.json"

Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
Penalty = Annotated[float, msgspec.Meta(ge=-2, le=2)]
EndTokens = int | list[int] | None

# What changes tokens in transformers or llama.cpp but not here, with the value at which it changes none.
_NOT_APPLIED: dict[str, object] = {
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("mirostat", "xtc_probability"), 0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids", "force_words_ids")),
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "top_h", "dola_layers")),
    "watermarking_config": None,
}
# Older releases of transformers wrote these into every config, so they are nobody's choice.
_BOILERPLATE = {"do_sample": False, "top_k": 50}


class GenerationConfig(msgspec.Struct, frozen=True):
    eos_token_id: EndTokens = None
    do_sample: bool | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    top_k: int | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    typical_p: Fraction | None = None
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0)] | None = None
    repetition_window: int | None = None  # from llama.cpp and Ollama, to which -1 is the whole context
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    min_new_tokens: Count | None = None
    stop_strings: Stop | Stops | None = None
    suppress_tokens: tuple[Count, ...] | None = None
    begin_suppress_tokens: tuple[Count, ...] | None = None
    bad_words_ids: list[tuple[Count, ...]] | None = None

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop_strings,) if isinstance(self.stop_strings, str) else self.stop_strings or ()

    def sampling(self, end_tokens: frozenset[int]) -> Sampling:
        temperature = 1.0 if self.temperature is None else self.temperature
        window = self.repetition_window
        return Sampling(
            temperature=0.0 if self.do_sample is False else temperature,
            top_k=max(self.top_k or 0, 0),
            top_p=1.0 if self.top_p is None else self.top_p,
            min_p=self.min_p or 0.0,
            typical_p=self.typical_p or 1.0,
            repetition_penalty=self.repetition_penalty or 1.0,
            repetition_window=None if window is None or window < 0 else window,
            frequency_penalty=self.frequency_penalty or 0.0,
            presence_penalty=self.presence_penalty or 0.0,
            bans=self._bans(end_tokens),
        )

    def _bans(self, end_tokens: frozenset[int]) -> tuple[Ban, ...]:
        words = self.bad_words_ids or []
        # As in transformers, an end token is never a bad word.
        singles = (word[0] for word in words if len(word) == 1 and word[0] not in end_tokens)
        bans = [
            Ban((*(self.suppress_tokens or ()), *singles)),
            Ban(self.begin_suppress_tokens or (), within=1),
            *(Ban(word[-1:], after=word[:-1]) for word in words if len(word) > 1),
        ]
        return tuple(ban for ban in bans if ban.tokens)


def read_generation(model: str, settings: Mapping[str, Any]) -> GenerationConfig:
    """Raises `msgspec.ValidationError`."""
    generation = msgspec.convert(settings, GenerationConfig)
    if ignored := [name for name, idle in _NOT_APPLIED.items() if settings.get(name) not in (None, idle, [])]:
        notices().warning(
            "some generation settings are not applied, so answers may differ from other programs'",
            model=model,
            settings=", ".join(ignored),
        )
    return generation


def left_in_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that transformers takes from `config.json` when there is no generation config."""
    nested = config.get("text_config")
    return {
        name: value
        for part in (nested if isinstance(nested, dict) else {}, config)
        for name, value in part.items()
        if value not in (None, _BOILERPLATE.get(name))
    }
