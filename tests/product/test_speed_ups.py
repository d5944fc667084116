"""Batching, prefix reuse and speculation leave a real model's tokens as they are, in every format."""

import pytest
import trio

from bench.swarm import local_swarm
from peerd.client import connect
from tests.models import CHAT_MODEL, GPT2_MODEL
from tests.product.harness import run, status_at

LIST = "One red apple, two green pears, three ripe plums, four sour limes. " * 5 + "One red apple, two"
SAMPLED = {"max_new_tokens": 40, "temperature": 0.8, "top_p": 0.95, "ignore_eos": True}


@pytest.fixture(scope="module", params=["none", "int8", "int4"])
def swarm(request):
    """The first peer is the plain entry, and the second has the model itself as its draft."""
    with local_swarm(CHAT_MODEL) as swarm:
        swarm.launch("0:14", "--quantize", request.param).wait_ready()
        swarm.launch("14:30", "--quantize", request.param, "--draft", CHAT_MODEL).wait_ready()
        assert [peer.quantization for peer in status_at(swarm.peers[0]).peers] == [request.param] * 2
        yield swarm


async def answer(client, prompt, **options):
    async with client.generate(prompt, **SAMPLED | options) as stream:
        return [token.id async for token in stream], stream.result


async def test_guesses_from_the_text_and_from_a_draft_change_no_sampled_token(swarm):
    for entry, prompt in zip(swarm.peers, [LIST, "Why is the sea salty?"], strict=True):
        async with connect(entry.invite) as client:
            guessed, result = await answer(client, prompt, seed=5)
            plain, unguessed = await answer(client, prompt, seed=5, speculate=False)
        assert guessed == plain
        assert result.guessed_tokens > unguessed.guessed_tokens == 0


async def test_seeded_requests_batched_on_a_shared_prefix_answer_as_they_do_alone_and_cold(swarm):
    prompts = [[100, *range(1000, 1100 + 9 * index), 7 + index] for index in range(4)]
    batched = {}
    async with connect(swarm.invite) as client:

        async def ask(index):
            batched[index] = await answer(client, prompts[index], seed=index, max_new_tokens=12)

        alone, cold = await answer(client, prompts[3], seed=3, max_new_tokens=12, speculate=False)
        async with trio.open_nursery() as nursery:
            for index in range(4):
                nursery.start_soon(ask, index)
    assert batched[3][0] == alone
    assert cold.cached_tokens == 0
    assert [batched[index][1].cached_tokens for index in range(4)] == [101, 110, 119, 129]


def test_a_draft_with_another_tokenizer_is_refused(tiny_model, tmp_path):
    result = run(
        "peerd", tiny_model, "--draft", GPT2_MODEL, "--state-dir", tmp_path, "--listen", "127.0.0.1:0"
    )
    assert result.returncode == 1
    assert "has another tokenizer" in result.stderr
