"""Gradients on the transformers path."""

import pytest

from peerd.engine.family import backward as family_backward
from peerd.protocol.model import Blocks
from tests.engine.differentiating import autograd, backward, error, forward, noise
from tests.engine.family.checkpoints import BLOCKS, SMALL, save_family, whole_model
from tests.engine.family.routes import load_span

WIDTH = SMALL["hidden_size"]
WHOLE = Blocks(0, BLOCKS)
LENGTHS = (1, 17, 45)  # computed again, kept as a graph, and cut into chunks


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(family_backward, "CHUNK_TOKENS", 20)


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "bloom", "mixtral", "qwen3_5"])
def test_outputs_and_gradients_equal_autograd(tmp_path, name):
    engine, model = load_span(save_family(tmp_path, name), 0, BLOCKS), whole_model(tmp_path)
    hidden, gradient = noise(LENGTHS, WIDTH)
    for blocks in Blocks(0, 3), Blocks(3, 4):
        output, expected = autograd(model, blocks, LENGTHS, hidden, gradient)
        assert error(forward(engine, blocks, LENGTHS, hidden), output) < 2e-5
        assert error(backward(engine, blocks, LENGTHS, hidden, gradient), expected) < 2e-5
