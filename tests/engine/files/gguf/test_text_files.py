"""What each key of a file's metadata does to its text, on tiny vocabularies."""

import json
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from peerd.engine.files.gguf import tokenizer, vocabulary
from peerd.engine.files.gguf.text_files import text_files
from peerd.engine.files.gguf.vocabulary import Kind
from peerd.engine.files.gguf.word_rules import RULES
from peerd.protocol.errors import InvalidRequest, SetupError
from peerd.protocol.model import Sampling
from peerd.protocol.requests.chat import ReplyForm
from peerd.protocol.requests.options import check_options
from tests.dialects import WEATHER
from tests.engine.files.gguf.vocabularies import (
    LETTERS,
    byte_level,
    ggml,
    greeting,
    opened,
    sentencepiece,
    spelled,
)

ARCHITECTURE, TEMPLATE = "general.architecture", "tokenizer.chat_template"
SCHEME = "tokenizer.ggml.metaspace.prepend_scheme"
MARKERS = {"<start>": Kind.CONTROL, "<stop>": Kind.CONTROL}  # ids 257 and 258


def without(metadata, key):
    return {name: value for name, value in metadata.items() if name != f"tokenizer.ggml.{key}"}


def words(metadata, prompt):
    made = Tokenizer.from_buffer(text_files("model.gguf", metadata)["tokenizer.json"])
    return "|".join(prompt[start:end] for _, (start, end) in made.pre_tokenizer.pre_tokenize_str(prompt))


def ends(metadata):
    return {metadata["tokenizer.ggml.tokens"][token] for token in opened(metadata)[0].end_tokens}


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("gpt-2", "getURL|'|S| | 12345|;|\n|/|e|\u0301"),
        ("smollm", "getURL|'|S|  |1|2|3|4|5|;|\n|/|e|\u0301"),
        ("dbrx", "getURL|'S| | |123|45|;\n|/e|\u0301"),
        ("minicpm5", "getURL|'S|  |123|45|;\n|/e|\u0301"),
        ("deepseek-r1-qwen", "getURL|'S| | |1|2|3|4|5|;\n|/e|\u0301"),
        ("qwen35", "getURL|'S| | |1|2|3|4|5|;\n|/e\u0301"),
        ("seed-coder", "getURL|'S| | |1|2|3|4|5|;|\n|/e|\u0301"),
        ("tekken", "get|URL|'S| | |1|2|3|4|5|;\n/|e\u0301"),
        ("tekken-num3", "get|URL|'S| | |12|345|;\n/|e\u0301"),
        ("gpt-4o", "get|URL'S| | |123|45|;\n/|e\u0301"),
        ("kimi-k2", "get|URL'S| | |123|45|;\n|/e\u0301|\u4e2d\u6587|\u304b\u306a"),
        ("tiny_aya", "get|URL'S|  |12|345|;\n/|e\u0301|123|4|x"),
        ("afmoe", "getURL|'S|  |12|345|;\n|/e|\u0301|1|234|x"),
    ],
)
def test_each_rule_cuts_its_own_words(rule, expected):
    assert words(byte_level(pre=rule, bos_token_id=0), expected.replace("|", "")) == expected


@pytest.mark.parametrize("unnamed", [byte_level(pre="default"), without(byte_level(), "pre")])
def test_a_missing_rule_is_the_familys_or_is_refused(unnamed):
    prompt = "getURL'S 12345e\u0301"
    for family, rule in {"qwen3moe": "qwen2", "qwen35moe": "qwen35", "gptoss": "gpt-4o"}.items():
        assert words(unnamed | {ARCHITECTURE: family}, prompt) == words(byte_level(pre=rule), prompt)
    with pytest.raises(SetupError, match="does not say how to split text"):
        opened(unnamed | {ARCHITECTURE: "llama"})


def test_llama_3_is_known_by_its_tokens():
    filler = dict.fromkeys(map("t{}".format, range(257, 128_000)), Kind.NORMAL)
    metadata = byte_level(filler | {"<|begin_of_text|>": Kind.CONTROL}, bos_token_id=128_000)
    assert words(without(metadata, "pre"), "12345") == "123|45"


