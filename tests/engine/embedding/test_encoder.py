"""Embedding models against sentence-transformers, and those that are refused."""

import random
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer

from peerd.engine.embedding import onednn
from peerd.engine.embedding.encoder import load_encoder
from peerd.engine.embedding.inputs import Row, batches
from peerd.protocol import limits
from peerd.protocol.errors import InvalidRequest, SetupError, TooLong
from tests.encoders import MAX_TOKENS, TEXTS, WIDTH, amend, save_encoder, save_plain_encoder, write
from tests.engine.driving import quiet
from tests.engine.mock_hub import NAME

MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
PROMPT = {"prompts": {"query": "ask: ", "document": "keep: "}, "default_prompt_name": "query"}
DENSE = {"in_features": WIDTH, "out_features": 12}
LINEAR = {"in_features": 12, "out_features": 8, "bias": False, "use_residual": True}
STATED = {
    "every mode": {"pooling": {"pooling_mode": MODES[::-1]}, "steps": []},
    "switches": {"pooling": {"pooling_mode_lasttoken": True, "pooling_mode_cls_token": True}},
    "a prompt": {"model": PROMPT},
    "a prompt left out": {"model": PROMPT, "pooling": {"pooling_mode": MODES, "include_prompt": False}},
    "dense": {"steps": [DENSE, "Normalize", LINEAR | {"activation_function": "torch.nn.Identity"}]},
    "lower case": {"transformer": {"do_lower_case": True}},
    "cut vectors": {"model": {"truncate_dim": 5}},
    "cut on the left": {"truncation_side": "left"},
    "a decoder": {"family": "qwen3", "pooling": {"pooling_mode": "lasttoken"}, "padding_side": "left"},
    "half of T5": {"family": "t5"},
}


def load(model, admit=lambda memory: None):
    return load_encoder(str(model), 1, quiet, admit)


def embed(encoder, texts):
    return encoder.encode([encoder.inputs.row(text, "it", truncate=True) for text in texts], lambda: False)


def assert_agrees(model, texts=TEXTS):
    encoder, expected = load(model), SentenceTransformer(str(model), device="cpu").encode(texts)
    assert encoder.width == expected.shape[1]
    np.testing.assert_allclose(embed(encoder, texts), expected, atol=2e-5)


@pytest.mark.parametrize("name", STATED)
def test_what_a_checkpoint_states_is_honoured(name, tmp_path):
    assert_agrees(save_encoder(tmp_path, **STATED[name]))


def test_a_plain_encoder_is_pooled_by_its_mean(tmp_path):
    assert_agrees(save_plain_encoder(tmp_path), [*TEXTS, "long " * 20])


def test_what_sentence_transformers_saves_today_is_read(tmp_path):
    older = save_encoder(tmp_path / "older", steps=[DENSE, "Normalize"], model=PROMPT)
    SentenceTransformer(str(older)).save(str(tmp_path / "newer"), create_model_card=False)
    assert_agrees(tmp_path / "newer")


def test_a_real_model_agrees():
    texts = [*TEXTS, "Peers hold spans of blocks. " * 60, "[SEP] naïve 🙂\n\tdef f(x): return x"]
    assert_agrees("sentence-transformers/all-MiniLM-L6-v2", texts)


def test_robertas_unused_positions_are_not_offered(tmp_path):
    encoder = load(save_plain_encoder(tmp_path, "roberta"))
    assert encoder.inputs.max_tokens == 38
    assert embed(encoder, ["long " * 20]).shape == (1, WIDTH)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("shape", [(1, 1), (2, 8), (3, 111)])
def test_onednn_gives_the_same_products(shape):
    layer, states = torch.nn.Linear(8, 5).requires_grad_(False), torch.randn(*shape, 8)
    expected = layer(states)
    onednn.use_onednn(layer)
    torch.testing.assert_close(layer(states), expected)


