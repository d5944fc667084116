"""Sessions over a chain of engines, and their logits beside those of the whole model."""

from itertools import pairwise

import numpy as np
import torch

from peerd.engine import torch as torch_engine
from peerd.engine.chat.model_text import load_text
from peerd.engine.runner import Runner
from peerd.protocol.engine import Work
from peerd.protocol.model import Blocks
from tests.engine.driving import checkpoint_of, quiet, values
from tests.models import TINY_VOCABULARY

TOKENS = np.random.default_rng(0).integers(2, TINY_VOCABULARY, size=40).tolist()
OTHER = TOKENS[::-1]


def load_span(folder, start, end, **numerics):
    """On the transformers path, with numerics that may be a GPU's."""
    checkpoint = checkpoint_of(folder)
    structure, weights = torch_engine.SplitModel(checkpoint.config), checkpoint.weights(quiet)
    backend = torch_engine.load(
        structure, weights, Blocks(start, end), torch_engine.Numerics(**numerics), 1, quiet
    )
    return Runner(backend, checkpoint.info, lambda *given: load_text(checkpoint).follower(*given))


def load_spans(folder, *boundaries, **numerics):
    return [load_span(folder, start, end, **numerics) for start, end in pairwise(boundaries)]


class Leg:
    def __init__(self, engine, blocks=None):
        self.engine = engine
        self.cache = engine.new_cache(blocks or engine.info.blocks)
        self.held = 0


def open_route(engines):
    return [Leg(engine) for engine in engines]


def step_together(steps):
    """Each step is a route and its tokens; a leg computes what it lacks. Returns all the logits."""
    hidden = [None] * len(steps)
    for legs in zip(*(route for route, _ in steps), strict=True):
        works = [
            Work(leg.cache, tokens, min(leg.held, len(tokens)), inputs, outputs=len(tokens))
            for leg, (_, tokens), inputs in zip(legs, steps, hidden, strict=True)
        ]
        hidden = [outcome.hidden for outcome in legs[0].engine.run(works)]
        for leg, work in zip(legs, works, strict=True):
            leg.held = len(work.tokens)
    return [legs[0].engine._backend.logits(values(each)) for each in hidden]


def step(route, tokens):
    return step_together([(route, tokens)])[0]


def in_chunks(route, tokens, ends=(3, 17, 18, 19, 31, 32, 33)):
    for end in ends:
        if route[0].held < end < len(tokens):
            step(route, tokens[:end])
    return step(route, tokens)


@torch.inference_mode()
def logits_of(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def assert_matches(logits, model, tokens):
    np.testing.assert_allclose(logits, logits_of(model, tokens), atol=5e-4, rtol=1e-4)


def relative_error(logits, model, tokens):
    expected = logits_of(model, tokens)
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)
