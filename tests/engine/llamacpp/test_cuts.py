"""Spans give what llama.cpp gives for the whole file. This is the proof behind the table of cuttable ones."""

import contextlib
import functools
from itertools import accumulate, combinations, pairwise
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from peerd.engine.backend import Segment
from peerd.engine.files.gguf.header import contents_of, read_header
from peerd.engine.llamacpp import renumbering
from peerd.engine.llamacpp.cuttable import CUTTABLE, Model
from peerd.engine.llamacpp.inside.library import LlamaError
from peerd.engine.llamacpp.renumbering import renumber, uncuttable
from peerd.protocol.model import Blocks
from tests.engine.files.gguf.converted import convert
from tests.engine.llamacpp.architectures import DEEP, MODELS, UNCUTTABLE, WINDOW, only_a_count, write
from tests.engine.llamacpp.driving import span_of
from tests.engine.llamacpp.reference import logits_of
from tests.models import CHAT_MODEL

pytestmark = pytest.mark.usefixtures("one_torch_thread")

BATCHES = [[3 + 7 * each % 100 for each in range(2 * WINDOW + 3)], [5], [90], [41]]


class File:
    def __init__(self, path):
        self.path, data = path, np.memmap(path, mode="r")
        header = read_header(lambda start, end: data[start:end].tobytes(), len(data), path.name)
        self.contents = contents_of([header])
        self.depth, self.logits = Model(self.contents).depth, logits_of(path, BATCHES)

    def span(self, start, end):
        return contextlib.closing(span_of(self.path, start, end))

    def through(self, start, end, hidden):
        """The outputs of a span of its own, or the logits if that is the last."""
        with self.span(start, end) as backend:
            hidden = leg(backend, start, end, hidden)
            return logits(backend, hidden) if end == self.depth else hidden

    def chained(self, *cuts):
        hidden = None
        for start, end in pairwise([0, *cuts, self.depth]):
            hidden = self.through(start, end, hidden)
        return hidden


def leg(backend, start, end, hidden):
    state, outputs = backend.new_state(Blocks(start, end)), []
    for ids, rows in zip(BATCHES, in_batches(hidden), strict=True):
        (output,) = backend.forward([Segment(state, len(outputs), ids, rows)])
        outputs.extend(output.copy())
    return np.array(outputs)


def logits(backend, hidden):
    return np.concatenate([backend.logits(rows).copy() for rows in in_batches(hidden)])


def in_batches(hidden):
    ends = accumulate(map(len, BATCHES), initial=0)
    return [None if hidden is None else hidden[start:end].copy() for start, end in pairwise(ends)]


def assert_same(actual, expected, what=""):
    assert np.isfinite(expected).all() and expected.std() > 0.01
    np.testing.assert_array_equal(actual, expected, err_msg=what)


@pytest.fixture(scope="module")
def file_of(tmp_path_factory):
    configs = MODELS | {name: config for name, (config, _) in (DEEP | UNCUTTABLE).items()}

    @functools.cache
    def file_of(name):
        file = File(write(configs[name], tmp_path_factory.mktemp("model")))
        assert file.contents.metadata["general.architecture"] == name.split()[0]
        return file

    return file_of


def test_every_cuttable_architecture_is_proven_here():
    assert {name.split()[0] for name in MODELS} == CUTTABLE.keys()


@pytest.mark.parametrize("name", MODELS)
def test_every_span_and_every_leg_equals_the_whole(file_of, name):
    file = file_of(name)
    assert uncuttable(file.contents) is None
    before = [None]  # each block's input
    with file.span(0, file.depth) as whole:
        for block in range(file.depth):
            before.append(leg(whole, block, block + 1, before[-1]))
        assert_same(logits(whole, before.pop()), file.logits, "legs of one block")
        assert_same(logits(whole, leg(whole, 1, file.depth, before[1])), file.logits, "a long leg")
    expected = [*before, file.logits]
    for start, end in combinations(range(file.depth + 1), 2):
        assert_same(file.through(start, end, before[start]), expected[end], f"the span {start}:{end}")


@pytest.mark.parametrize("name", DEEP)
def test_a_span_is_not_taken_for_a_model_of_its_depth(file_of, name):
    file = file_of(name)
    assert uncuttable(file.contents) is None
    for cuts in DEEP[name][1]:
        if renumber(file.contents, Blocks(0, 1)).factors:
            np.testing.assert_allclose(file.chained(*cuts), file.logits, atol=0.02)
        else:
            assert_same(file.chained(*cuts), file.logits, f"cut at {cuts}")


@pytest.mark.parametrize("name", UNCUTTABLE)
def test_an_uncuttable_model_says_why_and_runs_whole(file_of, name):
    file = file_of(name)
    assert UNCUTTABLE[name][1] in uncuttable(file.contents)
    assert_same(file.chained(), file.logits)


def test_real_weights(tmp_path):
    folder = Path(snapshot_download(CHAT_MODEL, allow_patterns=["config.json", "model.safetensors"]))
    file = File(convert(folder, tmp_path / "model.gguf", vocabulary=only_a_count))
    assert_same(file.chained(1, 13, 29), file.logits)
    file.path.unlink()


@pytest.mark.parametrize(
    ("name", "cut", "forgotten"),
    [
        ("gpt-oss", 1, {"stated": {}}),
        ("gemma3", 2, {"stated": {}}),
        ("gemma3 as deep as the 27B", 31, {"factors": {}}),
        ("gemma3 deeper than the 27B", 1, {"shunned": ()}),
    ],
)
def test_a_careless_cut_would_be_seen(file_of, monkeypatch, name, cut, forgotten):
    file, architecture = file_of(name), name.split()[0]
    careful = CUTTABLE[architecture]
    monkeypatch.setitem(CUTTABLE, architecture, lambda model: careful(model)._replace(**forgotten))
    assert abs(file.chained(cut) - file.logits).max() > 0.1


def test_a_span_that_kept_the_count_of_dense_blocks_would_be_refused(file_of, monkeypatch):
    monkeypatch.setattr(renumbering, "DENSE", "another key")
    with pytest.raises(LlamaError, match=r"blk\.1\.ffn_gate\.weight"):
        file_of("deepseek2").chained(1)
