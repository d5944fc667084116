"""Quantised weights are kept on disk, and no fault of that disk changes a result."""

import hashlib
import os
import resource
import shutil
import tracemalloc
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from structlog.testing import capture_logs

from peerd.engine import native
from peerd.engine.choice import EngineOptions
from peerd.engine.engines import load_backend
from peerd.engine.files.checkpoint import Checkpoint
from peerd.engine.native.extension import kernel
from peerd.engine.native.loading.store import Store
from peerd.protocol.model import Blocks
from tests.engine.driving import checkpoint_of
from tests.engine.native.models import (
    INT4,
    INT8,
    QWEN3_WITH_EVERYTHING,
    WHOLE,
    RandomWeights,
    assert_same_bits,
    load,
    logits_of,
    some_ids,
)

pytestmark = pytest.mark.usefixtures("own_cache")

IDS = some_ids(9)


def load_kept(weights, blocks=WHOLE, formats=INT8, digest="digest"):
    weights.reads.clear()
    return native.load_kept(
        weights.config, digest, lambda: weights, blocks, threads=2, progress=lambda *_: None, formats=formats
    )


def parts_read(weights):
    return {
        name.removeprefix("model.").removeprefix("layers.").partition(".")[0] for name, _ in weights.reads
    }


def check(backend, weights, formats=INT8):
    assert_same_bits(logits_of(backend, IDS), logits_of(load(weights, formats=formats), IDS))


def folder():
    return Store("digest", INT8).folder


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_restart_does_not_open_the_checkpoint(tiny, monkeypatch, quantize):
    arguments = (checkpoint_of(tiny), Blocks(0, 6), EngineOptions(2, quantize=quantize), lambda *_: None)
    expected = logits_of(load_backend(*arguments), IDS)
    monkeypatch.delattr(Checkpoint, "weights")
    assert_same_bits(logits_of(load_backend(*arguments), IDS), expected)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("first", "rest"), [(Blocks(0, 2), {"2", "norm"}), (Blocks(1, 3), {"0"})])
def test_another_range_reads_only_what_it_lacks(tied, first, rest):
    weights = RandomWeights(**QWEN3_WITH_EVERYTHING, tie_word_embeddings=tied)
    load_kept(weights, first)
    backend = load_kept(weights)
    assert parts_read(weights) == rest | (set() if tied else {"embed_tokens" if first.start else "lm_head"})
    check(backend, weights)


def test_different_tables_of_a_tied_checkpoint_stay_different():
    weights = RandomWeights()
    weights.config["tie_word_embeddings"] = True
    load_kept(weights)
    check(load_kept(weights), weights)


def test_models_and_formats_do_not_mix():
    weights, other = RandomWeights(), RandomWeights("float32")
    load_kept(weights)
    with capture_logs() as logs:
        check(load_kept(weights, formats=INT4), weights, INT4)
        check(load_kept(other, digest="another"), other)
    assert not logs


DAMAGE = {
    "cut short": lambda data: data[:-1],
    "empty": lambda data: b"",
    "longer": lambda data: data + b"\0",
    "one bit": lambda data: data[:9000] + bytes([data[9000] ^ 1]) + data[9001:],
    "overwritten": lambda data: b"\x55" * len(data),
    "misplaced": lambda data: (folder() / "block-0").read_bytes(),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("part", "source"), [("block-1", {"1"}), ("embedding", {"embed_tokens"})])
def test_a_damaged_file_is_rebuilt(damage, part, source):
    weights = RandomWeights()
    load_kept(weights)
    intact = (folder() / part).read_bytes()
    (folder() / part).write_bytes(DAMAGE[damage](intact))
    backend = load_kept(weights)
    assert parts_read(weights) == source
    assert (folder() / part).read_bytes() == intact
    check(backend, weights)


@pytest.mark.parametrize("fault", ["no folder can be made", "almost full", "a write fails"])
def test_a_disk_that_refuses_costs_one_warning(own_cache, monkeypatch, fault):
    weights, limits = RandomWeights(), resource.getrlimit(resource.RLIMIT_FSIZE)
    if fault == "no folder can be made":  # Unlike permissions, this stops root too.
        (own_cache / "quantized").touch()
    elif fault == "almost full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))
    else:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with capture_logs() as logs:
            backend = load_kept(weights)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [entry["log_level"] for entry in logs] == ["warning"]
    assert not list(folder().glob("*"))
    check(backend, weights)


def test_a_peer_may_start_while_another_is_writing(monkeypatch):
    weights, backends = RandomWeights(), []
    read_packed = kernel.read_packed

    def start_another(*arguments):
        monkeypatch.setattr(kernel, "read_packed", read_packed)
        backends.append(load_kept(weights))
        read_packed(*arguments)

    monkeypatch.setattr(kernel, "read_packed", start_another)
    with capture_logs() as logs:
        backends.append(load_kept(weights))
        backends.append(load_kept(weights))
    assert len(backends) == 3 and not logs and not weights.reads
    for backend in backends:
        check(backend, weights)


def test_only_abandoned_drafts_are_removed():
    folder().mkdir(parents=True)
    for name in ("old.draft", "new.draft"):
        (folder() / name).touch()
    os.utime(folder() / "old.draft", (0, 0))
    load_kept(RandomWeights())
    assert [path.name for path in folder().glob("*.draft")] == ["new.draft"]


def test_restoring_takes_little_more_than_the_footprint():
    weights = RandomWeights(vocab_size=200_000, tie_word_embeddings=True)
    load_kept(weights)
    before = psutil.Process().memory_info().rss
    tracemalloc.start()
    try:
        backend = load_kept(weights)
        _, buffers = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    grown = psutil.Process().memory_info().rss - before
    footprint = native.footprint(weights.config, "bfloat16", INT8).weights(backend.info.blocks)
    assert buffers < 0.25 * footprint and grown < 1.25 * footprint


@pytest.mark.parametrize(
    ("formats", "packing", "digest"),
    [(INT8, "int8-native-1.1", "7fc32aa47d9fa911"), (INT4, "int4-native-1.1", "eadd3a74d500d3d2")],
)
def test_the_bytes_change_only_with_their_version(formats, packing, digest):
    """If this fails, raise `_PACKING` in precision.py: users' files hold the old bytes."""
    weights = RandomWeights("float32", **QWEN3_WITH_EVERYTHING)
    for tensor in weights.tensors.values():
        tensor.flat = np.arange(tensor.size) ** 2 % 1009 / 512 - 1
    load_kept(weights, formats=formats)
    kept = (Store("digest", formats).folder / "block-1").read_bytes()
    assert (formats.packing, hashlib.sha256(kept).hexdigest()[:16]) == (packing, digest)