@pytest.mark.parametrize(("rule", "expected"), [("tekken", ["abc"]), ("dbrx", ["ab", "c"])])
def test_some_rules_take_a_whole_word_that_no_merge_makes(rule, expected):
    assert spelled(byte_level({"abc": Kind.NORMAL}, pre=rule, add_bos_token=False), "abc") == expected


def test_a_merge_counts_where_it_first_comes_and_strays_are_left_out():
    merges = ["#version: 0.2", "b c", "a b", "b c"]
    assert spelled(byte_level({"bc": Kind.NORMAL}, merges=merges), "abc") == ["a", "bc"]


def test_a_merge_that_looks_like_a_comment_still_merges():
    pieces = dict.fromkeys([*"#versions", *("#versions"[:end] for end in range(2, 10))], Kind.NORMAL)
    assert spelled(sentencepiece(pieces, add_space_prefix=False), "#versions") == ["#versions"]


def test_text_is_composed_only_if_the_file_says_so():
    assert spelled(byte_level() | {"tokenizer.ggml.normalizer.nfc": True}, "e\u0301") == ["Ã", "©"]
    assert spelled(byte_level(), "e\u0301") == ["e", "Ì", "ģ"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "<s> ▁a bc </s> ▁a"),
        (ggml(add_bos_token=False, add_eos_token=True), "▁a bc </s> ▁a </s>"),
        (ggml(add_space_prefix=False), "<s> a bc </s> a"),
        ({ARCHITECTURE: "gemma3"}, "<s> a bc </s> a"),
        ({SCHEME: "first"}, "<s> ▁a bc </s> a"),
        ({SCHEME: "never"}, "<s> a bc </s> a"),
        (ggml(model="gemma4", merges=["a b"], bos_token_id=1, add_bos_token=False), "<s> ab c </s> a"),
    ],
    ids=str,
)
def test_what_goes_around_a_sentencepiece_text(keys, expected):
    assert spelled(sentencepiece() | keys, "abc</s>a", first=True) == expected.split()


def test_a_character_without_a_token_becomes_bytes_or_else_unknown():
    assert spelled(sentencepiece(), "é") == ["▁", "<0xC3>", "<0xA9>"]
    no_bytes = ggml(model="llama", tokens=["<unk>", "<s>", "</s>", "▁"], token_type=[2, 3, 3, 1])
    assert spelled(no_bytes, "é") == ["▁", "<unk>"]


def test_user_defined_tokens_are_whole_and_shown_as_gemma_3s_spaces_are():
    metadata = sentencepiece({"  ": Kind.USER_DEFINED, "<think>": Kind.USER_DEFINED}, add_space_prefix=False)
    assert spelled(metadata, "<think>   a</s>") == ["<think>", "  ", "▁a", "</s>"]
    _, text = opened(metadata)
    assert text.decode(text.encode("<think>   a</s>", first=True)) == "<think>   a"


def test_unused_and_empty_tokens_keep_their_ids_but_have_no_text():
    extra = {"[PAD257]": Kind.UNUSED, "": Kind.NORMAL, "<last>": Kind.USER_DEFINED, "[PAD260]": Kind.UNUSED}
    _, text = opened(byte_level(extra))
    assert text.decode([256, 257, 258, 259, 260]) == "ab<last>"
    assert [token for token in text.encode("[PAD257]<last>[PAD260]", first=True) if token > 256] == [259]


def test_any_amount_of_padding_is_taken():
    padding = dict.fromkeys(map("[PAD{}]".format, range(vocabulary.MOST_MARKERS + 1)), Kind.UNUSED)
    assert spelled(byte_level(padding), "ab") == ["ab"]


def test_end_tokens_come_from_every_key_and_from_their_text():
    extra = dict.fromkeys(["<1>", "<2>", "<3>", "<4>", "<5>"], Kind.CONTROL)
    extra |= {"<|eot_id|>": Kind.NORMAL, "</s>": Kind.USER_DEFINED}
    metadata = byte_level(extra, eos_token_id=257, eot_token_id=258, eom_token_id=259, eos_token_ids=[260])
    assert ends(metadata) == {"<1>", "<2>", "<3>", "<4>", "<|eot_id|>"}
    assert spelled(metadata, "<|eot_id|>") == ["<|eot_id|>"]


