"""A warm spare, as real processes."""

import json

from peerd.client import Route, Token, connect
from peerd.protocol import limits
from tests.product.harness import (
    is_idle,
    launch_rigged,
    rig,
    start_rigged,
    status_at,
    swarmctl,
    token_ids,
    wait_held,
    wait_until,
)

PROMPT = [10 + n * n % 47 for n in range(limits.SPARE_TOKENS + 90)]
SAMPLED = {"max_new_tokens": 80, "temperature": 1, "seed": 3, "ignore_eos": True, "speculate": False}
HELD_AT = len(PROMPT) + 60


async def test_a_spare_follows_a_long_session_and_takes_over_with_nearly_the_whole_prefix(swarm):
    head, tail = start_rigged(swarm, "0:3", "3:6")
    async with connect(head.invite) as client:
        expected = await token_ids(client, PROMPT, **SAMPLED)
        rig(tail, hold=HELD_AT)
        async with client.generate(PROMPT, **SAMPLED) as stream:
            wait_held(tail)
            # Another address makes it another machine.
            spare = launch_rigged(swarm, "2:6", "--listen", "127.0.0.2:0", "--name", "den").wait_ready()
            near = HELD_AT - 1 - limits.SPARE_BATCH_TOKENS
            wait_until(lambda: any(s.cached >= near for peer in status_at(head).peers for s in peer.spares))
            assert (
                "Warm spare for blocks 3:6: den" in swarmctl("status", "--state-dir", head.state_dir).stdout
            )
            listing = swarmctl("sessions", "--json", "--state-dir", head.state_dir).stdout
            (listed,) = json.loads(listing)["sessions"][0]["spares"]
            assert (listed["peer"], listed["start"], listed["end"]) == (spare.id, 3, 6)
            tail.kill()
            events = [event async for event in stream.events()]
    assert [event.id for event in events if isinstance(event, Token)] == expected
    first, last = [event for event in events if isinstance(event, Route)][-1].legs
    assert (last.peer, last.start) == (spare.id, 3) and min(first.cached, last.cached) >= near
    wait_until(lambda: is_idle(head))
