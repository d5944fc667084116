"""Checkpoints in folders."""

import hashlib
import json
import os
import shutil

import pytest
import safetensors.torch

from peerd.engine.files.checkpoint import open_checkpoint
from peerd.engine.files.weights import to_float32
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Sampling
from tests.engine.driving import checkpoint_of, quiet
from tests.models import CHAT_MODEL, GPT2_MODEL, save_tiny_llama

pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.fixture
def folder(tmp_path):
    return save_tiny_llama(tmp_path / "model", blocks=2)


def test_real_models_are_described():
    infos = [checkpoint_of(name).info for name in (CHAT_MODEL, GPT2_MODEL)]
    assert [
        (info.blocks, info.vocabulary, info.context, info.end_tokens, info.sampling) for info in infos
    ] == [
        (30, 49152, 8192, {2}, Sampling()),
        (6, 50257, 1024, {50256}, Sampling()),
    ]


def test_defaults_come_from_the_generation_config(folder):
    path = folder / "generation_config.json"
    options = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.1}
    path.write_text(json.dumps(options | {"eos_token_id": [5, 6]}), encoding="utf-8-sig")
    info = checkpoint_of(folder).info
    assert (info.sampling, info.end_tokens) == (Sampling(**options), {1, 5, 6})
    path.write_text('{"do_sample": false}')
    assert checkpoint_of(folder).info.sampling == Sampling(temperature=0)


def test_longrope_is_kept_within_its_original_context(tmp_path):
    save_tiny_llama(
        tmp_path, blocks=1, rope_scaling={"type": "longrope"}, original_max_position_embeddings=64
    )
    assert checkpoint_of(tmp_path).info.context == 64


def test_the_manifest_hashes_the_files_that_shape_answers(folder):
    hashes = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}
    (folder / "README.md").write_text("A model")
    assert checkpoint_of(folder).info.manifest.files == hashes


def test_weights_are_hashed_again_only_after_a_change(folder):
    def hashed():
        labels = []
        open_checkpoint(str(folder), progress=lambda label, *_: labels.append(label))
        return "Checking model.safetensors" in labels

    assert [hashed(), hashed()] == [True, False]
    os.utime(folder / "model.safetensors", (1, 1))
    assert hashed()


def test_a_copy_joins_and_other_weights_are_refused_with_both_named(folder, tmp_path):
    swarm = checkpoint_of(folder).info.manifest
    assert (
        checkpoint_of(shutil.copytree(folder, tmp_path / "copy"), swarm).info.manifest.digest == swarm.digest
    )
    other = save_tiny_llama(tmp_path / "other", blocks=2, seed=1)
    with pytest.raises(SetupError, match=r"differ in model\.safetensors\.") as refusal:
        checkpoint_of(other, swarm)
    assert str(swarm) in str(refusal.value) and str(other) in str(refusal.value)


def test_only_a_joiner_may_lack_the_shards_of_others(tmp_path):
    swarm = checkpoint_of(save_tiny_llama(tmp_path, blocks=2, sharded=True)).info.manifest
    (tmp_path / "block-1.safetensors").unlink()
    with pytest.raises(SetupError, match=r"lacks block-1\.safetensors"):
        checkpoint_of(tmp_path)
    weights = checkpoint_of(tmp_path, swarm).weights(quiet)
    assert weights.describe("model.layers.0.mlp.up_proj.weight") == ("bfloat16", (256, 128))
    with pytest.raises(SetupError, match=r"lacks block-1\.safetensors"):
        weights.read("model.layers.1.mlp.up_proj.weight")


@pytest.mark.parametrize("rows", [(0, None), (3, 9), (100, 10_000), (5, 5)], ids=str)
def test_rows_are_read_as_safetensors_reads_them(folder, rows):
    weights = checkpoint_of(folder).weights(quiet)
    for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items():
        assert to_float32(weights.read(name, *rows)).tolist() == tensor[slice(*rows)].float().tolist()


@pytest.mark.parametrize(
    ("file", "spoil", "message"),
    [
        ("model.safetensors", None, r"has no model\.safetensors"),
        ("model.safetensors", lambda data: data[:-1], r"model\.safetensors is cut short"),
        ("model.safetensors", lambda data: data[:20], "cut short"),
        ("model.safetensors", lambda data: b"", "cut short"),
        ("model.safetensors", lambda data: b"version https://git-lfs", "Git LFS"),
        ("model.safetensors", lambda data: data.replace(b"{", b"?", 1), "damaged header"),
        ("model.safetensors", lambda data: data.replace(b"[320,", b"[321,", 1), "does not fit its shape"),
        ("config.json", None, r"no config\.json"),
        ("config.json", lambda data: data[:-1], r"config\.json is not valid"),
        ("config.json", lambda data: b"{}", "no number of layers"),
        ("config.json", lambda data: b'{"n_layer": "six"}', "n_layer"),
        ("config.json", lambda data: b'{"quantization_config": {"bits": 4}}', "already quantised"),
        ("config.json", lambda data: b'{"is_encoder_decoder": true}', "decoder-only"),
        ("generation_config.json", lambda data: b'{"top_p": 7}', "top_p"),
        ("tokenizer.json", None, r"no tokenizer\.json"),
    ],
)
def test_a_spoiled_file_is_named(folder, file, spoil, message):
    path = folder / file
    if spoil:
        path.write_bytes(spoil(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(SetupError, match=message):
        checkpoint_of(folder)


def test_an_index_cannot_point_outside_its_folder(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    index = {"weight_map": {"model.norm.weight": "../outside.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(SetupError, match=r"index\.json is not valid"):
        checkpoint_of(folder)


def test_names_that_cannot_be_models(folder):
    for name, message in [
        (folder / "absent", "There is no folder"),
        ("./absent", "There is no folder"),
        (folder / "config.json", "is a file"),
        ("two words", "neither a folder nor a Hub name"),
        ("", "neither a folder nor a Hub name"),
    ]:
        with pytest.raises(SetupError, match=message):
            checkpoint_of(name)


def test_weights_replaced_by_others_of_the_same_size_and_date_are_another_model(tmp_path):
    digests = set()
    for seed in range(2):
        save_tiny_llama(tmp_path, seed=seed)
        os.utime(tmp_path / "model.safetensors", (0, 0))
        digests.add(checkpoint_of(tmp_path).info.manifest.digest)
    assert len(digests) == 2