def test_gpt_oss_goes_on_after_its_reasoning():
    extra = dict.fromkeys(["<|return|>", "<|end|>", "<|call|>"], Kind.CONTROL)
    assert ends(byte_level(extra, eos_token_id=257, eot_token_id=258)) == {"<|return|>", "<|call|>"}


@pytest.mark.parametrize(("rule", "expected"), [("glm4", {"<|user|>", "<|observation|>"}), ("dbrx", set())])
def test_only_glm_ends_its_turn_by_opening_the_next(rule, expected):
    extra = dict.fromkeys(["<|user|>", "<|observation|>", "<|assistant|>"], Kind.CONTROL)
    assert ends(byte_level(extra, pre=rule)) == expected


def test_a_comma_named_as_the_start_token_stays_text():
    _, text = opened(byte_level(bos_token_id=LETTERS.index(",")))
    assert text.decode(text.encode("a, b", first=True)) == "a, b"


@pytest.mark.parametrize(
    ("adds", "template", "expected"),
    [
        (True, "  {% if true %}{{ messages[0].content + eos_token }}{% endif %}", "<start>Hi<stop>"),
        (True, "{{ bos_token + messages[0].content }}", "<start>Hi"),
        (True, "<start>{{ messages[0].content }}", "<start>Hi"),
        (False, "{{ messages[0].content }}\udcff", "Hi?"),
    ],
)
def test_a_chat_has_the_start_token_once_if_texts_do(adds, template, expected):
    metadata = byte_level(MARKERS, bos_token_id=257, eos_token_id=258, add_bos_token=adds)
    assert greeting(opened(metadata | {TEMPLATE: template})[1]) == expected


def test_the_template_for_tools_is_used_only_with_tools():
    for_tools = (
        "{{ tools[0].function.name }} {{ messages[0].content }}"
        "{% for message in messages if message.tool_calls %}"
        "<tool_call>{{ message.tool_calls[0].function | tojson }}</tool_call>{% endfor %}"
    )
    _, text = opened(byte_level() | {TEMPLATE: "{{ 'plain' }}", f"{TEMPLATE}.tool_use": for_tools})
    assert greeting(text) == "plain"
    assert greeting(text, check_options({"tools": [WEATHER]})) == "weather Hi"


@pytest.mark.parametrize("keys", [{}, {TEMPLATE: ""}, {TEMPLATE: "chatml"}])
def test_without_a_template_there_are_only_plain_prompts(keys):
    _, text = opened(byte_level() | keys)
    assert text.encode("ab", first=True) == [256]
    with pytest.raises(InvalidRequest, match="no chat template"):
        greeting(text)


def test_sampling_defaults_are_those_that_the_makers_wrote():
    written = {"temp": 0.6, "top_p": 0.95, "min_p": 0.05, "penalty_repeat": 1.1}
    stored = {key: struct.unpack("f", struct.pack("f", value))[0] for key, value in written.items()}
    keys = {f"general.sampling.{key}": value for key, value in (stored | {"top_k": 20}).items()}
    assert opened(byte_level() | keys)[0].sampling == Sampling(0.6, 20, 0.95, 0.05, 1.1)
    assert opened(byte_level())[0].sampling == Sampling()


def test_a_token_too_long_for_grammars_stops_only_schemas():
    _, text = opened(byte_level({"🙂" * 500: Kind.USER_DEFINED}, eos_token_id=0))
    with pytest.raises(InvalidRequest, match="cannot follow a schema"):
        text.grammar(check_options({"json_schema": {}}), ReplyForm(), lambda: None)


def long_tokens(count, kind):
    return {f"{token:a<{vocabulary.TOKEN_CHARACTERS}}": kind for token in range(count)}


