"""Files on a disk and in Ollama's store: their names, their identity, and what is checked."""

import hashlib
import json
import shutil

import gguf
import msgspec
import pytest

from peerd.engine.files import memo
from peerd.engine.files.checkpoint import outline_checkpoint
from peerd.engine.files.gguf import text_files
from peerd.engine.files.gguf.sources import local, ollama
from peerd.engine.files.pieces.piece import Location
from peerd.protocol.errors import OtherModel, SetupError
from peerd.protocol.model import Sampling
from tests.engine.driving import checkpoint_of, quiet
from tests.tiny_gguf import put_in_ollama, save_tiny_gguf, spoil

pytestmark = pytest.mark.usefixtures("own_cache")

MINE, OTHERS = "blk.1.ffn_up.weight", "blk.3.ffn_up.weight"
LIBRARY = "registry.ollama.ai/library"


@pytest.fixture
def file(tmp_path):
    return save_tiny_gguf(tmp_path / "models" / "tiny.gguf")


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    return tmp_path / "store"


def forbid_reading_whole(monkeypatch):
    monkeypatch.setattr(local, "hash_and_show", lambda *_: pytest.fail("the whole file was read"))


def test_a_file_has_one_identity_under_any_name_and_is_hashed_once(file, store, monkeypatch):
    put_in_ollama(store, f"{LIBRARY}/tiny/latest", model=file.read_bytes())
    names = [file, file.parent, shutil.copy(file, store / "no-extension"), "ollama:tiny"]
    expected = {"model.gguf": hashlib.sha256(file.read_bytes()).hexdigest()}
    assert [checkpoint_of(name).info.manifest.files for name in names] == [expected] * 4
    forbid_reading_whole(monkeypatch)
    assert checkpoint_of(file).info.manifest.files == expected


def test_any_part_or_their_folder_gives_the_whole_model_and_a_missing_part_is_named(tmp_path, file):
    first = save_tiny_gguf(tmp_path / "split" / "tiny.gguf", parts=3)
    (first.parent / "mmproj-tiny-f16.gguf").write_text("never read")
    second = first.with_name("tiny-00002-of-00003.gguf")
    assert len({checkpoint_of(name).info.manifest.digest for name in (first, second, first.parent)}) == 1
    weights = checkpoint_of(second).weights(quiet)
    for tensor in gguf.GGUFReader(file).tensors:
        assert weights.read_bytes(tensor.name).tobytes() == tensor.data.tobytes()
    second.unlink()
    with pytest.raises(SetupError, match=r"lacks tiny-00002-of-00003\.gguf, part 2 of 3"):
        checkpoint_of(first)


