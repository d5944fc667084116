"""`Engine.backward`, on both paths."""

import threading
from collections import Counter

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from peerd.engine import gradients
from peerd.engine.files.weights import from_float32, to_float32
from peerd.protocol.model import Blocks, Tensor
from tests.engine.differentiating import apart, backward, finish, forward, least_bytes, noise, tensor
from tests.engine.driving import PATHS, load

BLOCKS, LENGTHS = Blocks(1, 5), (20, 3, 17)
HIDDEN, GRADIENT = noise(LENGTHS, 128)


@pytest.fixture(scope="module", params=PATHS)
def engine(request, tiny):
    return load(tiny, 0, 5, request.param)


@pytest.fixture(scope="module")
def expected(engine):
    return backward(engine, BLOCKS, LENGTHS, HIDDEN, GRADIENT)


def slices(engine, **changes):
    given = {"blocks": BLOCKS, "lengths": LENGTHS, "hidden": tensor(HIDDEN), "gradient": tensor(GRADIENT)}
    return engine.backward(**given | {"budget": 1 << 30} | changes)


def test_a_larger_budget_computes_fewer_blocks_again_and_changes_no_bit(engine, expected, monkeypatch):
    tape, runs = type(engine._backend.gradients.new_tape([1])), Counter()
    record = tape.record
    monkeypatch.setattr(tape, "record", lambda *given: runs.update([budget]) or record(*given))
    least, ample = least_bytes(engine, BLOCKS, LENGTHS), engine.ample_backward_bytes(BLOCKS, sum(LENGTHS))
    for budget in least, ample - 1, ample, 2 * ample:
        np.testing.assert_array_equal(finish(slices(engine, budget=budget)), expected)
    assert list(runs.values()) == [7, 5, 4, 4]


def test_a_sequence_alone_gives_the_same_bits(engine, expected):
    for hidden, gradient, part in zip(
        *(apart(rows, LENGTHS) for rows in (HIDDEN, GRADIENT, expected)), strict=True
    ):
        np.testing.assert_array_equal(backward(engine, BLOCKS, [len(hidden)], hidden, gradient), part)


def test_other_calls_run_between_slices_and_nobody_notices(engine, expected, monkeypatch):
    monkeypatch.setattr(gradients, "SLICE_SECONDS", 0)
    output, ours, other = forward(engine, Blocks(0, 1), [2], HIDDEN[:2]), slices(engine), slices(engine)
    next(other)
    for _ in range(2 * BLOCKS.count):
        next(ours), next(other), next(ours)
        assert not torch.is_inference_mode_enabled()
        np.testing.assert_array_equal(forward(engine, Blocks(0, 1), [2], HIDDEN[:2]), output)
    dropping = threading.Thread(target=other.close)
    dropping.start()
    np.testing.assert_array_equal(finish(ours), expected)
    dropping.join()


def test_sixteen_bit_inputs_are_widened(engine):
    narrow = [from_float32(rows, "bfloat16") for rows in (HIDDEN, GRADIENT)]
    hidden, gradient = (Tensor("bfloat16", rows.shape, rows.tobytes()) for rows in narrow)
    wide = backward(engine, BLOCKS, LENGTHS, *map(to_float32, narrow))
    np.testing.assert_array_equal(finish(slices(engine, hidden=hidden, gradient=gradient)), wide)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blocks": Blocks(4, 6)}, "not within this span"),
        ({"blocks": Blocks(2, 2)}, "not within this span"),
        ({"lengths": ()}, "lengths must lie"),
        ({"lengths": (40, 0)}, "lengths must lie"),
        ({"lengths": (2049,)}, "context of 2048"),
        ({"lengths": (20, 19)}, "hidden states have 40 rows, but the lengths add up to 39"),
        ({"gradient": tensor(GRADIENT[1:])}, "gradients have 39 rows"),
        ({"gradient": tensor(GRADIENT[:, 1:])}, "gradients have the shape"),
        ({"gradient": replace(tensor(GRADIENT), dtype="int32")}, "gradients cannot have the dtype"),
        ({"gradient": replace(tensor(GRADIENT), data=b"1234")}, "do not fill"),
        ({"gradient": tensor(GRADIENT * np.inf)}, "gradients hold values that are not finite"),
        ({"hidden": tensor(HIDDEN * np.nan)}, "hidden states hold values that are not finite"),
        ({"budget": 1000}, "not 1000"),
    ],
)
def test_malformed_inputs_are_refused(engine, change, message):
    with pytest.raises(ValueError, match=message):
        next(slices(engine, **change))


@pytest.mark.filterwarnings("error")
def test_an_overflow_raises_and_leaves_nothing_behind(engine, expected):
    with pytest.raises(FloatingPointError, match="gradients that are not finite"):
        finish(slices(engine, gradient=tensor(np.sign(GRADIENT) * np.float32(3e38))))
    np.testing.assert_array_equal(finish(slices(engine)), expected)
