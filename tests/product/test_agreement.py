import functools

import pytest

from bench.swarm import local_swarm
from peerd.client import connect
from peerd.daemon import run_peer
from tests.models import CHAT_MODEL, GPT2_MODEL

PROMPT = "The three primary colours of light are"
NEW_TOKENS = 16


@functools.cache
def greedy_reference(name):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    output = model.generate(**prompt, do_sample=False, max_new_tokens=NEW_TOKENS)
    ids = output[0, prompt.input_ids.shape[1] :].tolist()
    return ids, tokenizer.decode(ids, skip_special_tokens=True)


async def assert_reference(invite, model, engine, legs):
    async with connect(invite) as client:
        async with client.generate(PROMPT, max_new_tokens=NEW_TOKENS, temperature=0) as stream:
            ids = [token.id async for token in stream]
        assert {peer.path for peer in (await client.status()).peers} == {engine}
    assert len(stream.result.closed) == legs
    assert (ids, stream.result.text) == greedy_reference(model)


async def test_greedy_output_over_two_and_three_native_peers_equals_transformers():
    with local_swarm(CHAT_MODEL) as swarm:
        _, rest = swarm.start("0:10", "10:30")
        await assert_reference(swarm.invite, CHAT_MODEL, "native", 2)
        rest.kill()
        swarm.start("10:20", "20:30")
        await assert_reference(swarm.invite, CHAT_MODEL, "native", 3)


@pytest.mark.parametrize(("model", "blocks"), [(CHAT_MODEL, 30), (GPT2_MODEL, 6)])
async def test_greedy_output_over_two_and_three_transformers_peers_equals_transformers(model, blocks):
    """These peers share this process, or each would import torch. `test_families` runs them apart."""
    third = blocks // 3
    peer = functools.partial(run_peer, model, engine="transformers", listen="127.0.0.1:0")
    async with peer(blocks=f"0:{third}") as first:
        joiner = functools.partial(peer, join=first.invite)
        async with joiner(blocks=f"{third}:{blocks}"):
            await assert_reference(first.invite, model, "transformers", 2)
        async with joiner(blocks=f"{third}:{2 * third}"), joiner(blocks=f"{2 * third}:{blocks}"):
            await assert_reference(first.invite, model, "transformers", 3)