def test_a_name_that_leads_to_no_one_model_says_what_to_give(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(file, file.with_name("other.gguf"))
    (tmp_path / "mmproj.gguf").touch()
    for name, advice in [
        (file.parent, r"several models: other\.gguf, tiny\.gguf"),
        (tmp_path, r"only mmproj\.gguf, which is a projector"),
        ("models/absent.gguf", r"no file models/absent\.gguf"),
        (f"{file}@main", "no revisions"),
        ("ollama:tiny@main", "no revisions"),
        ("qwen3:8b", "write ollama:qwen3:8b"),
    ]:
        with pytest.raises(SetupError, match=advice):
            checkpoint_of(name)


def test_a_file_that_cannot_run_is_refused_before_it_is_hashed_and_a_plan_never_hashes(file, monkeypatch):
    forbid_reading_whole(monkeypatch)
    assert outline_checkpoint(str(file), quiet).info.blocks == 4
    for old, new, cause in [(b"llama", b"dream", "architecture 'dream'"), (b"gpt2", b"rwkv", "rwkv")]:
        (other := file.with_name("other.gguf")).write_bytes(file.read_bytes().replace(old, new))
        with pytest.raises(SetupError, match=cause):
            checkpoint_of(other)


@pytest.mark.parametrize("chunk", [1000, 1 << 20])
def test_a_joiner_reads_and_checks_only_the_tensors_that_it_uses(file, tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(memo, "HASH_CHUNK_BYTES", chunk)
    founder = checkpoint_of(file)
    spoil(copy := shutil.copy(file, tmp_path / "copy.gguf"), founder.contents.tensors[OTHERS].offset + 5)
    forbid_reading_whole(monkeypatch)
    joiner = checkpoint_of(copy, founder.info.manifest)
    assert joiner.info.manifest == msgspec.structs.replace(founder.info.manifest, name=str(copy))
    for name in founder.contents.tensors.keys() - {OTHERS}:
        assert (joiner.weights(quiet).read(name) == founder.weights(quiet).read(name)).all()
    with pytest.raises(SetupError, match=f"copy.gguf is damaged, or is another model.*{OTHERS}"):
        joiner.weights(quiet).read(OTHERS, 100, 101)


def test_a_checked_tensor_is_not_hashed_again_until_its_file_changes(file, tmp_path, monkeypatch):
    monkeypatch.setattr("peerd.engine.files.pieces.piece.CHUNK_BYTES", 1000)
    swarm, copy = checkpoint_of(file).info.manifest, shutil.copy(file, tmp_path / "copy.gguf")
    joiner, read, reads = checkpoint_of(copy, swarm), Location.read, []
    joiner.weights(quiet).read(MINE)
    monkeypatch.setattr(Location, "read", lambda *arguments: reads.append(arguments) or read(*arguments))
    joiner.weights(quiet).read(MINE)
    assert len(reads) == 1
    spoil(copy, joiner.contents.tensors[MINE].offset + 2000)
    with pytest.raises(SetupError, match="is damaged"):
        checkpoint_of(copy, swarm).weights(quiet).read(MINE)


@pytest.mark.parametrize("with_pieces", [True, False])
def test_another_quantisation_or_kind_of_model_is_refused_with_both_named(file, tiny, tmp_path, with_pieces):
    swarm = checkpoint_of(file).info.manifest
    swarm = swarm if with_pieces else msgspec.structs.replace(swarm, pieces={})
    other = save_tiny_gguf(tmp_path / "other.gguf", "Q4_0")
    for given, expected in [(other, swarm), (tiny, swarm), (file, checkpoint_of(tiny).info.manifest)]:
        with pytest.raises(OtherModel, match=f"runs {expected.name} .* given {given}"):
            checkpoint_of(given, expected)


def test_what_is_read_is_what_was_checked(file):
    checkpoint = checkpoint_of(file)
    weights = checkpoint.weights(quiet)
    weights.read(MINE, 0, 1)
    spoil(file, checkpoint.contents.tensors[MINE].offset + 2000)
    for stale in (weights, checkpoint.weights(quiet)):
        with pytest.raises(SetupError, match="has changed while it was in use"):
            stale.read(MINE, 1, 2)
    assert checkpoint.weights(quiet).read(OTHERS).any()  # still what was hashed, as after `touch`


def test_text_files_are_made_once_and_again_when_damaged_or_outdated(file, own_cache, monkeypatch):
    make, calls = text_files.text_files, []
    monkeypatch.setattr(text_files, "text_files", lambda *given: calls.append(given) or make(*given))
    path = checkpoint_of(file).files["tokenizer.json"]
    sound = checkpoint_of(file).files["tokenizer.json"].read_bytes()
    assert len(calls) == 1
    spoil(path, 50)
    assert checkpoint_of(file).files["tokenizer.json"].read_bytes() == sound
    monkeypatch.setattr(text_files, "VERSION", text_files.VERSION + 1)
    checkpoint_of(file)
    assert len(calls) == 3
    shutil.rmtree(own_cache)
    own_cache.write_text("Unlike permissions, a file in its place stops root too.")
    assert checkpoint_of(file).files["tokenizer.json"].read_bytes() == sound


def test_ollamas_names_are_found_in_any_case_and_in_its_usual_folders(file, store, monkeypatch):
    paths = {
        "Tiny:8B": f"{LIBRARY}/tiny/8b",
        "someone/tiny": "registry.ollama.ai/someone/tiny/latest",
        "hf.co/owner/tiny-gguf:q8_0": "hf.co/Owner/Tiny-GGUF/Q8_0",
    }
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setattr(ollama, "STORES", (str(store / "absent"), str(store)))
    for name, path in paths.items():
        put_in_ollama(store, path, model=file.read_bytes(), projector=b"never read")
        assert checkpoint_of(f"ollama:{name}").info.manifest.name == f"ollama:{name}"


def test_the_first_peers_parameters_from_ollama_are_the_whole_swarms(file, store):
    parameters = {"temperature": 0.6, "top_k": 20, "repeat_penalty": 1.5, "stop": ["x"]}
    put_in_ollama(
        store, f"{LIBRARY}/tiny/latest", model=file.read_bytes(), params=json.dumps(parameters).encode()
    )
    from_ollama, from_file = checkpoint_of("ollama:tiny").info, checkpoint_of(file).info
    assert from_ollama.sampling == Sampling(0.6, 20, repetition_penalty=1.5)
    assert checkpoint_of(file, from_ollama.manifest).info.sampling == from_ollama.sampling
    assert checkpoint_of(file, from_ollama.manifest).info.stops == from_ollama.stops == ("x",)
    assert from_ollama.manifest.digest == from_file.manifest.digest
    assert checkpoint_of("ollama:tiny", from_file.manifest).info.sampling == Sampling()


def test_what_ollama_lacks_or_adds_is_refused_with_the_way_out(file, store):
    with pytest.raises(SetupError, match=r"no models in .*store.*OLLAMA_MODELS"):
        checkpoint_of("ollama:tiny")
    data = file.read_bytes()
    put_in_ollama(store, f"{LIBRARY}/tiny/1b", model=data)
    put_in_ollama(store, f"{LIBRARY}/tuned/latest", model=data, adapter=b"lora")
    put_in_ollama(store, f"{LIBRARY}/cloud/latest")
    put_in_ollama(store, f"{LIBRARY}/odd/latest", model=data, params=b'{"top_p": 7}')
    put_in_ollama(store, f"{LIBRARY}/gone/latest", model=b"gone")
    (store / "blobs" / f"sha256-{hashlib.sha256(b'gone').hexdigest()}").unlink()
    spoil(store / "blobs" / f"sha256-{hashlib.sha256(data).hexdigest()}", -1)
    for name, cause in {
        "tiny": "no tag latest of tiny, only 1b",
        "absent": "Run `ollama pull absent`",
        "../tiny": "not a name of Ollama's",
        "tuned": "has an ADAPTER",
        "cloud": "no GGUF weights",
        "odd": "not valid.*top_p",
        "gone": "store lacks .*sha256-",
        "tiny:1b": "does not have the hash that it was published with",
    }.items():
        with pytest.raises(SetupError, match=cause):
            checkpoint_of(f"ollama:{name}")