def _without_a_tensor(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["encoder.layer.1.output.dense.weight"]
    save_file(weights, folder / "model.safetensors")


def _as_language_model(folder):
    (folder / "modules.json").unlink()
    amend(folder / "config.json", architectures=["BertLMHeadModel"])


def _with_module(kind, path=""):
    return lambda folder: write(folder / "modules.json", [{"type": kind, "path": path}])


def _amending(file, **settings):
    return lambda folder: amend(folder / file, **settings)


FAULTS = {
    "module own_code.Transformer": _with_module("own_code.Transformer"),
    "module sentence_transformers.models.CNN": _with_module("sentence_transformers.models.CNN"),
    "no Pooling": _with_module("sentence_transformers.models.Transformer"),
    "modules.json is not valid": _with_module("sentence_transformers.models.Transformer", "../other"),
    "pooling mode median": _amending("1_Pooling/config.json", pooling_mode="median"),
    "sets query_length": _amending("sentence_bert_config.json", query_length=32),
    "max_seq_length": _amending("sentence_bert_config.json", max_seq_length="long"),
    "activation own_code.Tanh": _amending("2_Dense/config.json", activation_function="own_code.Tanh"),
    "does not hold the weights": _amending("2_Dense/config.json", out_features=3),
    "takes 16 values, but is given 32": _amending("1_Pooling/config.json", pooling_mode=["cls", "max"]),
    "is a SparseEncoder": _amending("config_sentence_transformers.json", model_type="SparseEncoder"),
    "never runs a model's own code": _amending(
        "config.json", model_type="own", auto_map={"AutoModel": "a.B"}
    ),
    "is a language model": _as_language_model,
    "pickled weights": lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
    "no 2_Dense/model.safetensors": lambda folder: (folder / "2_Dense/model.safetensors").unlink(),
    "no 1_Pooling/config.json": lambda folder: shutil.rmtree(folder / "1_Pooling"),
    "no tokenizer.json": lambda folder: (folder / "tokenizer.json").unlink(),
    "cut short": lambda folder: (folder / "model.safetensors").write_bytes(b"\xff"),
    "lacks the tensor encoder.layer.1": _without_a_tensor,
}


@pytest.mark.parametrize("message", FAULTS)
def test_anything_else_is_refused_by_name(message, tmp_path):
    FAULTS[message](save_encoder(tmp_path, steps=[DENSE], model=PROMPT))
    with pytest.raises(SetupError, match=message):
        load(tmp_path)


def test_a_hub_model_is_sized_before_its_download_and_then_kept(hub, tmp_path):
    def refuse(memory):
        raise SetupError("too large")

    folder = hub.revisions["a" * 40] = save_encoder(tmp_path / "encoder", {"pooling_mode": "cls"})
    with pytest.raises(SetupError, match="too large"):
        load(NAME, refuse)
    assert hub.downloaded_weights() == []
    expected = embed(load(folder), TEXTS)
    np.testing.assert_array_equal(embed(load(NAME), TEXTS), expected)
    hub.revisions["b" * 40] = save_encoder(tmp_path / "newer")
    hub.requests.clear()
    np.testing.assert_array_equal(embed(load(NAME), TEXTS), expected)
    assert hub.requests == []


def test_huge_text_is_refused_or_cut_unread(tmp_path):
    inputs = load(save_encoder(tmp_path)).inputs
    text = "a" + " " * MAX_TOKENS * limits.EMBEDDING_TOKEN_CHARACTERS + "b"
    with pytest.raises(TooLong, match=f"{len(text)} characters"):
        inputs.row(text, "it", truncate=False)
    assert len(inputs.row(text, "it", truncate=True).tokens) == 3


def test_without_special_tokens_ids_and_empty_text_are_refused(tmp_path):
    inputs = load(save_encoder(tmp_path, framed=False)).inputs
    with pytest.raises(InvalidRequest, match="cannot be told from another tokenizer's"):
        inputs.row([5, 6], "it", truncate=False)
    with pytest.raises(InvalidRequest, match="no tokens"):
        inputs.row(" ", "it", truncate=False)


def test_an_abandoned_batch_stops_between_layers(tmp_path):
    encoder = load(save_encoder(tmp_path))
    with pytest.raises(InterruptedError):
        encoder.encode([encoder.inputs.row("a", "it", truncate=False)], iter([False, True]).__next__)


def test_batches_are_short_and_hold_little_padding():
    lengths = [2000, *random.Random(0).choices(range(1, 300), k=500)]
    groups = list(batches([Row(np.zeros(length, np.int32)) for length in lengths]))
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    padded = [len(group) * max(lengths[index] for index in group) for group in groups]
    assert max(padded[1:]) <= limits.EMBEDDING_BATCH_TOKENS
    assert sum(padded) < 1.02 * sum(lengths)
    assert len(groups) < len(lengths) / 2
