"""What tiny models cannot show: published sizes, odd keys, and the choice of padding."""

import pytest

from peerd.engine.files.gguf.contents import Contents, Tensor
from peerd.engine.llamacpp.renumbering import renumber, uncuttable
from peerd.protocol.model import Blocks

HEADS = "attention.head_count_kv"


def contents(architecture, keys, sizes=(), others=()):
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    metadata |= {"general.architecture": architecture, **dict(others)}
    tensors = {
        f"blk.{block}.ffn_up.weight": Tensor("F32", (1,), 0, 0, size) for block, size in enumerate(sizes)
    }
    return Contents(metadata, tensors, dict.fromkeys(metadata, 5))


def test_padding_is_the_smallest_block_that_may_follow():
    keys = {"block_count": 6, "leading_dense_block_count": 1, HEADS: [0, 0, 2, 0, 2, 2]}
    model = contents("lfm2moe", keys, sizes=[1, 5, 9, 4, 8, 9])
    assert renumber(model, Blocks(4, 6)).blocks == [4, 5, 3]
    assert renumber(model, Blocks(1, 3)).blocks == [1, 2]
    metadata, blocks, *_ = renumber(model, Blocks(0, 2))
    assert blocks == [0, 1, 4]
    assert metadata[f"lfm2moe.{HEADS}"] == (5, [0, 0, 2])
    assert metadata["lfm2moe.leading_dense_block_count"][1] == 1


def test_a_whole_model_only_loses_the_blocks_that_guess_ahead():
    keys = {"block_count": 4, "nextn_predict_layers": 1, "clamp": [1, 2, 3, 4]}
    model = contents("new", keys | {"rope.dimension_sections": [4, 2, 2, 0]})
    metadata, blocks, factors, _ = renumber(model, Blocks(0, 3))
    assert (blocks, factors) == ([0, 1, 2], {})
    assert {key: value for key, (_, value) in metadata.items()} == {
        "new.block_count": 3,
        "new.clamp": [1, 2, 3],
        "new.rope.dimension_sections": [4, 2, 2, 0],
    }


@pytest.mark.parametrize(("depth", "gating"), [(47, 2), (60, 1)])
def test_a_span_keeps_the_gating_that_is_guessed_from_the_depth(depth, gating):
    model = contents("deepseek2", {"block_count": depth, "vocab_size": 154_880})
    assert renumber(model, Blocks(0, 5)).metadata["deepseek2.expert_gating_func"][1] == gating


def test_a_span_is_not_taken_for_the_lite_model_of_48_blocks():
    model = contents("deepseek2", {"block_count": 61, "vocab_size": 128_256, "attention.q_lora_rank": 8})
    assert len(renumber(model, Blocks(0, 48)).blocks) == 49


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (contents("llama", {"block_count": 2, HEADS: [2, 4]}), f"differ in llama.{HEADS}"),
        (contents("llama", {"block_count": 3, HEADS: [2, 2]}), "one value for each block"),
        (contents("llama", {"block_count": 2}, others={"prism.hadamard.version": 1}), "rotated"),
        (contents("llama", {}), "lacks a key"),
        (contents("gpt-oss", {"block_count": 1 << 40}), "from 1 to 512"),
        (contents("glm4moe", {"block_count": 2, "leading_dense_block_count": "1"}), "wrong type"),
        (contents("gpt-oss", {"block_count": 2, "attention.sliding_window_pattern": "LG"}), "wrong type"),
        (contents("glm-dsa", {"block_count": 78, "context_length": 1 << 20}), "an earlier block"),
        (contents("mistral3", {"block_count": 2, "realtime_delay_tokens": 6}), "realtime_delay_tokens"),
        (contents("lfm2moe", {"block_count": 2, "leading_dense_block_count": 1, HEADS: [0, 2]}), "dense"),
    ],
)
def test_keys_that_forbid_a_cut(model, reason):
    assert reason in uncuttable(model)
