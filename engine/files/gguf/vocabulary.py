"""A GGUF model's tokens: which of them are markers, and which start a text or end an answer."""

import re
from collections import Counter
from collections.abc import Mapping
from enum import IntEnum
from typing import Annotated, Any, NamedTuple

import msgspec

from peerd.protocol.errors import SetupError

MOST_TOKENS = 2**20
MOST_MARKERS = 2**15
MARKER_CHARACTERS = 2**20
TOKEN_CHARACTERS = 1024

# A file lists few of its end tokens, and older ones do not even mark them, so these count by their text.
_ALWAYS_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>"),
    *("<\uff5cend\u2581of\u2581sentence\uff5c>", "[e~[", "<|flush|>", "<|calls|>", "<|ifm|im_end|>"),
}
# These may be ordinary words: to Qwen and Gemma, </s> is HTML.
_CONTROL_ENDS = {
    *("</s>", "<eos>", "<EOT>", "[EOT]", "[EOS]"),
    *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
    *("_<EOT>", "<fim-pad>", "<PAD>", "[PAD]", "<|fim_repo|>", "<fim-repo>", "<REPO>"),
}
# A model with one of these rules for words ends its turn by opening the next, which its file may not say.
_GLM_RULES, _GLM_ENDS = ("chatglm-bpe", "glm4", "glm5", "flint"), {"<|user|>", "<|observation|>"}
# Beside such a pair, as in gpt-oss and Solar, <|end|> ends the reasoning, and the answer follows.
_ENDS_AFTER_REASONING = ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})
_OTHER_ENDS = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_SENTENCEPIECE_IDS = {"bos": 1, "eos": 2}
_SURROGATE = re.compile("[\ud800-\udfff]")


class Kind(IntEnum):
    UNDEFINED = 0
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_MARKER_KINDS = frozenset({Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED, Kind.UNUSED})


class Keys(NamedTuple):
    """Reads metadata that nobody has checked."""

    name: str
    metadata: Mapping[str, Any]

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        if key not in self.metadata:
            return default
        try:
            return msgspec.convert(self.metadata[key], kind)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise self.invalid(f"{key} is not valid ({error!s:.200})") from error

    def per_token(self, key: str, kind: Any, count: int, default: object) -> list[Any]:
        values: list[Any] = self.get(key, list[kind], [default] * count)
        if len(values) < count:
            raise self.invalid(f"{key} has {len(values):,} entries for {count:,} tokens")
        return values[:count]

    def invalid(self, fault: str) -> SetupError:
        return SetupError(f"Cannot use {self.name}: {fault}. Use another GGUF file of this model.")


class Vocabulary(NamedTuple):
    tokens: list[str]
    kinds: list[Kind]
    ids: dict[str, int]
    markers: list[int]  # found whole in a text, before it is split into words
    start: int | None
    end: int | None
    ends: list[int]  # all that end an answer


def read_vocabulary(keys: Keys, *, sentencepiece: bool) -> Vocabulary:
    tokens = keys.get("tokenizer.ggml.tokens", Annotated[list[str], msgspec.Meta(max_length=MOST_TOKENS)])
    if not tokens:
        raise keys.invalid("it has no tokenizer.ggml.tokens")
    kinds = keys.per_token("tokenizer.ggml.token_type", Kind, len(tokens), Kind.NORMAL)

    token_id = Annotated[int, msgspec.Meta(ge=0, lt=len(tokens))]
    defaults = _SENTENCEPIECE_IDS if sentencepiece and len(tokens) > 2 else {}
    start, end, *others = (
        keys.get(f"tokenizer.ggml.{role}_token_id", token_id, defaults.get(role))
        for role in ("bos", "eos", *_OTHER_ENDS)
    )
    others += keys.get("tokenizer.ggml.eos_token_ids", list[token_id], [])  # Ollama's
    ends = {end, *others, *_ends_by_text(keys, tokens, kinds)} - {None}
    named = {start, *ends} - {None}
    for token in named:
        # Some files name a comma as their start token.
        if tokens[token] in _ALWAYS_ENDS or re.fullmatch(r"[<\[].+[>\]]", tokens[token]):
            kinds[token] = Kind.CONTROL

    tokens, kinds = _without_unused(tokens, kinds, max(named, default=0))
    ids = _numbered(keys, tokens)
    if any(pair <= ids.keys() for pair in _ENDS_AFTER_REASONING):
        ends.discard(ids.get("<|end|>"))
    markers = [token for token, kind in enumerate(kinds) if kind in _MARKER_KINDS]
    if len(markers) > MOST_MARKERS or sum(len(tokens[token]) for token in markers) > MARKER_CHARACTERS:
        raise keys.invalid(
            f"its control, user-defined and unused tokens are over {MOST_MARKERS:,}, "
            f"or over {MARKER_CHARACTERS:,} characters in all"
        )
    return Vocabulary(tokens, kinds, ids, markers, start, end, sorted(ends))


def _ends_by_text(keys: Keys, tokens: list[str], kinds: list[Kind]) -> list[int]:
    controls = _CONTROL_ENDS | (_GLM_ENDS if keys.get("tokenizer.ggml.pre", str) in _GLM_RULES else set())
    return [
        token
        for token, text in enumerate(tokens)
        if text in _ALWAYS_ENDS or (text in controls and kinds[token] is Kind.CONTROL)
    ]


def _without_unused(tokens: list[str], kinds: list[Kind], last_needed: int) -> tuple[list[str], list[Kind]]:
    """Converters make up names for rows without a token. No text may give them, and they decode to none."""
    count = len(tokens)
    while count > last_needed + 1 and kinds[count - 1] is Kind.UNUSED:
        count -= 1
    tokens, kinds = tokens[:count], kinds[:count]
    for token, text in enumerate(tokens):
        if not text or kinds[token] is Kind.UNUSED:
            tokens[token], kinds[token] = f"\uffff{token}\uffff", Kind.UNUSED  # Unicode's "not a character"
    return tokens, kinds


def _numbered(keys: Keys, tokens: list[str]) -> dict[str, int]:
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    if len(longest := max(tokens, key=len)) > TOKEN_CHARACTERS:
        raise keys.invalid(f"token {ids[longest]} is over {TOKEN_CHARACTERS:,} characters long")
    if _SURROGATE.search("".join(tokens)):
        raise keys.invalid(f"token {ids[next(filter(_SURROGATE.search, tokens))]} is not valid UTF-8")
    if len(ids) < len(tokens):
        [(twice, _)] = Counter(tokens).most_common(1)
        raise keys.invalid(f"tokens {tokens.index(twice)} and {ids[twice]} are both {twice[:64]!r}")
    return ids
