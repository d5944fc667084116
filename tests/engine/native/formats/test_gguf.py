"""GGUF's types in the kernel, against the values that the `gguf` package gives."""

import itertools

import numpy as np
import pytest

from peerd.engine.native.extension import kernel
from tests.engine.differentiating import error
from tests.engine.native.formats.blocks import (
    TYPES,
    backend,
    block_columns,
    kernel_model,
    random_rows,
    random_tensors,
    values_of,
    widened,
)
from tests.engine.native.models import CONFIG, assert_same_bits, logits_of, some_ids, step

IDS = some_ids(70)
CHUNKS = [1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 14]  # every way of sharing tokens among registers


def config_for(name):
    """Where the type allows it, rows end within a superblock and within a group of inputs."""
    width, inner, size = (288, 96, 16) if block_columns(name) == 32 else (512, 256, 128)
    return CONFIG | {
        "num_hidden_layers": 1,
        "hidden_size": width,
        "intermediate_size": inner,
        "head_dim": size,
    }


def in_chunks(model):
    state, starts = model.new_state(model.info.blocks), [0, *itertools.accumulate(CHUNKS)]
    pieces = [step(model, state, start, IDS[start:end]) for start, end in itertools.pairwise(starts)]
    return np.concatenate([model.logits(piece) for piece in pieces])


def test_these_are_all_the_kernels_types():
    assert sorted(name for name in kernel.stored_formats() if name.isupper()) == TYPES


@pytest.mark.parametrize("name", TYPES)
def test_weights_unpack_to_exactly_the_packages_values(name):
    layout, tensors = random_tensors(config_for(name), lambda _: name)
    expected = values_of(*tensors[layout.embedding.name])
    for variant in kernel.variants():
        found = np.empty_like(expected)
        kernel.embed(kernel_model(layout, tensors, variant), tuple(range(len(found))), found)
        assert_same_bits(found, expected)


@pytest.mark.parametrize("name", TYPES)
def test_products_are_close_and_depend_on_no_chunk_thread_or_variant(name):
    layout, tensors = random_tensors(config_for(name), lambda _: name)
    expected = logits_of(backend(layout, tensors), IDS)
    assert error(expected, logits_of(backend(layout, widened(tensors)), IDS)) < 0.02
    for variant, threads in zip(kernel.variants(), itertools.cycle([1, 3])):
        assert_same_bits(in_chunks(backend(layout, tensors, variant, threads)), expected)


@pytest.mark.parametrize("fill", [0x00, 0x77, 0x7F, 0x80, 0xFF])
@pytest.mark.parametrize("name", TYPES)
def test_the_largest_codes_and_inputs_overflow_no_sum(name, fill):
    layout, tensors = random_tensors(config_for(name), lambda slot: "float32")
    width = layout.model.width
    head = random_rows(np.random.default_rng(0), name, layout.head.shape, fill)
    tensors |= {
        layout.head.name: (name, head),
        layout.final_norm.name: ("float32", np.ones(width, np.float32)),
    }
    hidden = np.ones((8, width), np.float32) * np.float32([1, -1] * 4)[:, None]
    expected = backend(layout, widened(tensors)).logits(hidden)
    for variant, rows in itertools.product(kernel.variants(), [2, 8]):
        found = backend(layout, tensors, variant).logits(hidden[:rows])
        np.testing.assert_allclose(found, expected[:rows], atol=2e-3)


def test_types_mix_freely_among_experts_layers():
    config = config_for("Q4_K") | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
    types = {"gate": "Q4_K", "up": "float32", "down": "Q6_K", "query": "Q8_0", "value": "MXFP4"}
    layout, tensors = random_tensors(
        config, lambda slot: types.get(slot.role.split("#")[0].split(".")[0], "Q5_K")
    )
    expected = logits_of(backend(layout, tensors), IDS)
    exact = logits_of(backend(layout, widened(tensors)), IDS)
    # Rounding may send a token to another expert.
    assert np.median([error(ours, theirs) for ours, theirs in zip(expected, exact, strict=True)]) < 0.02
    assert_same_bits(in_chunks(backend(layout, tensors, threads=1)), expected)


@pytest.mark.parametrize("name", TYPES)
def test_a_matrix_takes_about_what_it_takes_in_the_file(name):
    stored = random_rows(np.random.default_rng(0), name, (64, 512)).nbytes
    assert stored <= kernel.matrix_bytes(64, 512, name) <= stored * (1.06 if name == "MXFP4" else 1.02)


def test_rows_of_another_type_or_of_partial_blocks_are_refused():
    rows = random_rows(np.random.default_rng(0), "Q4_0", (16, 32))
    with pytest.raises(ValueError, match="wrong dtype"):
        kernel.pack(kernel.new_matrix("IQ4_NL", 16, 32), 0, "Q4_0", rows, "portable")
    with pytest.raises(ValueError, match="whole blocks"):
        kernel.new_matrix("Q4_K", 16, 288)
