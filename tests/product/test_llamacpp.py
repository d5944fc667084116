"""Real peers on llama.cpp, beside native ones."""

import json
import signal

import pytest

from bench.swarm import local_swarm
from peerd.client import connect
from tests.engine.llamacpp.driving import child_of
from tests.product.harness import (
    GREEDY,
    is_idle,
    launch_rigged,
    replace_held,
    rig,
    swarmctl,
    token_ids,
    wait_held,
    wait_until,
)
from tests.tiny_gguf import save_tiny_gguf

PROMPT = list(range(10, 20))
# In float32 the two engines differ by far less than this model's best token does from its second.
ANSWER = GREEDY | {"max_new_tokens": 30, "repetition_penalty": 2.0, "speculate": False}
LLAMACPP, NATIVE = ("--engine", "llamacpp"), ("--engine", "native")


@pytest.fixture
def swarm(tmp_path):
    with local_swarm(save_tiny_gguf(tmp_path / "tiny.gguf", "F32")) as swarm:
        yield swarm


async def test_either_engine_takes_over_from_the_other_in_the_middle_of_an_answer(swarm):
    first = launch_rigged(swarm, "0:2", *NATIVE).wait_ready()
    serving = launch_rigged(swarm, "2:4", *NATIVE).wait_ready()
    async with connect(first.invite) as client:
        expected = await token_ids(client, PROMPT, **ANSWER)
        assert len(set(expected)) > 10
        for blocks, engine in ("1:4", LLAMACPP), ("2:4", NATIVE):  # llama.cpp's leg is a part of its span
            rig(serving, hold=25)
            async with client.generate(PROMPT, **ANSWER) as stream:
                replace_held(serving, serving := launch_rigged(swarm, blocks, *engine))
                assert [token.id async for token in stream] == expected
            status = json.loads(swarmctl("status", "--join", first.invite, "--json").stdout)
            assert {peer["id"]: peer["engine"] for peer in status["peers"]}[serving.id] == engine[1]


async def test_an_answer_outlives_the_death_of_llamacpp_on_the_only_holder(swarm):
    first = launch_rigged(swarm, "0:2", *LLAMACPP).wait_ready()
    last = launch_rigged(swarm, "2:4", *LLAMACPP).wait_ready()
    async with connect(first.invite) as client:
        expected = await token_ids(client, PROMPT, **ANSWER)
        for peer, harm in (first, signal.SIGKILL), (last, signal.SIGSTOP):
            rig(peer, hold=25)
            async with client.generate([*PROMPT, expected[0]], **ANSWER | {"max_new_tokens": 40}) as stream:
                wait_held(peer)
                child_of(peer.process.pid).send_signal(harm)
                rig(peer, hold=None)
                assert [token.id async for token in stream][:29] == expected[1:]
            assert "starting llama.cpp again" in peer.log and "leg failed" in peer.log
    wait_until(lambda: is_idle(first))
    child = child_of(last.process.pid)
    last.process.terminate()
    assert last.process.wait() == 0 and not child.is_running()
