"""Models opened from scripted members: what is fetched from whom, and what their faults cost."""

import shutil
import threading
from collections import Counter
from contextlib import contextmanager

import msgspec
import pytest
from blake3 import blake3

from peerd.daemon.disk import pull_model, remove_model
from peerd.engine.files.disk.freeing import OverLimit
from peerd.engine.files.disk.tenancy import tenancy
from peerd.engine.files.gguf.weights import tensors_of_span
from peerd.engine.files.pieces.store import PieceStore
from peerd.engine.files.shared import file as shared_file
from peerd.engine.files.shared import patience
from peerd.engine.files.shared.offering import offered
from peerd.engine.files.shared.opening import can_get_blocks, is_hub_name_of, open_shared, share, shared_files
from peerd.protocol import limits
from peerd.protocol.errors import SetupError
from peerd.protocol.membership.stock import MemberLost, Stock
from peerd.protocol.model import Blocks, Manifest
from tests.engine.driving import checkpoint_of, quiet
from tests.engine.mock_hub import NAME
from tests.models import save_tiny_llama
from tests.tiny_gguf import save_tiny_gguf

SPAN = Blocks(1, 3)


class Members:
    """Each has the files by their hashes, as a stock and all the bytes."""

    def __init__(self, **files):
        self.files, self.sent, self.dies_after, self.meetings = files, Counter(), {}, {}

    def ask(self, sha256):
        return {peer: files[sha256][0] for peer, files in self.files.items() if sha256 in files}

    def awaits(self, files):
        return False

    @contextmanager
    def connect(self, peer, sha256):
        data = self.files[peer][sha256][1]

        def read(ranges):
            if meeting := self.meetings.pop(peer, None):
                meeting.wait(timeout=30)
            for each in ranges:
                for at in range(each.offset, each.end, 4096):
                    if self.sent[peer] >= self.dies_after.get(peer, float("inf")):
                        del self.dies_after[peer]
                        self.on_death(peer)
                        raise MemberLost("it was killed")
                    self.sent[peer] += len(chunk := data[at : min(at + 4096, each.end)])
                    yield chunk

        yield read

    def on_death(self, peer):
        del self.files[peer]


def files_of(checkpoint):
    files = {}
    for sha256 in checkpoint.info.manifest.all_files.values():
        if file := offered([share(checkpoint, Members())], sha256):
            data = bytearray(file.stock.size)
            with file.reading() as read:
                for held in file.paths:
                    data[held.offset : held.end] = read(*held)
            files[sha256] = file.stock, bytes(data)
    return files


def spoilt(files, *, wrong_bytes, wrong_hashes):
    """In every tensor and small file. With both, the hashes fit the wrong bytes."""

    def spoil(stock, data):
        wrong, hashes = bytearray(data), stock.hashes()
        wrong[-1] ^= not hashes
        for piece in list(hashes)[1:]:
            wrong[piece.offset] ^= 1
            if wrong_hashes:
                hashes[piece] = blake3(wrong[piece.offset : piece.end]).digest(16)
        return Stock.of(stock.size, hashes, whole=True), bytes(wrong) if wrong_bytes else data

    return {sha256: spoil(*each) for sha256, each in files.items()}


def bytes_of(checkpoint, blocks=SPAN):
    checkpoint.prefetch(blocks, quiet)
    weights = checkpoint.weights(quiet)
    if hasattr(checkpoint, "contents"):
        names = tensors_of_span(checkpoint.config, checkpoint.contents, blocks)
    else:
        names = [n for n in weights if any(f".{b}." in n for b in range(blocks.start, blocks.end))]
    return b"".join(weights.read(name).tobytes() for name in sorted(names))


@pytest.fixture(params=["one file", "shards", "gguf", "gguf without hashes"])
def model(request, tmp_path, own_cache, monkeypatch):
    """Its manifest, its files, and the bytes of the span. None of it is left on this machine."""
    monkeypatch.setattr(shared_file, "_PAUSE_SECONDS", 0)
    if "gguf" in request.param:
        checkpoint = checkpoint_of(save_tiny_gguf(tmp_path / "gone" / "tiny.gguf", parts=2))
    else:
        checkpoint = checkpoint_of(save_tiny_llama(tmp_path / "gone", sharded=request.param == "shards"))
    manifest, files, wanted = checkpoint.info.manifest, files_of(checkpoint), bytes_of(checkpoint)
    shutil.rmtree(tmp_path / "gone")
    shutil.rmtree(own_cache)
    return (
        msgspec.structs.replace(manifest, pieces={}) if "without" in request.param else manifest,
        files,
        wanted,
    )


