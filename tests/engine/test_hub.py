"""Checkpoints on a mock Hub."""

import shutil

import pytest

from peerd.engine import hub_requests
from peerd.engine.checkpoint import open_checkpoint
from peerd.engine.loading import EngineOptions, footprint
from peerd.protocol.errors import SetupError
from tests.engine.driving import PATHS, checkpoint_of, load, quiet
from tests.engine.mock_hub import NAME
from tests.models import save_tiny_llama

NORM = "model.norm.weight"


@pytest.mark.parametrize("listed", [True, False])
def test_a_hub_model_has_its_folders_digest_without_downloading_weights(hub, hub_folder, listed):
    hub.lists_hashes = listed
    checkpoint = checkpoint_of(NAME)
    for path in PATHS:
        footprint(checkpoint, EngineOptions(1, path))
    assert checkpoint.info.manifest.digest == checkpoint_of(hub_folder).info.manifest.digest
    assert checkpoint.info.manifest.revision == "a" * 40
    sizes = {path.name: path.stat().st_size for path in hub_folder.glob("*.safetensors")}
    assert checkpoint_of(NAME).source.sizes(checkpoint.weight_files, quiet) == sizes
    assert hub.downloaded_weights() == []


@pytest.mark.parametrize("path", PATHS)
def test_only_the_spans_shards_are_downloaded(hub, path):
    load(NAME, 1, 3, path)
    assert hub.downloaded_weights() == ["block-1", "block-2"]


def test_downloads_report_through_progress_alone(hub, hub_folder, capfd):
    reports = []
    checkpoint_of(NAME).weights(lambda *report: reports.append(report)).read(NORM)
    size = (hub_folder / "head.safetensors").stat().st_size
    assert ("Downloading head.safetensors", size, size) in reports
    assert capfd.readouterr() == ("", "")


def test_a_cached_model_starts_without_the_hub(hub):
    first = checkpoint_of(NAME)
    first.weights(quiet).read(NORM)
    hub.requests.clear()
    again = checkpoint_of(NAME)
    again.weights(quiet).read(NORM)
    assert (again.info, hub.requests) == (first.info, [])


def test_a_model_that_another_program_cached_starts_while_the_hub_is_down(hub, hub_folder, tmp_path):
    cache = tmp_path / "cache" / "models--owner--tiny"
    shutil.copytree(hub_folder, cache / "snapshots" / ("a" * 40))
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text("a" * 40)
    hub.refusal = (503, "")
    assert checkpoint_of(NAME).info.manifest.digest == checkpoint_of(hub_folder).info.manifest.digest


def test_a_joiner_takes_the_swarms_revision(hub, tmp_path, own_facts):
    swarm = checkpoint_of(NAME).info.manifest
    shutil.rmtree(own_facts)
    shutil.rmtree(tmp_path / "cache")
    hub.revisions["b" * 40] = save_tiny_llama(tmp_path / "newer", blocks=1)
    assert checkpoint_of(NAME).info.blocks == 1
    assert checkpoint_of(NAME, swarm).info.manifest == swarm


def test_weights_that_differ_from_the_manifest_are_not_loaded(hub, hub_folder):
    checkpoint = checkpoint_of(NAME)
    save_tiny_llama(hub_folder, blocks=4, sharded=True, seed=1)
    with pytest.raises(SetupError, match=r"head\.safetensors does not have the hash"):
        checkpoint.weights(quiet).read(NORM)


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ((401, "RepoNotFound"), "no such model.*Check the spelling"),
        ((403, "GatedRepo"), "is gated.*HF_TOKEN"),
        ((500, ""), "cannot be reached.*500"),
    ],
)
def test_the_hubs_refusals_are_explained(hub, refusal, message):
    hub.refusal = refusal
    with pytest.raises(SetupError, match=message):
        checkpoint_of(NAME)


@pytest.mark.parametrize("silent_on", ["GET", "HEAD"])
def test_a_silent_hub_is_given_up_on(hub, monkeypatch, silent_on):
    monkeypatch.setattr(hub_requests, "ANSWER_SECONDS", 0.3)
    hub.stalls = lambda method, path: method == silent_on
    with pytest.raises(SetupError, match="cannot be reached"):
        checkpoint_of(NAME)


def test_progress_can_abandon_a_stalled_download(hub):
    def interrupt(label, done, total):
        if ("GET", f"/{NAME}/resolve/{'a' * 40}/config.json") in hub.requests:
            raise KeyboardInterrupt

    hub.stalls = lambda method, path: method == "GET" and path.endswith("config.json")
    with pytest.raises(KeyboardInterrupt):
        open_checkpoint(NAME, progress=interrupt)
