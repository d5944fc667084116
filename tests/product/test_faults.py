"""Peers and clients that die, freeze or keep bad time, as real processes."""

import signal

import pytest

from peerd.client import NoRoute, Route, Token, connect
from tests.product.harness import (
    events_of,
    is_idle,
    launch_rigged,
    read_until,
    rig,
    rigged,
    start_rigged,
    started,
    status_at,
    token_ids,
    wait_held,
    wait_until,
)

PROMPT = list(range(10, 20))
SAMPLED = {"max_new_tokens": 40, "temperature": 1, "seed": 3, "ignore_eos": True}


async def test_the_client_resumes_at_another_entry_when_its_own_is_killed(swarm):
    entry, holder = start_rigged(swarm, "none", "0:6")
    async with connect(entry.invite) as client:
        async with client.generate(PROMPT, **SAMPLED) as undisturbed:
            expected = [token async for token in undisturbed]
        rig(holder, hold=30)
        async with client.generate(PROMPT, **SAMPLED) as stream:
            received = [await anext(stream) for _ in range(20)]
            wait_held(holder)
            entry.kill()
            rig(holder, hold=None)
            received += [token async for token in stream]
    assert received == expected
    assert (stream.result.text, stream.result.prompt_tokens) == (undisturbed.result.text, len(PROMPT))
    wait_until(lambda: is_idle(holder))


async def test_a_frozen_peer_is_routed_round_shown_as_gone_and_harmless_when_it_wakes(swarm):
    head, sleeper = start_rigged(swarm, "0:3", "3:6")
    async with connect(head.invite) as client:
        expected = await token_ids(client, PROMPT, **SAMPLED)
        rig(sleeper, hold=20)
        async with client.generate(PROMPT, **SAMPLED) as stream:
            [spare] = start_rigged(swarm, "3:6")
            rig(spare, hold=35)
            wait_held(sleeper)
            sleeper.freeze()
            wait_held(spare)
            assert [peer.id for peer in (await client.status()).gone] == [sleeper.id]

            rig(sleeper, hold=None)
            sleeper.thaw()
            wait_until(lambda: "leg closed" in sleeper.log.partition(stream.session)[2])
            rig(spare, hold=None)
            events = [event async for event in stream.events()]
        assert [event.id for event in events if isinstance(event, Token)] == expected
        assert [event.legs[-1].peer for event in events if isinstance(event, Route)] == [sleeper.id, spare.id]
        wait_until(lambda: len(status_at(head).peers) == 3 and is_idle(head))


async def test_a_spans_only_holder_is_missed_by_its_blocks_and_service_returns_with_it(swarm):
    head, tail = start_rigged(swarm, "0:3", "3:6")
    async with connect(head.invite) as client:
        expected = await token_ids(client, PROMPT, **SAMPLED)
        with rigged(tail, hold=20), pytest.raises(NoRoute, match="3:6"):
            async with client.generate(PROMPT, **SAMPLED) as stream:
                wait_held(tail)
                tail.kill()
                await stream.text()
        status = await client.status()
        assert (status.ready, [str(gap) for gap in status.missing]) == (False, ["3:6"])
        tail.launch()
        tail.wait_ready()
        assert await token_ids(client, PROMPT, **SAMPLED) == expected


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_every_peer_frees_the_session_of_a_lost_client(tiny_pair, blow):
    head, tail = tiny_pair.peers
    arguments = ["generate", "Once", "--max-new-tokens=2000", "--ignore-eos", "--json", "--join", head.invite]
    with rigged(tail, slow=0.1), started("swarmctl", *arguments) as client:
        session = read_until(client, "route")["session"]
        assert [peer.legs for peer in status_at(head).peers] == [1, 1]
        client.send_signal(blow)
        wait_until(lambda: is_idle(head))
    wait_until(lambda: any(session in line and "ending=cancelled" in line for line in head.log.splitlines()))


@pytest.mark.parametrize("seconds", [-600, 600])
def test_a_peer_whose_clock_is_ten_minutes_off_joins_and_keeps_deadlines(swarm, seconds):
    [head] = start_rigged(swarm, "0:3")
    skewed = launch_rigged(swarm, "3:6", RIG_CLOCK=str(seconds)).wait_ready()

    def ending(entry, *options):
        with started(
            "swarmctl", "generate", "Once", "--ignore-eos", "--json", "--join", entry.invite, *options
        ) as client:
            return events_of(client.stdout.read())[-1]

    for entry in (head, skewed):
        assert ending(entry, "--max-new-tokens=3", "--timeout=60")["type"] == "done"
    rig(head, slow=0.1)
    assert ending(skewed, "--timeout=0.3")["code"] == "deadline_exceeded"
