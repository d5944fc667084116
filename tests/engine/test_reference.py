"""Split models against transformers running them whole, in float32."""

import functools

import numpy as np
import pytest
import torch
import transformers

from peerd.engine.backend import Segment
from peerd.engine.choice import EngineOptions
from peerd.engine.engines import load_backend
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks
from tests.engine.driving import checkpoint_of, greedy, load, quiet, split
from tests.models import CHAT_MODEL, GPT2_MODEL, save_tiny_llama

NEW_TOKENS = 8


@functools.cache
def reference(name):
    folder = checkpoint_of(name).source.fetch("model.safetensors", quiet).parent
    prompt = transformers.AutoTokenizer.from_pretrained(folder).encode(
        "The three largest cities of Italy are"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    output = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=NEW_TOKENS)
    return prompt, output[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    ("name", "path", "boundaries"),
    [
        (CHAT_MODEL, "native", (0, 15, 30)),
        (CHAT_MODEL, "native", (0, 1, 19, 30)),
        (CHAT_MODEL, "transformers", (0, 15, 30)),
        (CHAT_MODEL, "transformers", (0, 1, 19, 30)),
        (GPT2_MODEL, "transformers", (0, 3, 6)),
        ("openai-community/gpt2", "transformers", (0, 2, 11, 12)),
    ],
    ids=str,
)
def test_split_greedy_output_is_transformers(name, path, boundaries):
    prompt, expected = reference(name)
    engines = split(name, boundaries, path)
    assert {engine.info.path for engine in engines} == {path}
    assert greedy(engines, prompt, NEW_TOKENS) == expected


def assert_split_logits_match(folder, path):
    ids = list(range(20, 32))
    whole = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = whole(torch.tensor([ids])).logits[0].detach().numpy()
    hidden = None
    for blocks in (Blocks(0, 1), Blocks(1, 3), Blocks(3, 4)):
        backend = load_backend(checkpoint_of(folder), blocks, EngineOptions(1, path), quiet)
        state = backend.new_state(blocks)
        chunks = [
            Segment(state, part.start, ids[part], None if hidden is None else hidden[part])
            for part in (slice(0, 7), slice(7, 11), slice(11, 12))
        ]
        hidden = np.concatenate([backend.forward([chunk])[0] for chunk in chunks])
    np.testing.assert_allclose(backend.logits(hidden), expected, atol=2e-4)


@pytest.mark.parametrize("path", ["native", "transformers"])
@pytest.mark.parametrize("tied", [True, False])
def test_sharded_llama_with_head_and_embedding_apart(tmp_path, path, tied):
    assert_split_logits_match(save_tiny_llama(tmp_path, blocks=4, tied=tied, sharded=True), path)


def test_blocks_that_depend_on_chunking_are_refused(tiny, monkeypatch):
    mlp = transformers.models.llama.modeling_llama.LlamaMLP
    monkeypatch.setattr(mlp, "forward", lambda self, hidden: hidden.flip(1))
    with pytest.raises(SetupError, match="other numbers when run apart"):
        load(tiny, 1, 3, "transformers")


def test_blocks_that_use_foreign_weights_are_refused(tiny, monkeypatch):
    llama = transformers.models.llama.modeling_llama
    rotary = llama.LlamaRotaryEmbedding.forward

    def leaky(self, embedded, position_ids):
        return [part + embedded.mean() for part in rotary(self, embedded, position_ids)]

    monkeypatch.setattr(llama.LlamaRotaryEmbedding, "forward", leaky)
    with pytest.raises(SetupError, match="read the embedding too"):
        load(tiny, 1, 3, "transformers")
