"""GGUF models on a mock Hub: which one a name means, and what is fetched, kept and checked."""

import errno
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from peerd.engine.files.checkpoint import outline_checkpoint
from peerd.engine.files.gguf.sources import file_names, ranges
from peerd.engine.files.gguf.weights import tensors_of_span
from peerd.engine.files.hub_requests import HubUnreachable
from peerd.engine.files.pieces import store
from peerd.protocol.errors import OtherModel, SetupError
from peerd.protocol.model import Blocks
from tests.engine.driving import checkpoint_of, quiet
from tests.engine.mock_hub import NAME
from tests.tiny_gguf import save_tiny_gguf, spoil

MODEL, FILE, TENSOR, SPAN = f"{NAME}:Q8_0", "tiny-Q8_0.gguf", "blk.1.ffn_up.weight", Blocks(1, 2)


@pytest.fixture
def hub_folder(tmp_path):
    save_tiny_gguf(tmp_path / "model" / FILE)
    save_tiny_gguf(tmp_path / "model" / "Q4_0" / "tiny-Q4_0.gguf", "Q4_0", parts=2)
    (tmp_path / "model" / "mmproj-tiny-Q4_K_M.gguf").write_text("never read")
    return tmp_path / "model"


@pytest.fixture
def local(hub_folder):
    return checkpoint_of(hub_folder / FILE)


def bytes_of(checkpoint, blocks=SPAN):
    checkpoint.prefetch(blocks, quiet)
    weights, names = (
        checkpoint.weights(quiet),
        tensors_of_span(checkpoint.config, checkpoint.contents, blocks),
    )
    return b"".join(weights.read_bytes(name).tobytes() for name in names)


def flipped(body):
    return body[:-1] + bytes([body[-1] ^ 1])


@pytest.mark.parametrize(
    ("files", "choice", "expected"),
    [
        ("m-Q4_K_M m-Q4_K_S m-Q4_K", "q4_k", "m-Q4_K"),
        ("m-Q4_0 m-Q4_0_4_4 m-IQ4_0", "Q4_0", "m-Q4_0"),
        ("m-Q4_K_M m-UD-Q4_K_M", "Q4_K_M", "m-Q4_K_M"),
        ("m-Q4_K_M m-UD-Q4_K_XL", "Q4_K_XL", "m-UD-Q4_K_XL"),
        ("m-bf16 m-f16 mmproj-f16", "F16", "m-f16"),
        ("m.q4_k_m m.q4_k_m-00001-of-00002 m.q4_k_m-00002-of-00002", "Q4_K_M", "m.q4_k_m"),
        ("a/m-Q8_0 a/n-Q8_0", "n-q8_0.gguf", "a/n-Q8_0"),
        ("m-Q2_K m-Q8_0 m-Q4_K_M-imatrix mtp-Q4_K_M imatrix", None, "m-Q4_K_M-imatrix"),
        ("m-IQ1_S m-F16 m-Q8_0", None, "m-Q8_0"),
        ("m-IQ1_S m-Q3_K_M m-Q5_K_S m-Q2_K", None, "m-Q5_K_S"),
        ("m-Q4_K m-F16", None, "m-Q4_K"),
        ("oss-MXFP4 eagle3-oss-Q4_K_M", None, "oss-MXFP4"),
        ("m-Q4_K_M m-Q8_0-00000-of-00002", "Q4_K_M", "m-Q4_K_M"),
        ("mmproj-m model", None, "model"),
    ],
)
def test_publishers_names_for_files_are_understood(files, choice, expected):
    models = file_names.models_among([f"{file}.gguf" for file in files.split()], "here")
    chosen = file_names.matching(models, choice) if choice else [file_names.usual(models)]
    assert [model.files for model in chosen] == [(f"{expected}.gguf",)]
    assert file_names.matching(models, file_names.shortest_choice(chosen[0], models)) == chosen


