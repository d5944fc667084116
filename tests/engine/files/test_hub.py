"""Checkpoints on a mock Hub."""

import hashlib
import os
import shutil

import pytest
from huggingface_hub import constants

from peerd.engine.choice import EngineOptions
from peerd.engine.engines import footprint
from peerd.engine.files import hub_requests
from peerd.engine.files.checkpoint import open_checkpoint
from peerd.engine.files.sources import NAMED_TEMPLATES
from peerd.protocol.errors import SetupError
from tests.engine.driving import PATHS, checkpoint_of, load, quiet
from tests.engine.mock_hub import NAME, serve_proxy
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


def test_a_named_template_reaches_later_starts_and_joiners(hub, hub_folder):
    template = hub_folder / NAMED_TEMPLATES["tool_use"]
    template.parent.mkdir()
    template.write_text("{{ tools }}")
    first = checkpoint_of(NAME)
    for checkpoint in first, checkpoint_of(NAME), checkpoint_of(NAME, first.info.manifest):
        assert checkpoint.files[NAMED_TEMPLATES["tool_use"]].read_text() == "{{ tools }}"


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


def test_a_joiner_takes_the_swarms_revision(hub, tmp_path, own_cache):
    swarm = checkpoint_of(NAME).info.manifest
    shutil.rmtree(own_cache)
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


def test_a_silent_hub_is_given_up_on(hub, monkeypatch):
    monkeypatch.setattr(hub_requests, "ANSWER_SECONDS", 0.1)
    hub.stalls = lambda method, path: True
    with pytest.raises(SetupError, match="cannot be reached"):
        checkpoint_of(NAME)


def test_progress_can_abandon_a_stalled_download(hub):
    def interrupt(label, done, total):
        if ("GET", f"/{NAME}/resolve/{'a' * 40}/config.json") in hub.requests:
            raise KeyboardInterrupt

    hub.stalls = lambda method, path: method == "GET" and path.endswith("config.json")
    with pytest.raises(KeyboardInterrupt):
        open_checkpoint(NAME, progress=interrupt)


def damage(tmp_path, file):
    """Keeps its size, and keeps JSON valid."""
    (path,) = tmp_path.glob(f"cache/*/snapshots/*/{file}")
    path.write_bytes(path.read_bytes().replace(b"e", b"a", 1))


@pytest.mark.parametrize("known_from", ["swarm", "last start", "nowhere"])
@pytest.mark.parametrize("file", ["tokenizer.json", "config.json", "head.safetensors"])
def test_a_damaged_file_in_the_cache_is_named_and_fetched_again(
    hub, hub_folder, tmp_path, own_cache, capfd, file, known_from
):
    first = checkpoint_of(NAME)
    first.weights(quiet).read(NORM)
    damage(tmp_path, file)
    if known_from != "last start":
        shutil.rmtree(own_cache)
    again = checkpoint_of(NAME, first.info.manifest if known_from == "swarm" else None)
    assert again.info == first.info
    assert again.source.fetch(file, quiet).read_bytes() == (hub_folder / file).read_bytes()
    output, log = capfd.readouterr()
    assert not output and "damaged" in log and file in log


@pytest.mark.parametrize("remembered", [True, False])
def test_a_damaged_file_is_named_while_the_hub_is_down(hub, tmp_path, own_cache, remembered):
    checkpoint_of(NAME)
    damage(tmp_path, "tokenizer.json")
    if not remembered:
        shutil.rmtree(own_cache)
    hub.refusal = (503, "")
    with pytest.raises(SetupError, match=r"tokenizer\.json \w+ damaged.*cannot be reached"):
        checkpoint_of(NAME)


@pytest.mark.parametrize("salt", [b"", b"not the file's"])
def test_a_mirror_with_tags_of_its_own_serves_too(hub, hub_folder, salt):
    hub.tag = lambda data: hashlib.sha1(salt + data).hexdigest()
    assert checkpoint_of(NAME).info.manifest.digest == checkpoint_of(hub_folder).info.manifest.digest
    hub.refusal = (503, "")
    assert checkpoint_of(NAME).info.blocks == 4