def test_a_span_gets_only_its_tensors_then_needs_nobody_and_passes_them_on(model, own_cache):
    manifest, files, wanted = model
    members = Members(one=files, other=files)
    checkpoint = open_shared(manifest, members, quiet)
    assert (checkpoint.info.manifest.digest, checkpoint.blocks_on_disk(tied=True)) == (manifest.digest, [])
    assert bytes_of(checkpoint) == wanted
    assert len(wanted) < members.sent.total() < 1.1 * len(wanted)
    assert checkpoint.blocks_on_disk(tied=True) == [SPAN]
    assert can_get_blocks(checkpoint, has_some=True)

    alone = open_shared(manifest, Members(), quiet)
    assert bytes_of(alone) == wanted and not can_get_blocks(alone, has_some=True)
    passed_on = files_of(alone)
    shutil.rmtree(own_cache)
    third = open_shared(manifest, Members(second=passed_on), quiet)
    assert bytes_of(third) == wanted
    with pytest.raises(SetupError, match=r"There is no f.*gone.* No other peer .* start one that has it"):
        bytes_of(third, Blocks(3, 4))


@pytest.mark.parametrize("model", ["gguf"], indirect=True)
def test_members_send_at_once_and_one_that_dies_leaves_its_share_to_the_other(model):
    manifest, files, wanted = model
    checkpoint = open_shared(manifest, members := Members(doomed=files, other=files), quiet)
    members.sent.clear()
    members.meetings = dict.fromkeys(members.files, threading.Barrier(2))
    members.dies_after["doomed"] = 1
    assert bytes_of(checkpoint) == wanted
    assert members.sent["doomed"] > 0 and members.sent.total() == len(wanted)


@pytest.mark.parametrize(("wrong_bytes", "wrong_hashes"), [(True, False), (False, True), (True, True)])
def test_a_member_that_is_wrong_costs_only_a_retry(model, wrong_bytes, wrong_hashes):
    manifest, files, wanted = model
    members = Members(bad=spoilt(files, wrong_bytes=wrong_bytes, wrong_hashes=wrong_hashes), good=files)
    assert bytes_of(open_shared(manifest, members, quiet)) == wanted


def test_wrong_bytes_from_the_only_member_are_never_loaded(model):
    manifest, files, _ = model
    checkpoint = open_shared(manifest, members := Members(only=files), quiet)
    members.files["only"] = spoilt(files, wrong_bytes=True, wrong_hashes=bool(manifest.pieces))
    with pytest.raises(SetupError, match="No other peer"):
        bytes_of(checkpoint)
    assert checkpoint.blocks_on_disk(tied=True) == []


@pytest.mark.parametrize("returns", [True, False])
def test_a_transfer_resumes_within_a_tensor(model, returns, monkeypatch):
    manifest, files, wanted = model
    checkpoint = open_shared(manifest, members := Members(only=files), quiet)
    bytes_of(checkpoint, Blocks(0, 1))  # and with it the first file's header
    members.sent.clear()
    members.dies_after["only"] = 100_000
    if returns:
        members.on_death = lambda peer: None
    else:
        monkeypatch.setattr(limits, "SOURCE_WAIT_SECONDS", 0)
        with pytest.raises(SetupError, match="No other peer"):
            bytes_of(checkpoint)
        members.files["later"] = files
        checkpoint = open_shared(manifest, members, quiet)
    assert bytes_of(checkpoint) == wanted
    assert 0 <= members.sent.total() - len(wanted) < 2500  # the headers of shards