def test_every_way_to_write_a_model_gives_the_identity_of_its_local_copy(hub, local):
    link = f"https://huggingface.co/{NAME}/resolve/main/{FILE}?download=true"
    hub.lists_hashes = False
    for name in (MODEL, f"{NAME}:q8_0", f"hf.co/{MODEL}", f"{NAME}:{FILE}", f"{MODEL}@main", link):
        manifest = checkpoint_of(name).info.manifest
        assert (manifest.name, manifest.revision, manifest.files) == (
            MODEL,
            "a" * 40,
            local.info.manifest.files,
        )


def test_with_none_named_the_usual_one_is_taken_and_said_unless_the_swarm_runs_another(hub, local, capsys):
    for name in (NAME, f"hf.co/{NAME}:latest"):
        assert checkpoint_of(name).info.manifest.name == f"{NAME}:Q4_0"
        assert f"using {NAME}:Q4_0; the repository also has Q8_0" in "".join(capsys.readouterr())
    assert checkpoint_of(NAME, local.info.manifest).info.manifest.name == MODEL
    assert checkpoint_of(NAME).info.manifest.name == f"{NAME}:Q4_0"


def test_a_wrong_choice_is_refused_before_any_download(hub, hub_folder, local):
    with pytest.raises(SetupError, match=r"no model Q4_K_M\. .* one of Q4_0, Q8_0\."):
        checkpoint_of(f"{NAME}:Q4_K_M")
    with pytest.raises(OtherModel, match=f"given {NAME}:Q4_0"):
        checkpoint_of(f"{NAME}:Q4_0", local.info.manifest)
    shutil.copy(hub_folder / FILE, hub_folder / "other-Q8_0.gguf")
    with pytest.raises(SetupError, match=r"several models.*other-Q8_0\.gguf, tiny-Q8_0\.gguf"):
        checkpoint_of(MODEL)
    (hub_folder / "Q4_0" / "tiny-Q4_0-00002-of-00002.gguf").unlink()
    with pytest.raises(SetupError, match=r"lacks Q4_0/tiny-Q4_0-00002-of-00002\.gguf"):
        checkpoint_of(f"{NAME}:q4_0@main")
    assert hub.sent == 0


def test_a_bad_file_on_the_hub_is_refused_from_its_header(hub, hub_folder):
    (hub_folder / FILE).write_bytes((hub_folder / FILE).read_bytes()[:-100])
    with pytest.raises(SetupError, match=f"{FILE} of {NAME} is cut short"):
        checkpoint_of(MODEL)
    assert hub.sent < 20_000


def test_a_span_fetches_only_what_it_lacks_and_then_needs_no_network(hub, local, monkeypatch):
    checkpoint = checkpoint_of(MODEL)
    assert (checkpoint.blocks_on_disk(tied=True), hub.sent < 20_000) == ([], True)
    for blocks, new in [(SPAN, SPAN), (Blocks(1, 3), Blocks(2, 3))]:
        hub.sent, hub.offsets = 0, []
        assert bytes_of(checkpoint, blocks) == bytes_of(local, blocks)
        assert (hub.sent, len(hub.offsets)) == (len(bytes_of(local, new)), 1)
        assert checkpoint.blocks_on_disk(tied=True) == [blocks]
    planned = outline_checkpoint(MODEL, quiet).download_bytes(SPAN, tied=True, progress=quiet)
    assert planned == len(bytes_of(local)) + local.parts[0].header.size
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert bytes_of(checkpoint_of(MODEL, checkpoint.info.manifest)) == bytes_of(checkpoint_of(MODEL))
    with pytest.raises(HubUnreachable, match="offline mode"):
        bytes_of(checkpoint, Blocks(0, 1))


def test_a_span_across_parts_in_a_folder_of_a_gated_repository(hub, hub_folder, monkeypatch):
    hub.token = "secret"
    with pytest.raises(SetupError, match="gated"):
        checkpoint_of(NAME)
    monkeypatch.setenv("HF_TOKEN", "secret")
    assert bytes_of(checkpoint_of(NAME), Blocks(1, 4)) == bytes_of(
        checkpoint_of(hub_folder / "Q4_0"), Blocks(1, 4)
    )
    assert set(hub.storage_tokens) == {None}


