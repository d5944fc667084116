"""On the CPU, weights stay in the 16 bits in which they are stored."""

import pytest
import torch

from peerd.engine.choice import EngineOptions
from peerd.engine.engines import footprint, load_engine, stored_footprint
from peerd.engine.torch import narrow
from peerd.engine.torch.narrow import Narrow
from peerd.protocol.model import Blocks
from tests.engine.driving import checkpoint_of, quiet
from tests.engine.torch.checkpoints import (
    BLOCKS,
    FAMILIES,
    RECURRENT,
    edit_config,
    edit_tensors,
    save_family,
    whole_model,
)
from tests.engine.torch.routes import TOKENS, in_chunks, open_route, relative_error

WHOLE, OPTIONS = Blocks(0, BLOCKS), EngineOptions(1, path="transformers")


def held_bytes(engine):
    return sum(getattr(each, "stored", each).nbytes for each in engine._backend._model.parameters())


def load(folder):
    return load_engine(checkpoint_of(folder), WHOLE, OPTIONS, quiet)


def claim_bfloat16(folder):
    edit_config(folder, lambda config: config | {"dtype": "bfloat16"})


@pytest.mark.parametrize("name", [*FAMILIES, *RECURRENT])
def test_a_span_takes_half_the_memory_and_computes_as_in_float32(tmp_path, name):
    wide = footprint(checkpoint_of(save_family(tmp_path, name)), OPTIONS).weights(WHOLE)
    edit_tensors(tmp_path, lambda all: {name: each.bfloat16() for name, each in all.items()})
    claim_bfloat16(tmp_path)
    engine = load(tmp_path)
    assert held_bytes(engine) == footprint(checkpoint_of(tmp_path), OPTIONS).weights(WHOLE) < 0.54 * wide
    assert relative_error(in_chunks(open_route([engine]), TOKENS), whole_model(tmp_path), TOKENS) < 1e-4
    assert engine.info.backward is not None


def test_float32_weights_are_not_rounded_whatever_the_config_says(tmp_path):
    claim_bfloat16(save_family(tmp_path, "gpt2"))
    planned = stored_footprint(checkpoint_of(tmp_path), WHOLE, OPTIONS, quiet).weights(WHOLE)
    claimed = footprint(checkpoint_of(tmp_path), OPTIONS).weights(WHOLE)
    assert held_bytes(load(tmp_path)) == planned > 1.9 * claimed


def test_a_token_reads_only_the_experts_that_it_chooses(tmp_path):
    sizes = footprint(checkpoint_of(save_family(tmp_path, "mixtral")), OPTIONS)
    two_of_four = 2 * 3 * 32 * 64 * 4
    assert sizes.block_reads == tuple(size - two_of_four for size in sizes.block_bytes)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_in_slices_and_its_gradient_are_those_of_the_whole(monkeypatch, transposed):
    monkeypatch.setattr(narrow, "SLICE_VALUES", 30)
    stored = torch.randn(12, 12, generator=torch.Generator().manual_seed(0)).bfloat16()
    results = []
    for weight in (Narrow(stored), stored.float()):
        inputs = torch.linspace(-1, 1, 36).reshape(3, 12).requires_grad_()
        (result := inputs @ (weight.T if transposed else weight)).square().sum().backward()
        results.append((result, inputs.grad))
    torch.testing.assert_close(*results)


def test_a_family_that_changes_a_weight_is_not_ignored():
    with pytest.raises(NotImplementedError, match="would change a weight"):
        Narrow(torch.ones(2, 2).half()).mul_(2)


def test_arranging_a_weight_or_multiplying_by_a_stack_never_widens_all_of_it(monkeypatch):
    stored, inputs = torch.arange(48.0).reshape(2, 4, 6).bfloat16(), torch.ones(2, 3, 4)
    weight, expected = Narrow(stored), torch.bmm(inputs, stored.float())
    widened, widen = [], torch.Tensor.float
    monkeypatch.setattr(torch.Tensor, "float", lambda each: widened.append(each.numel()) or widen(each))
    with torch.inference_mode():
        views = [weight[0].T, weight.mT, weight.reshape(8, 6), weight.flatten(), *weight.chunk(2)]
        assert all(isinstance(view, Narrow) for view in views)
        assert torch.equal(torch.bmm(inputs, weight), expected)
    assert max(widened) < stored.numel()
