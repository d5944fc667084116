import functools

import pytest

from bench.swarm import local_swarm
from peerd.client import connect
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


@pytest.mark.parametrize(
    ("model", "blocks", "engine"),
    [(CHAT_MODEL, 30, "native"), (CHAT_MODEL, 30, "transformers"), (GPT2_MODEL, 6, "transformers")],
)
async def test_greedy_output_over_two_and_three_peers_equals_transformers(model, blocks, engine):
    third = blocks // 3
    spans = [f"0:{third}", f"{third}:{blocks}", f"{third}:{2 * third}", f"{2 * third}:{blocks}"]
    with local_swarm(model) as swarm:
        swarm.start("none")
        peers = swarm.start(*spans[:2], options=("--engine", engine))
        for legs in (2, 3):
            if legs == 3:
                peers[1].kill()
                swarm.start(*spans[2:], options=("--engine", engine))
            async with connect(swarm.invite) as client:
                async with client.generate(PROMPT, max_new_tokens=NEW_TOKENS, temperature=0) as stream:
                    ids = [token.id async for token in stream]
                assert {peer.path for peer in (await client.status()).peers} == {None, engine}
            assert len(stream.result.closed) == legs
            assert (ids, stream.result.text) == greedy_reference(model)