def test_a_model_stays_at_its_commit_and_a_joiner_takes_the_swarms(hub, tmp_path, own_cache):
    founder = checkpoint_of(MODEL).info.manifest
    hub.revisions["b" * 40] = save_tiny_gguf(tmp_path / "newer" / FILE, seed=1).parent
    (tmp_path / "newer" / "README.md").touch()
    assert checkpoint_of(MODEL).info.manifest == founder
    huggingface_hub.hf_hub_download(NAME, "README.md")
    assert checkpoint_of(MODEL).info.manifest.revision == "b" * 40
    assert checkpoint_of(MODEL, founder).info.manifest == founder
    with pytest.raises(OtherModel, match=f"--revision {'a' * 40}"):
        checkpoint_of(f"{MODEL}@main", founder)


def test_a_refused_join_leaves_a_model_at_its_commit(hub, tmp_path):
    founder = checkpoint_of(MODEL).info.manifest
    hub.revisions["b" * 40] = save_tiny_gguf(tmp_path / "newer" / FILE, seed=1).parent
    with pytest.raises(OtherModel):
        checkpoint_of(MODEL, checkpoint_of(save_tiny_gguf(tmp_path / "other.gguf", seed=2)).info.manifest)
    assert checkpoint_of(MODEL).info.manifest == founder


def test_a_broken_connection_or_a_failing_storage_costs_no_byte_twice(hub, local):
    checkpoint, statuses = checkpoint_of(MODEL), iter([None, 503, 429])
    hub.sent, hub.spoils = 0, lambda body: body[:20_000]
    hub.storage_answers_instead = lambda: next(statuses, None)
    assert bytes_of(checkpoint) == bytes_of(local)
    assert hub.sent == len(bytes_of(local))
    hub.offsets, hub.spoils = [], lambda body: b""
    with pytest.raises(HubUnreachable):
        bytes_of(checkpoint, Blocks(2, 3))
    assert len(hub.offsets) == ranges.FRUITLESS_TRIES


def test_an_answer_from_another_range_or_file_is_refused(hub, hub_folder):
    checkpoint = checkpoint_of(MODEL)
    hub.shifts_ranges = 32
    with pytest.raises(SetupError, match="answered with other bytes"):
        bytes_of(checkpoint)
    hub.shifts_ranges = 0
    spoil(hub_folder / FILE, -1)
    with pytest.raises(SetupError, match="answered with another file"):
        bytes_of(checkpoint)
    assert checkpoint.blocks_on_disk(tied=True) == []


def test_what_arrives_is_checked_by_the_swarms_hashes_and_gets_one_more_try(hub, local):
    checkpoint = checkpoint_of(MODEL, local.info.manifest)
    hub.spoils = flipped
    with pytest.raises(SetupError, match="arrived damaged"):
        checkpoint.weights(quiet).read(TENSOR)
    spoilers = iter([flipped])
    hub.spoils = lambda body: next(spoilers, bytes)(body)
    assert bytes_of(checkpoint) == bytes_of(local)


def test_what_arrived_unchecked_is_replaced_once_a_swarm_has_hashes(hub, local):
    hub.spoils = lambda body: flipped(body).replace(b"unknown role", b"unknown rule")
    assert bytes_of(checkpoint_of(MODEL)) != bytes_of(local)
    hub.spoils = bytes
    joiner = checkpoint_of(MODEL, local.info.manifest)
    assert bytes_of(joiner) == bytes_of(local)
    assert b"unknown role" in joiner.files["chat_template.jinja"].read_bytes()


def test_pieces_that_are_damaged_on_disk_are_fetched_again(hub, local, own_cache):
    bytes_of(checkpoint_of(MODEL))
    for path in own_cache.glob("pieces/*/*+*"):
        spoil(path, 100)
    assert bytes_of(checkpoint_of(MODEL)) == bytes_of(local)


