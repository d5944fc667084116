"""The forms that checkpoints come in, and folders that hold only part of one."""

import hashlib
import shutil

import pytest
import safetensors.torch
import torch

from peerd.engine.files.shards import files_of_span
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks
from tests.engine.driving import checkpoint_of, greedy, load, split
from tests.engine.mock_hub import NAME
from tests.models import save_tiny_llama

pytestmark = pytest.mark.usefixtures("own_cache")

PROMPT = [5, 80, 200, 17]


@pytest.mark.parametrize(
    ("dtype", "tied", "ends"),
    [("bfloat16", True, 1), ("float16", False, [1, 7]), ("float32", True, [7, 1, 9])],
)
def test_a_split_from_the_hub_answers_as_transformers_does(hub, tmp_path, dtype, tied, ends):
    from transformers import AutoModelForCausalLM

    folder = save_tiny_llama(
        tmp_path / "kind", blocks=2, sharded=True, tied=tied, torch_dtype=dtype, eos_token_id=ends
    )
    for path in folder.glob("*.safetensors"):
        tensors = safetensors.torch.load(path.read_bytes())
        safetensors.torch.save_file({n: t.to(getattr(torch, dtype)) for n, t in tensors.items()}, path)
    hub.revisions = {"b" * 40: folder}
    tokens = greedy(split(NAME, [0, 1, 2], "auto"), PROMPT, 6)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert reference(torch.tensor([PROMPT + tokens])).logits[0, 3:-1].argmax(-1).tolist() == tokens
    assert checkpoint_of(NAME).info.end_tokens == set(ends if isinstance(ends, list) else [ends])


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("span", [(0, 1), (1, 3), (3, 4), (0, 4)], ids=str)
def test_the_estimated_files_are_those_that_a_span_downloads(hub, hub_folder, span, tied):
    save_tiny_llama(hub_folder, blocks=4, sharded=True, tied=tied)
    load(NAME, *span)
    estimate = files_of_span(checkpoint_of(NAME).shards, Blocks(*span), 4, tied=tied)
    assert sorted(file.removesuffix(".safetensors") for file in estimate) == hub.downloaded_weights()


@pytest.mark.parametrize("stand_in", ["checksums", "pointer"])
def test_a_first_peer_needs_only_the_hashes_of_foreign_shards(hub_folder, stand_in):
    whole, shard = checkpoint_of(hub_folder).info.manifest, hub_folder / "block-3.safetensors"
    digest, size = hashlib.sha256(shard.read_bytes()).hexdigest(), shard.stat().st_size
    shard.unlink()
    with pytest.raises(SetupError, match=r"lacks block-3\.safetensors.*--join.*SHA256SUMS"):
        checkpoint_of(hub_folder)
    if stand_in == "checksums":
        (hub_folder / "SHA256SUMS").write_text(f"{'0' * 64}  other\r\n{digest} *./{shard.name}\r\n")
    else:
        shard.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{digest}\nsize {size}\n")
    assert checkpoint_of(hub_folder).info.manifest == whole
    assert load(hub_folder, 0, 3).info.blocks == Blocks(0, 3)
    with pytest.raises(SetupError, match=r"block-3\.safetensors"):
        load(hub_folder, 3, 4)


def test_a_shard_that_is_cut_short_stops_only_the_joiner_that_needs_it(hub_folder):
    swarm, shard = checkpoint_of(hub_folder).info.manifest, hub_folder / "block-3.safetensors"
    shard.write_bytes(shard.read_bytes()[:-10])
    weights = checkpoint_of(hub_folder, swarm).weights(lambda *_: None)
    assert weights.read("model.layers.2.input_layernorm.weight").shape == (128,)
    with pytest.raises(SetupError, match=r"block-3\.safetensors is cut short"):
        weights.read("model.layers.3.input_layernorm.weight")


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("pytorch_model.bin", r"only pickled weights \(pytorch_model\.bin\).*save_pretrained"),
        ("adapter_config.json", "an adapter"),
        ("model-00001-of-00002.safetensors", r"no model\.safetensors\.index\.json"),
    ],
)
def test_other_formats_say_what_to_use_and_are_not_downloaded(hub, hub_folder, file, message):
    shutil.rmtree(hub_folder)
    hub_folder.mkdir()
    (hub_folder / file).write_text("never read")
    for model in (hub_folder, NAME):
        with pytest.raises(SetupError, match=message):
            checkpoint_of(model)
    assert hub.requests == [("GET", f"/api/models/{NAME}")]
