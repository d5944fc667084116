"""Penalties and grammars keep what they have read of a session, and forget what is replaced."""

import random

import pytest
from msgspec.structs import replace

from peerd.protocol.engine import Work
from peerd.protocol.model import Blocks, Sampling
from tests.engine.driving import load

PROMPT = 300
PENALTIES = {"repetition_penalty": 1.5, "frequency_penalty": 1.0, "presence_penalty": 1.0, "temperature": 1.0}
SAMPLINGS = [
    Sampling(answer_start=PROMPT, **PENALTIES),
    Sampling(answer_start=PROMPT, grammar="start: /([a-m]{3}[n-z]{3}){200}/", **PENALTIES),
]


class Watched(list):
    read = 0

    def __getitem__(self, index):
        taken = super().__getitem__(index)
        self.read += len(taken) if isinstance(index, slice) else 1
        return taken


@pytest.fixture(scope="module")
def engine(tiny_model):
    return load(tiny_model, 0, 6)


def next_token(engine, cache, tokens, position, sampling):
    compiled = sampling.grammar and engine.prepare(sampling.grammar, lambda: None)
    return engine.run([Work(cache, tokens, position, samples=1, sampling=sampling, compiled=compiled)])[
        0
    ].sampled[0]


@pytest.mark.parametrize("sampling", SAMPLINGS, ids=["penalties", "grammar"])
def test_a_step_reads_only_its_own_tokens(engine, sampling):
    cache, tokens, position = engine.new_cache(Blocks(0, 6)), Watched([5] * PROMPT), 0
    for _ in range(40):
        tokens.read = 0
        tokens.append(next_token(engine, cache, tokens, position, sampling))
        position = len(tokens) - 1
    assert tokens.read < 10


@pytest.mark.parametrize("sampling", SAMPLINGS, ids=["penalties", "grammar"])
def test_replaced_tokens_leave_no_trace(engine, sampling):
    def answer(cache, tokens, position, seed):
        for _ in range(8):
            tokens = [*tokens, next_token(engine, cache, tokens, position, replace(sampling, seed=seed))]
            position = len(tokens) - 1
        return tokens

    prompt, used = random.Random(0).choices(range(2, 320), k=PROMPT), engine.new_cache(Blocks(0, 6))
    for seed in range(1, 6):
        answer(used, prompt, 0 if seed == 1 else PROMPT - 1, seed)
        other = answer(engine.new_cache(Blocks(0, 6)), prompt, 0, -seed)
        assert answer(used, other, PROMPT, seed) == answer(engine.new_cache(Blocks(0, 6)), other, 0, seed)