REFUSALS = {
    "the kind 'none'": {},
    r"the kind 'rw\\nkv'": byte_level(model="rw\nkv"),
    "the rule 'newest'": byte_level(pre="newest"),
    "no tokenizer.ggml.tokens": byte_level(tokens=[]),
    "no tokenizer.ggml.merges": without(byte_level(), "merges"),
    "merges do not fit": byte_level(merges=["x y"]),
    "tokens is not valid": byte_level(tokens=[1, 2]),
    "tokens is not valid .*length": byte_level(tokens=["a"] * (vocabulary.MOST_TOKENS + 1)),
    "token_type has 1 entries for 257 tokens": byte_level(token_type=[1]),
    "token_type is not valid": byte_level(token_type=[9] * 257),
    "scores has 1 entries": sentencepiece(scores=[0.0]),
    "scores is not valid": sentencepiece(scores=[float("nan")] * 300),
    "eos_token_id is not valid .*256": byte_level(eos_token_id=257),
    "bos_token_id should name": byte_level(add_bos_token=True),
    "tokens 0 and 2 are both 'a'": byte_level(tokens=["a", "b", "a"]),
    "token 257 is not valid UTF-8": byte_level({"a\udcff": Kind.NORMAL}),
    "token 257 is over 1,024 characters": byte_level({"a" * 1025: Kind.NORMAL}),
    "control, user-defined": byte_level({f"<{token}>": Kind.CONTROL for token in range(2**15 + 1)}),
    "characters in all": byte_level(long_tokens(1025, Kind.CONTROL)),
    f"over {tokenizer.SQUARED_LENGTHS:,}": sentencepiece(long_tokens(32, Kind.NORMAL)),
    "general.sampling.temp is not valid": byte_level() | {"general.sampling.temp": float("inf")},
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_names_the_file_and_the_cause(cause):
    with pytest.raises(SetupError, match=rf"model\.gguf.*{cause}.*\. Use "):
        text_files("model.gguf", REFUSALS[cause])


KEYS = [
    *ggml(**dict.fromkeys(["model", "pre", "tokens", "token_type", "scores", "merges", "eos_token_ids"])),
    *(f"tokenizer.ggml.{role}_token_id" for role in ("bos", "eos", "eot")),
    *(f"tokenizer.ggml.add_{what}" for what in ("bos_token", "eos_token", "space_prefix")),
    *(f"general.sampling.{key}" for key in ("temp", "top_k", "top_p", "min_p", "penalty_repeat")),
    *(ARCHITECTURE, "general.name", SCHEME, TEMPLATE, f"{TEMPLATE}.tool_use"),
]
NAMES = ["gpt2", "llama", "gemma4", "phi3", "first", "<|end|>", "<s>", "{{\udcff", "a b", *RULES]
TEXTS = st.text("ab ▁Ġ<>\n\0\udcff\uffff🙂", max_size=4) | st.sampled_from(NAMES)
ATOMS = [TEXTS, st.integers(-1, 7), st.integers(-(2**63), 2**64 - 1), st.floats(width=32), st.booleans()]
VALUES = st.one_of(*ATOMS, *(st.lists(atom, max_size=4) for atom in ATOMS))
SOUND = [byte_level, sentencepiece, lambda extra: sentencepiece(extra, model="gemma4", merges=["a b"])]


@settings(max_examples=400, deadline=None)
@given(
    st.sampled_from(SOUND),
    st.dictionaries(TEXTS, st.sampled_from(Kind), max_size=4),
    st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2),
)
def test_any_metadata_is_refused_or_gives_a_working_tokenizer(sound, extra, changes):
    metadata = sound(extra) | ggml(bos_token_id=1) | changes
    try:
        files = text_files("model.gguf", metadata)
    except SetupError as error:
        assert str(error).isprintable()
        return
    info, text = opened(metadata)
    ids = text.encode(" ab\n<s>🙂" + "".join(extra).replace("\udcff", ""), first=True)
    assert all(token < info.vocabulary for token in [*ids, *info.end_tokens])
    assert isinstance(text.decode(range(info.vocabulary)), str)
    made = Tokenizer.from_buffer(files["tokenizer.json"])
    for added in json.loads(files["tokenizer.json"])["added_tokens"]:
        assert made.token_to_id(added["content"]) == added["id"]