@pytest.mark.parametrize("name", [NAME, f"{NAME}:Q8_0"])
def test_the_hub_is_asked_only_for_what_no_member_has(hub, hub_folder, tmp_path, own_cache, name):
    save_tiny_gguf(hub_folder / "tiny-Q8_0.gguf")
    founder = checkpoint_of(name)
    wanted, rest = bytes_of(founder), Blocks(3, 4)
    members, last = Members(founder=files_of(founder)), bytes_of(founder, rest)
    for cache in (own_cache, tmp_path / "cache"):
        shutil.rmtree(cache, ignore_errors=True)
    hub.requests.clear()
    joiner = open_shared(founder.info.manifest, members, quiet)
    assert (bytes_of(joiner), hub.requests) == (wanted, [])
    hub.sent = 0
    assert bytes_of(joiner, rest) == last
    assert len(last) <= hub.sent < 1.1 * len(last)

    remove_model(name)
    pull_model(name, quiet)
    assert all(stock.whole for stock, _ in files_of(joiner).values())
    assert joiner.blocks_on_disk(tied=True) == [Blocks(0, 4)]


def test_only_a_name_that_plainly_means_the_swarms_model_skips_the_hub():
    manifest = Manifest("Owner/Repo:Q4_K_M", "a" * 40, {})
    for name in ("owner/repo", "hf.co/Owner/Repo:q4_k_m", f"Owner/Repo@{'a' * 40}"):
        assert is_hub_name_of(name, manifest)
    for name in ("Owner/Repo:Q8_0", "Owner/Repo@v2", "Owner/Other"):
        assert not is_hub_name_of(name, manifest)


def test_the_only_member_is_asked_again_when_it_misses_a_question(model, monkeypatch):
    manifest, files, wanted = model
    monkeypatch.setattr(patience, "_PAUSE_SECONDS", 0)
    members, away = Members(only=files), [True]
    answer = members.ask

    def ask(sha256):
        return {} if away else answer(sha256)

    members.ask, members.awaits = ask, lambda _: bool(away and away.pop())
    checkpoint = open_shared(manifest, members, quiet)
    away.append(True)
    assert bytes_of(checkpoint) == wanted


@pytest.mark.parametrize("model", ["shards", "gguf"], indirect=True)
def test_a_span_beyond_the_disks_limit_is_refused_before_any_tensor_comes(model):
    manifest, files, _ = model
    with tenancy(sum(len(data) for _, data in files.values()) * 2 // 3):
        checkpoint = open_shared(manifest, Members(only=files), quiet)
        with pytest.raises(OverLimit):
            bytes_of(checkpoint, Blocks(0, 4))
    assert not any(piece.offset for file in shared_files(checkpoint) for piece in file.store.pieces())


@pytest.mark.parametrize("model", ["gguf"], indirect=True)
def test_a_piece_that_was_spoilt_on_disk_is_not_offered(model):
    manifest, files, _ = model
    bytes_of(checkpoint := open_shared(manifest, Members(only=files), quiet))
    store = shared_files(checkpoint)[0].store
    *sound, piece = store.pieces()
    store.path(piece).write_bytes(bytes(piece.size + 16))
    assert list(offered([checkpoint], store.sha256).stock.hashes()) == sound


@pytest.mark.parametrize("wrong", ["hub", "member"])
def test_the_hubs_pieces_are_held_to_a_lost_members_hashes(hub, hub_folder, own_cache, monkeypatch, wrong):
    monkeypatch.setattr(limits, "SOURCE_WAIT_SECONDS", 0)
    save_tiny_gguf(hub_folder / "tiny-Q8_0.gguf")
    founder = checkpoint_of(f"{NAME}:Q8_0")
    wanted, files = bytes_of(founder), files_of(founder)
    shutil.rmtree(own_cache)
    members = Members(only=spoilt(files, wrong_bytes=False, wrong_hashes=wrong == "member"))
    joiner = open_shared(founder.info.manifest, members, quiet)
    members.dies_after["only"] = 0
    keep, seen = PieceStore.keep, set()

    def keep_spoilt_once(store, piece, chunks, expected):
        data = bytearray(b"".join(chunks))
        data[0] ^= wrong == "hub" and piece.offset > 0 and piece not in seen
        seen.add(piece)
        return keep(store, piece, [data], expected)

    monkeypatch.setattr(PieceStore, "keep", keep_spoilt_once)
    assert bytes_of(joiner) == wanted
