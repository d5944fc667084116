"""A bad argument raises, and leaves every cache as it was."""

import numpy as np
import pytest

from peerd.engine.backend import Segment
from peerd.engine.native.extension import kernel
from peerd.protocol.model import Blocks
from tests.engine.native.models import WHOLE, RandomWeights, assert_same_bits, load, step

WEIGHTS = RandomWeights()


def zeros(*shape):
    return np.zeros(shape, np.float32)


def after_a_rewind(backend, state, rows):
    return backend.forward([Segment(state, 0, [9], None), rows])


def fresh(backend, position=0, ids=(1,), hidden=None, blocks=WHOLE):
    return Segment(backend.new_state(blocks), position, ids, hidden)


def pack(stored, first, dtype, rows):
    kernel.pack(kernel.new_matrix(stored, 4, 4), first, dtype, rows, "portable")


MISTAKES = {
    "gap": lambda b, s: after_a_rewind(b, s, fresh(b, position=1)),
    "negative or": lambda b, s: after_a_rewind(b, s, fresh(b, position=-1)),
    "vocabulary": lambda b, s: after_a_rewind(b, s, fresh(b, ids=[131])),
    "token id": lambda b, s: after_a_rewind(b, s, fresh(b, ids=[-1])),
    "id is outside": lambda b, s: after_a_rewind(b, s, fresh(b, ids=[1 << 70])),
    "twice": lambda b, s: after_a_rewind(b, s, Segment(s, 0, [1], None)),
    "another model": lambda b, s: after_a_rewind(b, s, fresh(load(WEIGHTS))),
    "need hidden": lambda b, s: after_a_rewind(b, s, fresh(b, blocks=Blocks(1, 2))),
    "of shape": lambda b, s: after_a_rewind(b, s, fresh(b, ids=[1, 2], hidden=zeros(1, 78))),
    "of width": lambda b, s: b.logits(zeros(2, 39)),
    "does not end": lambda b, s: load(WEIGHTS, Blocks(0, 2)).logits(zeros(1, 78)),
    "not a part": lambda b, s: b.new_state(Blocks(2, 4)),
    "of the span": lambda b, s: load(WEIGHTS, Blocks(1, 3)).new_state(Blocks(0, 2)),
    "length is negative": lambda b, s: b.truncate(s, -1),
    "longer than": lambda b, s: b.copy_prefix(s, b.new_state(WHOLE), 4),
    "itself": lambda b, s: b.copy_prefix(s, s, 1),
    "different blocks": lambda b, s: b.copy_prefix(s, b.new_state(Blocks(0, 2)), 1),
    "do not match": lambda b, s: kernel.forward(b._model, ((s.cache.handle, 0, 2),), zeros(1, 78)),
    "float32": lambda b, s: kernel.forward(b._model, ((s.cache.handle, 0, 2),), np.zeros((1, 78))),
    "outside the matrix": lambda b, s: pack("float32", 3, "float32", zeros(2, 4)),
    "whole rows": lambda b, s: pack("int4", 0, "float32", zeros(5)),
    "wrong dtype": lambda b, s: pack("float16", 0, "float32", zeros(1, 4)),
    "values have the": lambda b, s: pack("int8", 0, "int4", zeros(1, 4)),
    "outside the packed": lambda b, s: kernel.write_packed(kernel.new_matrix("int8", 1, 1), 4224, b"x"),
    "bytes lie": lambda b, s: kernel.read_packed(kernel.new_matrix("int8", 1, 1), -1, bytearray(1)),
    "size is out": lambda b, s: kernel.new_matrix("float32", 1 << 40, 1 << 40),
}


@pytest.mark.parametrize("complaint", MISTAKES)
def test_a_mistake_raises_and_changes_nothing(complaint):
    backend = load(WEIGHTS)
    state = backend.new_state(WHOLE)
    expected = step(backend, state, 0, [1, 2, 3])
    with pytest.raises(ValueError, match=complaint):
        MISTAKES[complaint](backend, state)
    assert_same_bits(step(backend, state, 2, [3]), expected[2:])


def test_nothing_in_gives_nothing_out():
    backend = load(WEIGHTS)
    assert backend.forward([]) == []
    assert backend.logits(step(backend, backend.new_state(WHOLE), 0, [])).shape == (0, 131)
