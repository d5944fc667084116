"""Each rule for words, and the end tokens, against llama.cpp's own tokenizer."""

import contextlib
import functools
import json
import re

import gguf
import pytest
from tokenizers import Tokenizer, pre_tokenizers

from bench.llama.build import source
from peerd.engine.files.gguf.text_files import text_files
from peerd.engine.files.gguf.vocabulary import Kind
from peerd.engine.files.gguf.word_rules import RULES
from tests.engine.files.gguf.vocabularies import LETTERS, byte_level

llama_cpp = pytest.importorskip("llama_cpp")

PROMPTS = [
    *("1234567 89", "a 1000,25.5", "x  12345", "1234x", "٣٤٥٦ ½"),
    *("it's I'LL", "we'Re 'tis", "getURL", "ÉcoleÉté", "Да нет", "a b c.d"),
    *("a   b", "a \t b  ", "a\n\n b", " \r\n \nx", "a" + " " * 11 + "b", "a\u00a0\u3000b"),
    *("中文abc", "a 中，文。", "かなカ中", "한글 가a", "ไทย", "ㄅ中…"),
    *("🦙 😶‍🌫", "e\u0301a", "हिंदी", "a\u200cb"),
    *("f(x);\n/y", "a.\n\nb", "$a+=`b`", " _a->b|c", "#if !x?"),
]
# Where llama.cpp only approximates the pattern that the models were trained with.
APPROXIMATED = {
    "ÉcoleÉté": "tekken pixtral tekken-num3 gpt-4o llama4 kanana2 talkie minimax-m2 inkling2 "
    "tiny_aya cohere2moe youtu kimi-k2 flint",
    "getURL": "tiny_aya cohere2moe youtu kimi-k2 flint",
    "e\u0301a": "kimi-k2",
    "हिंदी": "kimi-k2",
    "x  12345": "tiny_aya cohere2moe afmoe",
    "1234x": "tiny_aya cohere2moe",
    "٣٤٥٦ ½": "superbpe",
    "a\u00a0\u3000b": "deepseek-coder deepseek-llm",
}
# Of encoders and speech, or not byte-level, or no rule at all.
LEFT_OUT = r"jina.*|.*bert.*|.*embed.*|whitespace|soprano|zonos3|gemma4|sarvam-moe|domyn-small|default"
UNMERGED = "qqq"


@functools.cache
def telling_vocabulary():
    """Any two neighbours in a prompt merge, so that each word is one token and every cut shows."""
    to_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    texts = [to_letters(prompt)[0][0] for prompt in PROMPTS]
    runs = {text[start:end] for text in texts for end in range(len(text) + 1) for start in range(end - 1)}
    runs = sorted(runs, key=lambda run: (len(run), run))
    merges = [f"{run[:cut]} {run[cut:]}" for run in runs for cut in range(1, len(run))]
    extra = dict.fromkeys([*runs, UNMERGED], Kind.NORMAL) | {"<start>": Kind.CONTROL}
    metadata = byte_level(extra, merges=merges)
    return metadata | {"tokenizer.ggml.bos_token_id": len(metadata["tokenizer.ggml.tokens"]) - 1}


@contextlib.contextmanager
def their_vocabulary(metadata, folder):
    writer = gguf.GGUFWriter(path := folder / "vocabulary.gguf", "llama")
    for key, value in metadata.items():
        {list: writer.add_array, str: writer.add_string, int: writer.add_uint32}[type(value)](key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    options = llama_cpp.llama_model_default_params()
    options.vocab_only = True
    model = llama_cpp.llama_model_load_from_file(bytes(path), options)
    assert model
    try:
        yield llama_cpp.llama_model_get_vocab(model)
    finally:
        llama_cpp.llama_model_free(model)


def their_ids(vocabulary, prompt):
    data = prompt.encode()
    ids = (llama_cpp.llama_token * (len(data) + 2))()
    return ids[: llama_cpp.llama_tokenize(vocabulary, data, len(data), ids, len(ids), True, True)]


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_gives_llama_cpps_ids(rule, tmp_path):
    metadata = telling_vocabulary() | {"tokenizer.ggml.pre": rule}
    ours = Tokenizer.from_buffer(text_files("model.gguf", metadata)["tokenizer.json"])
    with their_vocabulary(metadata, tmp_path) as theirs:
        differing = {
            each for each in [*PROMPTS, UNMERGED] if ours.encode(each).ids != their_ids(theirs, each)
        }
    assert differing == {prompt for prompt, rules in APPROXIMATED.items() if rule in rules.split()}


def test_every_rule_of_a_byte_level_language_model_is_known():
    names = set(re.findall(r'tokenizer_pre == "(.+?)"', (source() / "src" / "llama-vocab.cpp").read_text()))
    assert {name for name in names if not re.fullmatch(LEFT_OUT, name)} == RULES.keys()


@pytest.mark.parametrize(
    ("rule", "markers"),
    [
        ("kimi-k2", "[EOS] [BOS] [EOT] [PAD] <|im_end|> <|im_middle|>"),
        ("minimax-m2", "<|endoftext|> ]~!b[ ]~b] [e~[ <fim_pad> <reponame>"),
        ("solar-open", "<|endoftext|> <|begin|> <|end|> <|flush|> <|calls|>"),
        ("k2-horizon", "<|endoftext|> <|ifm|im_start|> <|ifm|im_end|>"),
        ("flint", "<|endoftext|> <|user|> <|assistant|> <|observation|>"),
        ("llama4", "<|end_of_text|> <|header_end|> <|eot|>"),
    ],
)
def test_end_tokens_are_llama_cpps(rule, markers, tmp_path):
    extra, first = dict.fromkeys(markers.split(), Kind.CONTROL), len(LETTERS) + 1
    metadata = byte_level(extra, pre=rule, eos_token_id=first)
    ours = json.loads(text_files("model.gguf", metadata)["generation_config.json"])["eos_token_id"]
    with their_vocabulary(metadata, tmp_path) as theirs:
        ends = [token for token in range(first + len(extra)) if llama_cpp.llama_vocab_is_eog(theirs, token)]
    assert ours == ends and len(ends) > 1
