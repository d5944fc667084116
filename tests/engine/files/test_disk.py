"""What peerd stores, and what it frees."""

import os
from pathlib import Path

import huggingface_hub
import pytest

from peerd.daemon.disk import list_models, pull_model, remove_model
from peerd.engine.choice import EngineOptions
from peerd.engine.engines import load_engine
from peerd.engine.files.disk.freeing import OverLimit, trim
from peerd.engine.files.disk.records import note_unloaded
from peerd.engine.files.disk.tenancy import tenancy
from peerd.protocol.errors import InvalidRequest
from peerd.protocol.model import Blocks
from tests.engine.driving import checkpoint_of, quiet
from tests.engine.mock_hub import NAME
from tests.tiny_gguf import save_tiny_gguf

BLOCK = Blocks(1, 2)


def sizes():
    return {model.name: model.bytes for model in list_models().models}


def test_rm_frees_what_peerd_downloaded_and_nothing_that_another_program_did(hub, hub_folder, tmp_path):
    theirs = Path(huggingface_hub.hf_hub_download(NAME, "block-0.safetensors"))
    pulled = pull_model(NAME, quiet)
    size = sum(path.stat().st_size for path in hub_folder.iterdir())
    assert (pulled.bytes, pulled.other_bytes) == (size - theirs.stat().st_size, theirs.stat().st_size)

    hub.revisions["b" * 40] = hub_folder
    linked = Path(huggingface_hub.hf_hub_download(NAME, "block-1.safetensors"))
    replaced = theirs.with_name("block-2.safetensors")
    replaced.unlink()
    replaced.write_text("the user's own")
    assert remove_model("TINY").freed_bytes == size - 3 * theirs.stat().st_size
    left = set((tmp_path / "cache").glob("*/snapshots/*/*"))
    assert left == {theirs, linked, theirs.with_name(linked.name), replaced} and all(map(Path.exists, left))
    assert len(list((tmp_path / "cache").glob("*/blobs/*"))) == 3
    with pytest.raises(InvalidRequest, match=f"no model {NAME} is on this disk"):
        remove_model(NAME)


def test_rm_of_a_users_folder_frees_only_the_quantised_copy_and_not_while_it_runs(tiny, own_cache):
    before = sorted(tiny.iterdir())
    with tenancy():
        load_engine(checkpoint_of(tiny), BLOCK, EngineOptions(1, quantize="int8"), quiet)
        with pytest.raises(InvalidRequest, match="a running peer uses"):
            remove_model(str(tiny))
    (model,) = list_models().models
    assert remove_model(model.id[:5]).freed_bytes == model.bytes > 100_000
    assert (sorted(tiny.iterdir()), list(own_cache.glob("quantized/*"))) == (before, [])


def test_the_limit_evicts_the_least_recently_used_and_never_what_is_in_use(hub, hub_folder, own_cache):
    kinds = ("Q8_0", "Q4_0", "Q4_1")
    old, recent, new = (f"{NAME}:{kind}" for kind in kinds)
    for kind in kinds:
        save_tiny_gguf(hub_folder / f"tiny-{kind}.gguf", kind)
    for name in (recent, old):
        checkpoint_of(name).prefetch(BLOCK, quiet)
    os.utime(own_cache / "models" / f"{checkpoint_of(old).info.manifest.digest}.json", (1, 1))
    before = sizes()
    with tenancy(limit := list_models().total_bytes):
        (running := checkpoint_of(new)).prefetch(BLOCK, quiet)
        assert sizes()[recent] == before[recent] and sizes()[old] < before[old]
        assert list_models().total_bytes <= limit

        before = sizes()
        with pytest.raises(OverLimit, match="Raise --disk"):
            running.prefetch(Blocks(2, 4), quiet)
        assert sizes() == before

        note_unloaded(running.info.manifest)
        running.prefetch(Blocks(2, 4), quiet)
        assert running.blocks_on_disk(tied=True) == [Blocks(2, 4)]
        with tenancy(1):
            trim()
        assert (list(sizes()), running.blocks_on_disk(tied=True)) == ([new], [Blocks(2, 4)])


def test_a_whole_download_and_a_quantised_copy_keep_to_the_limit(hub, tiny):
    with tenancy(50_000):
        with pytest.raises(OverLimit, match=r"no room for embedding\.safetensors"):
            checkpoint_of(NAME).fetch_weights(quiet)
        load_engine(checkpoint_of(tiny), BLOCK, EngineOptions(1, quantize="int8"), quiet)
        assert list_models().total_bytes <= 50_000
