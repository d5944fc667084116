"""Families with a sliding window or a recurrent state, through a failover of real processes."""

import pytest
import torch
import trio

from bench.swarm import local_swarm
from peerd.client import Route, Token, connect
from tests.engine.torch.checkpoints import save_family, whole_model
from tests.product.harness import GREEDY, launch_rigged, replace_held, rig, wait_held

PROMPT = list(range(10, 20)) * 2  # Repeats invite guesses.


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
async def test_the_answer_survives_the_loss_of_a_peer(tmp_path, family):
    folder = save_family(tmp_path, family)
    whole = whole_model(folder).generate(
        torch.tensor([PROMPT]), do_sample=False, max_new_tokens=24, eos_token_id=None
    )
    with local_swarm(folder) as swarm:
        head = launch_rigged(swarm, "0:2", "--device", "cpu").wait_ready()
        doomed, spare = (launch_rigged(swarm, "2:4", "--device", "cpu") for _ in range(2))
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
