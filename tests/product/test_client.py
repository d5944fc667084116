"""The client and the embedded peer, under asyncio and under trio."""

import asyncio
import functools
import subprocess
import sys
import threading

import anyio
import pytest

from peerd.client import Cancelled, DeadlineExceeded, InvalidRequest, TooLong, Unreachable, connect
from peerd.daemon import SetupError, run_peer
from tests.product.harness import GREEDY, is_idle, rigged, token_ids

ENDLESS = {"max_new_tokens": 2000, **GREEDY}


def under_both_loops(test):
    @pytest.mark.parametrize("backend", ["asyncio", "trio"])
    def run(backend, tiny_pair):
        anyio.run(functools.partial(test, tiny_pair), backend=backend)
        assert is_idle(tiny_pair.peers[0])
        for thread in threading.enumerate():
            if thread.name.startswith("peerd "):
                thread.join(30)
                assert not thread.is_alive()

    return run


def assert_ended_in_order(stream, swarm):
    assert isinstance(stream.error, Cancelled)
    assert [(leg.peer, leg.confirmed) for leg in stream.error.closed] == [
        (p.id, True) for p in swarm.peers[::-1]
    ]


@under_both_loops
async def test_concurrent_seeded_requests_equal_the_same_alone(swarm):
    together = {}

    async def ask(seed, answers):
        answers[seed] = await token_ids(client, "Once", max_new_tokens=20, seed=seed, ignore_eos=True)

    async with connect(swarm.invite) as client:
        async with anyio.create_task_group() as tasks:
            for seed in range(4):
                tasks.start_soon(ask, seed, together)
        alone = {}
        for seed in range(4):
            await ask(seed, alone)
    assert together == alone
    assert alone[0] != alone[1]


@under_both_loops
async def test_leaving_early_ends_the_session_in_order(swarm):
    with rigged(swarm.peers[1], slow=0.05):
        async with connect(swarm.invite) as client, client.generate("Once", **ENDLESS) as stream:
            await anext(stream)
    assert_ended_in_order(stream, swarm)


@under_both_loops
async def test_a_cancel_scope_ends_the_session_in_order(swarm):
    with rigged(swarm.peers[1], slow=0.05), anyio.CancelScope() as scope:
        async with (
            connect(swarm.invite) as client,
            client.session(max_length=2048) as session,
            session.generate("Once", **ENDLESS) as stream,
        ):
            async for _ in stream:
                scope.cancel()
    assert scope.cancelled_caught
    assert_ended_in_order(stream, swarm)


@pytest.mark.parametrize("repeatedly", [False, True])
def test_cancelling_an_asyncio_task_ends_the_session_in_order(tiny_pair, repeatedly):
    async def read(streaming):
        async with connect(tiny_pair.invite) as client, client.generate("Once", **ENDLESS) as stream:
            await anext(stream)
            streaming.set_result(stream)
            await stream.text()

    async def main():
        task = asyncio.create_task(read(streaming := asyncio.Future()))
        stream = await streaming
        while task.cancel() and repeatedly:  # noqa: ASYNC110 - a cancellation on every turn of the loop
            await asyncio.sleep(0)
        await asyncio.wait([task])
        assert task.cancelled()
        return stream

    with rigged(tiny_pair.peers[1], slow=0.05):
        assert_ended_in_order(asyncio.run(main()), tiny_pair)
    assert is_idle(tiny_pair.peers[0])


@under_both_loops
async def test_errors_leave_every_block_as_themselves(swarm):
    with pytest.raises(TooLong):
        async with connect(swarm.invite) as client, client.generate("Once", max_new_tokens=10**6):
            pytest.fail("a refusal comes on entering the block")
    with pytest.raises(DeadlineExceeded), rigged(swarm.peers[1], slow=0.05):
        async with connect(swarm.invite) as client:
            await token_ids(client, "Once", timeout=0.2, **ENDLESS)
    with pytest.raises(KeyError, match="the caller's own"):
        async with connect(swarm.invite) as client, client.session(64) as session, session.generate("Once"):
            raise KeyError("the caller's own")
    with pytest.raises(InvalidRequest, match="invite"):
        async with connect(swarm.invite[:-3]):
            pytest.fail("the invite is cut short")


@under_both_loops
async def test_a_sessions_history_is_what_the_caller_received(swarm):
    async with connect(swarm.invite) as client:
        whole = await token_ids(client, [7, 8], max_new_tokens=12, seed=5, ignore_eos=True)
        async with client.session(max_length=64, seed=5) as session:
            assert await token_ids(session, [7, 8], max_new_tokens=0) == []
            async with session.generate(max_new_tokens=40, ignore_eos=True) as stream:
                first = [(await anext(stream)).id for _ in range(4)]
            assert session.tokens == [7, 8, *first]
            assert first + await token_ids(session, None, max_new_tokens=8, ignore_eos=True) == whole


@under_both_loops
async def test_an_embedded_peer_serves_until_its_block_is_left(swarm):
    async with connect(swarm.invite) as client:
        expected = await token_ids(client, "Once", max_new_tokens=5, **GREEDY)
    with anyio.CancelScope() as scope:
        async with run_peer(swarm.model, listen="127.0.0.1:0") as peer, connect(peer.invite) as client:
            assert await token_ids(client, "Once", max_new_tokens=5, **GREEDY) == expected
            scope.cancel()
            await peer.wait_stopped()
    assert scope.cancelled_caught
    with pytest.raises(Unreachable, match=r"--listen 0\.0\.0\.0:"):
        async with connect(peer.invite):
            pytest.fail("the peer has stopped")


@under_both_loops
async def test_an_embedded_peer_that_cannot_start_says_why(swarm):
    with pytest.raises(SetupError, match="has 6 blocks"):
        async with run_peer(swarm.model, blocks="0:7", listen="127.0.0.1:0"):
            pytest.fail("there is no such block")


def test_the_client_loads_no_model_code(tiny_pair):
    script = """
import asyncio, sys
from peerd.client import connect

async def main():
    async with connect(sys.argv[1]) as swarm, swarm.generate("Once", max_new_tokens=1) as stream:
        await stream.text()
    print(stream.result.completion_tokens, {"torch", "transformers", "numpy"} & set(sys.modules))

asyncio.run(main())
"""
    result = subprocess.run([sys.executable, "-c", script, tiny_pair.invite], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("1 set()\n", "")
