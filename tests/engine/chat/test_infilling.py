"""A gap is asked for in each model's own tokens."""

import pytest

from peerd.engine.files.gguf.vocabulary import Kind
from peerd.protocol.errors import InvalidRequest
from tests.engine.files.gguf.vocabularies import byte_level, opened, sentencepiece, shipped

DEEPSEEK = [f"<\uff5cfim\u2581{word}\uff5c>" for word in ("begin", "hole", "end")]


def controls(names):
    return dict.fromkeys(names.split(), Kind.CONTROL)


def gap(metadata):
    text, names = opened(metadata)[1], metadata["tokenizer.ggml.tokens"]
    prompt = " ".join(names[token] for token in text.encode_gap("a", "b", first=True))
    return prompt, {names[token] for token in text.gap_ends()}


@pytest.mark.parametrize(
    ("name", "prompt", "end"),
    [
        ("starcoder", "<fim_prefix> a <fim_suffix> b <fim_middle>", "<|endoftext|>"),
        (
            "deepseek-coder",
            "<\uff5cbegin\u2581of\u2581sentence\uff5c> {} a {} b {}".format(*DEEPSEEK),
            DEEPSEEK[0],
        ),
    ],
)
def test_real_vocabularies(name, prompt, end):
    made, ends = gap(shipped(name))
    assert made == prompt
    assert end in ends


def test_qwens_fill_also_ends_at_padding_and_at_the_next_file():
    prompt, ends = gap(
        byte_level(controls("<|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|> <|file_sep|>"))
    )
    assert prompt == "<|fim_prefix|> a <|fim_suffix|> b <|fim_middle|>"
    assert {"<|fim_pad|>", "<|file_sep|>"} <= ends


def test_sentencepiece_puts_its_space_before_the_prefix_alone():
    prompt, ends = gap(sentencepiece(controls("▁<PRE> ▁<SUF> ▁<MID> ▁<EOT>")))
    assert prompt == "<s> ▁<PRE> ▁a ▁<SUF> b ▁<MID>"
    assert "▁<EOT>" in ends


def test_codestral_takes_the_suffix_first():
    keys = {"fim_pre_token_id": 266, "fim_mid_token_id": 267, "fim_suf_token_id": 268}
    assert (
        gap(sentencepiece(controls("[PREFIX] [MIDDLE] [SUFFIX]"), **keys))[0] == "<s> [SUFFIX] b [PREFIX] ▁a"
    )


@pytest.mark.parametrize("roles", [("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle")])
def test_a_gguf_file_may_name_markers_that_are_not_known(roles):
    keys = {f"{role}_token_id": token for token, role in enumerate(roles, 257)}
    assert gap(byte_level(controls("<p> <s> <m>"), **keys))[0] == "<p> a <s> b <m>"


def test_a_model_without_markers_refuses_a_suffix_by_name():
    with pytest.raises(InvalidRequest, match=r"^suffix needs a model with fill-in-the-middle tokens"):
        gap(byte_level())
