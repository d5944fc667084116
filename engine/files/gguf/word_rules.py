"""How each byte-level vocabulary cuts text into words, which a GGUF file gives only by name.

The patterns are those that the models were trained with. llama.cpp approximates the ones that heed case.
"""

from typing import NamedTuple

from peerd.engine.files.gguf.vocabulary import Keys, Vocabulary
from peerd.protocol.errors import SetupError


class WordRule(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is a token needs no merges
    starts: bool = False  # a text gets the start token, unless the file says otherwise


_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS, _THREE_DIGITS = r"\p{N}", r"\p{N}+", r"\p{N}{1,3}"
# Looking ahead only from a number's first digit keeps a long one from taking quadratic time.
_THOUSANDS = r"(?<!\p{N})\p{N}{1,2}(?=(?:\p{N}{3})+(?!\p{N}))|\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_LETTERS = (
    "\\s?[\\p{Lu}\\p{Ll}\\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7fa"
    "\uab30-\uab68\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001df2a]]+"
)
_DEEPSEEK_SIGNS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_YOUTU_ASIAN = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\u3105-\u312f]+|"
    f"[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+|{_HAN_AND_KANA}"
)
_AFMOE_ASIAN = (
    "[\u3400-\u4dbf\u4e00-\ud7ff\ue000-\ufaff\u3040-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0eff\u1780-\u17ff"
    "\u1000-\u109f\u1100-\u11ff]+"
)
_SYMBOLS = r" ?[\p{P}\p{S}]+"
_SIGNED_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
_DEEPSEEK_WORDS = rf"{_SIGNED_WORDS}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
# Only of a number that ends a word. `\G` goes on from the group before.
_FINAL_THOUSANDS = r"(?<!\d)\d{1,3}(?=(?:\d{3})*\b)|\G(?<=\d)\d{3}"
_HALVED_SPACES = "|".join(
    [r"\s*[\r\n]+", *(rf"\s{{{2**power}}}(?!\S)" for power in range(9, 1, -1)), r"\s{1,2}(?!\S)|\s"]
)


def _words(digits: str, letters: str = r"\p{L}+", signs: str = _SIGNS, spaces: str = _SPACES) -> str:
    return f"{_SUFFIX}|{_LEAD}{letters}|{digits}|{signs}|{spaces}"


def _cased(suffix: str, upper: str = _UPPER, lower: str = _LOWER) -> str:
    return f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"


def _cased_words(digits: str, suffix: str = "") -> str:
    return rf"{_cased(suffix)}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_GPT4O = _cased_words(_THREE_DIGITS, f"{_SUFFIX}?")
_NOT_HAN = _cased(f"{_SUFFIX}?", *(rf"[{case}&&\P{{Han}}]" for case in (_UPPER, _LOWER)))

