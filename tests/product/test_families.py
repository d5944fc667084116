"""Families with a sliding window or a recurrent state, through a failover of real processes."""

import pytest
import torch
import trio

from bench.swarm import local_swarm
from peerd.client import Route, Token, connect
from tests.engine.torch.checkpoints import save_family, whole_model
from tests.product.harness import GREEDY, launch_rigged, replace_held, rig, wait_held

PROMPT = list(range(10, 20)) * 2  # Repeats invite guesses.


@pytest.mark.parametrize("engine", ["native", "transformers"])
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
async def test_the_answer_survives_the_loss_of_a_peer(tmp_path, family, engine):
    options = "--device", "cpu", "--engine", engine
    folder = save_family(tmp_path, family)
    whole = whole_model(folder).generate(
        torch.tensor([PROMPT]), do_sample=False, max_new_tokens=24, eos_token_id=None
    )
    with local_swarm(folder) as swarm:
        head = launch_rigged(swarm, "0:2", *options).wait_ready()
        doomed, spare = (launch_rigged(swarm, "2:4", *options) for _ in range(2))
        rig(spare, hold=0)
        rig(doomed.wait_ready(), hold=32)
        wait_held(spare)
        async with (
            connect(head.invite) as client,
            client.generate(PROMPT, max_new_tokens=24, **GREEDY) as stream,
        ):
            await trio.to_thread.run_sync(replace_held, doomed, spare)
            events = [event async for event in stream.events()]
    assert [event.id for event in events if isinstance(event, Token)] == whole[0, len(PROMPT) :].tolist()
    assert [event.legs[-1].peer for event in events if isinstance(event, Route)] == [doomed.id, spare.id]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
async def test_turns_that_rewrite_the_past_reuse_it_and_answer_as_the_whole_model_does(tmp_path, family):
    folder = save_family(tmp_path, family, max_position_embeddings=2048, num_key_value_heads=4)
    model, tokens = whole_model(folder), PROMPT * 50
    with local_swarm(folder) as swarm:
        swarm.start("0:2", "2:4", options=("--threads", "1", "--engine", "native"))
        async with connect(swarm.invite) as client:
            for kept in (0, 997, 1030, 500):
                tokens = tokens[:kept] + [7, 8, 9] * 10 if kept else tokens
                whole = model.generate(
                    torch.tensor([tokens]), do_sample=False, max_new_tokens=24, eos_token_id=None
                )
                async with client.generate(tokens, max_new_tokens=24, **GREEDY) as stream:
                    tokens = tokens + [token.id async for token in stream]
                assert tokens == whole[0].tolist()
                assert stream.result.cached_tokens == kept
