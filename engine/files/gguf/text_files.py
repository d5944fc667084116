"""Makes, from a GGUF model's metadata, the files that transformers saves for a tokenizer and its defaults."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from peerd.engine.files.generation_config import Fraction
from peerd.engine.files.gguf.tokenizer import convert_tokenizer
from peerd.engine.files.gguf.vocabulary import Keys, Kind, Vocabulary
from peerd.engine.files.sources import NAMED_TEMPLATES
from peerd.protocol.model import Count

VERSION = 3  # Raise it when the same metadata gives other files, since they are kept on disk.
FIM_TOKENS = "fim_token_ids"  # our own key in the tokenizer's config

_SAMPLING = {
    "temperature": ("temp", Annotated[float, msgspec.Meta(ge=0, le=1e6)]),
    "top_k": ("top_k", Annotated[int, msgspec.Meta(lt=2**31)]),
    "top_p": ("top_p", Fraction),
    "min_p": ("min_p", Fraction),
    "repetition_penalty": ("penalty_repeat", Annotated[float, msgspec.Meta(gt=0, le=1e6)]),
    "repetition_window": ("penalty_last_n", Annotated[int, msgspec.Meta(lt=2**31)]),
    "mirostat": ("mirostat", int),
    "xtc_probability": ("xtc_probability", Fraction),
}
_FIM_KEYS = (("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle"))  # the second are older
_TEMPLATES = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}


def text_files(name: str, metadata: Mapping[str, Any]) -> dict[str, bytes]:
    """The contents of each file, by its name. Raises `SetupError` for metadata that gives no tokenizer."""
    keys = Keys(name, metadata)
    tokenizer = convert_tokenizer(keys)
    vocabulary = tokenizer.vocabulary
    settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    for role, token in (("bos_token", vocabulary.start), ("eos_token", vocabulary.end)):
        if token is not None and vocabulary.kinds[token] is Kind.CONTROL:
            settings[role] = vocabulary.tokens[token]
    if markers := _fim_tokens(keys, vocabulary):
        settings[FIM_TOKENS] = markers

    templates = {use: source for use, key in _TEMPLATES.items() if (source := _template(keys, key))}
    if tokenizer.starts and "bos_token" in settings:
        templates = {use: _starting(source, settings["bos_token"]) for use, source in templates.items()}
    names = {**NAMED_TEMPLATES, "default": "chat_template.jinja"}
    files = {names[use]: source.encode() for use, source in templates.items()}
    return files | {
        "tokenizer.json": msgspec.json.encode(tokenizer.json),
        "tokenizer_config.json": msgspec.json.encode(settings),
        "generation_config.json": msgspec.json.encode(_generation(keys, vocabulary)),
    }


def _fim_tokens(keys: Keys, vocabulary: Vocabulary) -> list[int] | None:
    stated = ([keys.get(f"tokenizer.ggml.{role}_token_id", int, -1) for role in roles] for roles in _FIM_KEYS)
    return next((ids for ids in stated if all(0 <= token < len(vocabulary.tokens) for token in ids)), None)


def _template(keys: Keys, key: str) -> str | None:
    """The key may hold just the name of one of llama.cpp's own, which would render every chat as a word."""
    source: str = keys.get(key, str, "")
    return source.encode(errors="replace").decode() if "{{" in source or "{%" in source else None


def _starting(source: str, start: str) -> str:
    """llama.cpp adds the start token itself, so some publishers take it out of the template."""
    if "bos_token" in source or start in source:
        return source
    return "{{ bos_token }}{# Jinja drops the line break after a comment. #}\n" + source


def _generation(keys: Keys, vocabulary: Vocabulary) -> dict[str, Any]:
    settings: dict[str, Any] = {"eos_token_id": vocabulary.ends}
    if suppressed := keys.get("tokenizer.ggml.suppress_tokens", list[Count]):
        settings["suppress_tokens"] = suppressed
    for setting, (key, kind) in _SAMPLING.items():
        if (value := keys.get(f"general.sampling.{key}", kind)) is not None:
            # As a 32-bit float, the 0.6 that the model's makers wrote became 0.60000002.
            settings[setting] = float(f"{value:.6g}") if isinstance(value, float) else value
    return settings
