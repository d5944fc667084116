"""A GGUF model's tokenizer, written as the `tokenizers` library stores one."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from peerd.engine.files.gguf.vocabulary import Keys, Kind, Vocabulary, read_vocabulary
from peerd.engine.files.gguf.word_rules import word_rule
from peerd.protocol.errors import SetupError

# Finding SentencePiece's merges costs the square of each token's length. Gemma's come to 11 million.
SQUARED_LENGTHS = 2**25

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}

Json = dict[str, Any]
Merges = list[str] | list[list[str]]


class Converted(NamedTuple):
    vocabulary: Vocabulary
    json: Json
    starts: bool  # whether every text begins with the start token


class _Method(NamedTuple):
    """All that differs between the kinds of tokenizer."""

    normalizers: list[Json]
    pre_tokenizer: Json | None
    decoder: Json
    model: Json
    starts: bool


def convert_tokenizer(keys: Keys) -> Converted:
    kind = keys.get("tokenizer.ggml.model", str, "none")
    if kind not in ("gpt2", "llama", "gemma4"):
        raise SetupError(
            f"{keys.name} has a tokenizer of the kind {kind[:64]!r} (tokenizer.ggml.model), which peerd does "
            "not know. Use the safetensors model that it was made from."
        )
    gemma4 = "gemma4" in (kind, keys.get("tokenizer.ggml.pre", str))
    vocabulary = read_vocabulary(keys, sentencepiece=kind == "llama" and not gemma4)
    if kind == "gpt2" and not gemma4:
        method = _byte_level(keys, vocabulary)
    else:
        method = _sentencepiece(keys, vocabulary, gemma4=gemma4)

    composed = [{"type": "NFC"}] if keys.get("tokenizer.ggml.normalizer.nfc", bool) else []
    normalizers = composed + method.normalizers
    # Gemma 4 needs its start token, though its first files say otherwise.
    starts = gemma4 or keys.get("tokenizer.ggml.add_bos_token", bool, method.starts)
    before = [vocabulary.start] if starts else []
    after = [vocabulary.end] if keys.get("tokenizer.ggml.add_eos_token", bool) else []
    rstrip = kind == "llama" and _is_phi3(keys)
    json = {
        "version": "1.0",
        "added_tokens": [_added(vocabulary, token, rstrip=rstrip) for token in vocabulary.markers],
        "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
        "pre_tokenizer": method.pre_tokenizer,
        "post_processor": _surrounding(keys, vocabulary, before, after),
        "decoder": method.decoder,
        "model": {"type": "BPE", "vocab": vocabulary.ids, **method.model},
    }
    return Converted(vocabulary, json, starts)


def _byte_level(keys: Keys, vocabulary: Vocabulary) -> _Method:
    rule = word_rule(keys, vocabulary)
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in rule.patterns
    ]
    pre_tokenizer = {"type": "Sequence", "pretokenizers": [*splits, _BYTE_LEVEL]}
    model = {"ignore_merges": rule.whole_words, "merges": _listed_merges(keys, vocabulary.ids)}
    return _Method([], pre_tokenizer, _BYTE_LEVEL, model, rule.starts)


def _sentencepiece(keys: Keys, vocabulary: Vocabulary, *, gemma4: bool) -> _Method:
    gemma = gemma4 or keys.get("general.architecture", str, "").startswith("gemma")
    scheme = keys.get("tokenizer.ggml.metaspace.prepend_scheme", Literal["always", "first", "never"])
    spaced = keys.get("tokenizer.ggml.add_space_prefix", bool, not gemma) and scheme != "never"

    normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    pre_tokenizer = None
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if spaced:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        if scheme:
            normalizers = []
            pre_tokenizer = {"type": "Metaspace", "replacement": _SPACE, "split": False}
            pre_tokenizer["prepend_scheme"] = scheme
        else:
            normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})

    merges = _listed_merges(keys, vocabulary.ids) if gemma4 else _scored_merges(keys, vocabulary)
    unknown = (
        vocabulary.tokens[token] for token in vocabulary.markers if vocabulary.kinds[token] is Kind.UNKNOWN
    )
    model = {"byte_fallback": True, "unk_token": next(unknown, None), "merges": merges}
    return _Method(normalizers, pre_tokenizer, {"type": "Sequence", "decoders": decoders}, model, True)


def _listed_merges(keys: Keys, ids: Mapping[str, int]) -> Merges:
    """Leaves out the stray ones that name no token, such as a comment from merges.txt."""
    listed = keys.get("tokenizer.ggml.merges", list[str])
    if listed is None:
        raise keys.invalid("it has no tokenizer.ggml.merges")
    merges = []
    for merge in dict.fromkeys(listed):
        left, _, right = merge.partition(" ")
        if left in ids and right in ids and left + right in ids and " " not in right:
            merges.append(merge)
    if 2 * len(merges) < len(listed):
        raise keys.invalid("most of tokenizer.ggml.merges do not fit its tokens")
    return _stored(merges)


def _scored_merges(keys: Keys, vocabulary: Vocabulary) -> Merges:
    """SentencePiece joins whichever two neighbours make the token with the best score."""
    tokens, ids = vocabulary.tokens, vocabulary.ids
    score = Annotated[float, msgspec.Meta(le=1e39)]  # which refuses NaN
    scores = keys.per_token("tokenizer.ggml.scores", score, len(tokens), 0.0)
    if sum(len(text) ** 2 for text in tokens) > SQUARED_LENGTHS:
        raise keys.invalid(f"the squares of its tokens' lengths add up to over {SQUARED_LENGTHS:,}")
    # Among equals it takes the leftmost, so a run of spaces grows from its start: the longer goes first.
    order = sorted(range(len(tokens)), key=lambda token: (-scores[token], -len(tokens[token])))
    merges = [
        f"{text[:cut]} {text[cut:]}"
        for text in map(tokens.__getitem__, order)
        if " " not in text
        for cut in range(len(text) - 1, 0, -1)
        if text[cut:] in ids and text[:cut] in ids
    ]
    return _stored(merges)


def _stored(merges: list[str]) -> Merges:
    """Lines load a third faster than pairs, but the library takes some for comments."""
    if any(merge.startswith("#version") for merge in merges):
        return [merge.split(" ") for merge in merges]
    return merges


def _is_phi3(keys: Keys) -> bool:
    """Its markers swallow the spaces after them, which no key records."""
    name = keys.get("general.name", str, "")
    return keys.get("general.architecture", str) == "phi3" or bool(re.search("(?i)phi[- ]?3", name))


def _added(vocabulary: Vocabulary, token: int, *, rstrip: bool) -> Json:
    text = vocabulary.tokens[token]
    return {
        "id": token,
        "content": text,
        "special": vocabulary.kinds[token] is not Kind.USER_DEFINED,
        "rstrip": rstrip and text not in ("<unk>", "<s>", "<|endoftext|>"),
        "lstrip": False,
        "single_word": False,
        "normalized": False,
    }


def _surrounding(
    keys: Keys, vocabulary: Vocabulary, before: list[int | None], after: list[int | None]
) -> Json:
    special: Json = {}

    def piece(token: int | None, role: str) -> Json:
        if token is None:
            raise keys.invalid(f"its texts need the token that tokenizer.ggml.{role}_token_id should name")
        text = vocabulary.tokens[token]
        special[text] = {"id": text, "ids": [token], "tokens": [text]}
        return {"SpecialToken": {"id": text, "type_id": 0}}

    def surrounded(sequence: str) -> list[Json]:
        text = {"Sequence": {"id": sequence, "type_id": 0}}
        return [*(piece(token, "bos") for token in before), text, *(piece(token, "eos") for token in after)]

    single, pair = surrounded("A"), surrounded("A") + surrounded("B")
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}