@pytest.mark.parametrize("fetcher", ["founder", "joiner", "earlier release"])
def test_transformers_finds_by_name_and_offline_what_was_fetched(hub, tmp_path, monkeypatch, fetcher):
    import transformers

    checkpoint = checkpoint_of(NAME)
    if fetcher == "joiner":
        shutil.rmtree(tmp_path / "cache")
        checkpoint = checkpoint_of(NAME, checkpoint.info.manifest)
    checkpoint.fetch_weights(quiet)
    hub.requests.clear()
    if fetcher == "earlier release":
        shutil.rmtree(tmp_path / "cache" / "models--owner--tiny" / "refs")
        checkpoint_of(NAME).fetch_weights(quiet)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert len(transformers.AutoModelForCausalLM.from_pretrained(NAME).model.layers) == 4
    assert transformers.AutoTokenizer.from_pretrained(NAME).eos_token_id == 1
    assert hub.requests == []


@pytest.fixture
def newer(hub, tmp_path):
    """Main has moved on to a model of one block."""
    hub.revisions["b" * 40] = save_tiny_llama(tmp_path / "newer", blocks=1)
    hub.refs = {"v1.0": "a" * 40, "refs/pr/1": "a" * 40}


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/1", "a" * 40])
def test_each_revision_is_kept_apart_and_starts_again_without_the_hub(hub, newer, revision):
    def blocks():
        return [checkpoint_of(model).info.blocks for model in (f"{NAME}@{revision}", NAME)]

    assert blocks() == [4, 1]
    hub.requests.clear()
    assert (blocks(), hub.requests) == ([4, 1], [])


def test_a_joiner_of_an_older_revision_does_not_call_it_main(hub, newer, tmp_path):
    swarm = checkpoint_of(f"{NAME}@v1.0").info.manifest
    shutil.rmtree(tmp_path / "cache")
    assert checkpoint_of(NAME, swarm).info.blocks == 4
    assert checkpoint_of(NAME).info.blocks == 1


def test_a_revision_other_than_the_swarms_is_refused(hub, newer):
    swarm = checkpoint_of(NAME).info.manifest
    assert checkpoint_of(f"{NAME}@main", swarm).info.manifest == swarm
    with pytest.raises(SetupError, match=f"The swarm runs.*--revision {'b' * 40}"):
        checkpoint_of(f"{NAME}@v1.0", swarm)


def test_a_mirrors_bare_404_names_the_revision(hub):
    hub.refusal = (404, "")
    with pytest.raises(SetupError, match=f"no revision nope of {NAME}"):
        checkpoint_of(f"{NAME}@nope")


def test_a_cached_commit_starts_though_the_hub_denies_it(hub):
    first = checkpoint_of(NAME)
    first.fetch_weights(quiet)
    hub.refusal = (404, "")
    assert checkpoint_of(f"{NAME}@{'a' * 40}").info == first.info


def test_offline_mode_is_named(hub, monkeypatch):
    checkpoint = checkpoint_of(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SetupError, match=r"revision v2 .* Unset HF_HUB_OFFLINE"):
        checkpoint_of(f"{NAME}@v2")
    with pytest.raises(SetupError, match="Unset HF_HUB_OFFLINE"):
        checkpoint.fetch_weights(quiet)


def test_a_dead_proxy_is_named_without_its_password(hub, monkeypatch):
    for variable in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(variable)
    with serve_proxy(hub) as address:
        monkeypatch.setenv("ALL_PROXY", f"socks5://me:secret@{address}")
    with pytest.raises(SetupError, match="the proxy in ALL_PROXY") as refusal:
        checkpoint_of(NAME)
    assert "secret" not in str(refusal.value)


def test_revisions_that_cannot_be(hub, hub_folder):
    for model, message in [
        (f"{NAME}@v9", "has no revision v9"),
        (f"{NAME}@", "is not a revision"),
        (f"{NAME}@../up", "is not a revision"),
        (f"{NAME}@one@two", "is not a revision"),
        (f"{hub_folder}@main", "is a folder, which has no revisions"),
    ]:
        with pytest.raises(SetupError, match=message):
            checkpoint_of(model)