def test_all_of_a_file_is_fetched_whole_and_checked_by_the_hubs_hash(hub, local):
    checkpoint = checkpoint_of(MODEL)
    checkpoint.weights(quiet).read("output_norm.weight")  # so not quite all is missing
    hub.spoils = flipped
    with pytest.raises(SetupError, match="arrived damaged"):
        checkpoint.fetch_weights(quiet)
    hub.spoils = bytes
    assert bytes_of(checkpoint, Blocks(0, 4)) == bytes_of(local, Blocks(0, 4))
    assert checkpoint_of(MODEL).info.manifest.pieces == local.info.manifest.pieces


def test_a_server_without_ranges_is_asked_for_the_whole_file(hub, local):
    hub.honours_ranges = False
    assert bytes_of(checkpoint := checkpoint_of(MODEL)) == bytes_of(local)
    assert checkpoint.blocks_on_disk(tied=True) == [Blocks(0, 4)]


def test_a_whole_file_in_the_hubs_cache_is_used_in_place_even_offline(hub, local, own_cache, monkeypatch):
    huggingface_hub.hf_hub_download(NAME, FILE)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    checkpoint = checkpoint_of(MODEL)
    assert (bytes_of(checkpoint), checkpoint.blocks_on_disk(tied=True)) == (bytes_of(local), [Blocks(0, 4)])
    assert not (own_cache / "pieces").exists()


@pytest.mark.parametrize("joining", [True, False])
@pytest.mark.parametrize("where", ["magic", "template", "tensor"])
def test_a_damaged_whole_file_in_the_hubs_cache_is_passed_over(hub, local, where, joining):
    path = Path(huggingface_hub.hf_hub_download(NAME, FILE))
    offsets = {"magic": 0, "template": path.read_bytes().index(b"unknown role")}
    spoil(path, offsets.get(where, local.contents.tensors[TENSOR].offset))
    checkpoint = checkpoint_of(MODEL, local.info.manifest if joining else None)
    assert bytes_of(checkpoint) == bytes_of(local)
    assert b"unknown role" in checkpoint.files["chat_template.jinja"].read_bytes()


@pytest.mark.parametrize("known_ahead", [True, False])
def test_a_full_disk_is_named_and_leaves_no_draft(hub, own_cache, monkeypatch, known_ahead):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    checkpoint = checkpoint_of(MODEL)
    if known_ahead:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    else:
        monkeypatch.setattr(store, "blake3", lambda: SimpleNamespace(update=fail))
    with pytest.raises(SetupError, match=f"Cannot save .*{'1 KB is free' if known_ahead else 'No space'}"):
        bytes_of(checkpoint)
    assert len(list(own_cache.glob("pieces/*/*"))) == 2  # the header and the lock


def test_a_stalled_download_shows_progress_can_be_stopped_and_keeps_finished_tensors(hub, local):
    def stop(label, done, total):
        assert (label, total) == (f"Downloading {FILE}", len(bytes_of(local)))
        if done == hub.pauses_after:
            raise KeyboardInterrupt

    checkpoint, hub.pauses_after = checkpoint_of(MODEL), 100_000
    with pytest.raises(KeyboardInterrupt):
        checkpoint.prefetch(SPAN, stop)
    hub.sent, hub.pauses_after = 0, None
    assert bytes_of(checkpoint) == bytes_of(local)
    assert 0 < hub.sent < len(bytes_of(local)) - 50_000


def test_peers_on_one_machine_share_a_download(hub, local):
    def report(label, done, total):
        if "another peer" in label:
            hub.resume.set()

    peers = [checkpoint_of(MODEL), checkpoint_of(MODEL)]
    hub.sent, hub.pauses_after = 0, 1000
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda peer: peer.prefetch(SPAN, report), peers))
    assert hub.sent == len(bytes_of(local))
