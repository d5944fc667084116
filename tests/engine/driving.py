"""Drives engines as a session does, without actors."""

from itertools import pairwise

import numpy as np

from peerd.engine.choice import EngineOptions
from peerd.engine.engines import load_engine
from peerd.engine.files.checkpoint import open_checkpoint
from peerd.engine.files.weights import STORAGE, to_float32
from peerd.protocol.engine import Work
from peerd.protocol.model import Blocks, Sampling

GREEDY = Sampling(temperature=0)
PATHS = ["native", "transformers"]


def quiet(label, done, total):
    pass


def checkpoint_of(model, expected=None):
    return open_checkpoint(str(model), expected=expected, progress=quiet)


def load(model, start, end, path="auto"):
    return load_engine(checkpoint_of(model), Blocks(start, end), EngineOptions(1, path), quiet)


def split(model, boundaries, path):
    return [load(model, start, end, path) for start, end in pairwise(boundaries)]


def values(tensor):
    return to_float32(np.frombuffer(tensor.data, STORAGE[tensor.dtype])).reshape(tensor.shape)


def greedy(engines, prompt, count, adapter=None):
    caches = [engine.new_cache(engine.info.blocks, adapter) for engine in engines]
    tokens, position = list(prompt), 0
    for _ in range(count):
        hidden = None
        for engine, cache in zip(engines, caches, strict=True):
            samples = int(engine is engines[-1])
            work = Work(cache, tokens, position, hidden, position, len(tokens) - position, samples, GREEDY)
            (outcome,) = engine.run([work])
            hidden = outcome.hidden
        position = len(tokens)
        tokens = [*tokens, *outcome.sampled]
    return tokens[len(prompt) :]