_ROWS = {
    "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum trillion granite-docling exaone4": WordRule((_GPT2,)),
    "smollm refact starcoder codeshell command-r exaone minerva-7b mellum2": WordRule((_DIGIT, _GPT2)),
    "falcon": WordRule((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "chameleon": WordRule(
        ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", _DIGIT, r"[\p{P}$+<=>^~|`]", _GPT2),
        starts=True,
    ),
    "bloom poro-chat gpt3-finnish": WordRule((_BLOOM,)),
    "viking": WordRule((_BLOOM, _DIGIT)),
    "superbpe": WordRule((_THOUSANDS,)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0": WordRule(
        (_words(_THREE_DIGITS),), True, True
    ),
    "dbrx smaug-bpe chatglm-bpe": WordRule((_words(_THREE_DIGITS),)),
    "glm4 glm5": WordRule((_words(_THREE_DIGITS),), whole_words=True),
    "jais-2": WordRule((_words(_THREE_DIGITS, spaces=_HALVED_SPACES),)),
    "k2-horizon": WordRule((_words(_THREE_DIGITS, "[\\p{L}\\p{M}\u200c\u200d]+"),)),
    "minicpm5": WordRule((_THREE_DIGITS, _words(_DIGITS)), whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2 domyn-edge hunyuan solar-open grok-2 "
    "bailingmoe bailingmoe2 llada-moe": WordRule((_words(_DIGIT),)),
    "laguna": WordRule((r"\n+", _words(_DIGIT))),
    "ufakzeka": WordRule((_words(_DIGIT).removeprefix(f"{_SUFFIX}|"),)),
    "qwen35": WordRule((_words(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)),
    "seed-coder": WordRule((_words(_DIGIT, signs=r" ?[^\s\p{L}\p{N}]+"),)),
    "exaone-moe": WordRule(
        (_words(_DIGIT, r"\p{L}(?:\p{M}| ?\p{L})*", r" ?[^\s\p{L}\p{N}]+[\r\n/]?"),),
    ),
    "tekken pixtral": WordRule((_cased_words(_DIGIT),), True, True),
    "tekken-num3": WordRule((_cased_words(_THOUSANDS),), True, True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": WordRule((_GPT4O,)),
    "inkling2": WordRule((_GPT4O,), whole_words=True),
    "tiny_aya cohere2moe": WordRule((_FINAL_THOUSANDS, _GPT4O)),
    "youtu": WordRule((_YOUTU_ASIAN, _cased_words(_DIGIT, f"{_SUFFIX}?")), whole_words=True),
    "kimi-k2": WordRule((rf"\p{{Han}}+|{_NOT_HAN}|{_THREE_DIGITS}|{_SIGNS}|{_SPACES}",)),
    "flint": WordRule(
        (_THREE_DIGITS, _HAN_AND_KANA, rf"{_cased(f'{_SUFFIX}?')}|{_SYMBOLS}[\r\n]*|{_SPACES}"),
    ),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": WordRule((_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_WORDS)),
    "afmoe": WordRule((_THOUSANDS, _AFMOE_ASIAN, _DEEPSEEK_WORDS)),
    "spark2_5": WordRule((_DIGIT, _HAN_AND_KANA, rf"{_SIGNED_WORDS}|{_SYMBOLS}|[\r\n]|\s+(?!\S)|\s+")),
    "deepseek-coder": WordRule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, _DIGIT)),
    "deepseek-llm": WordRule(
        (r"[\r\n]", _DEEPSEEK_LETTERS, _DEEPSEEK_SIGNS, r"(?<!\s)\s+$", _DEEPSEEK_ASIAN, _DIGITS)
    ),
}
RULES = {name: rule for names, rule in _ROWS.items() for name in names.split()}

# By how the architecture's name begins, for the families whose models all share one rule.
_OF_FAMILIES = {
    "qwen35": "qwen35",
    "qwen2": "qwen2",
    "qwen3": "qwen2",
    "gpt-oss": "gpt-4o",
    "gptoss": "gpt-4o",
    "mistral3": "tekken",
}


def word_rule(keys: Keys, vocabulary: Vocabulary) -> WordRule:
    name = keys.get("tokenizer.ggml.pre", str)
    if name in (None, "", "default"):
        name = _implied(keys, vocabulary)
    if name not in RULES:
        raise SetupError(
            f"{keys.name} splits text by the rule {name[:64]!r} (tokenizer.ggml.pre), which peerd does not "
            "know. Use the safetensors model that it was made from."
        )
    return RULES[name]


def _implied(keys: Keys, vocabulary: Vocabulary) -> str:
    """The converter recorded no rule. llama.cpp then takes a general one, which gives the wrong tokens."""
    if vocabulary.ids.get("<|begin_of_text|>") == 128_000:
        return "llama-bpe"
    architecture = keys.get("general.architecture", str, "")
    for family, name in _OF_FAMILIES.items():
        if architecture.startswith(family):
            return name
    raise keys.invalid("it does not say how to split text (tokenizer.ggml.pre), as newer conversions do")
