"""Real peers that work on one stream at once give the tokens of one step at a time."""

import re

from peerd.client import connect
from tests.product.harness import GREEDY, launch_rigged, rigged, wait_until

SCHEMA = {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "minItems": 20}
SAMPLED = {"temperature": 0.1, "seed": 5, "repetition_penalty": 1.1, "frequency_penalty": 0.1, "logprobs": 2}
REQUESTS = [GREEDY, SAMPLED | {"ignore_eos": True}, SAMPLED | {"json_schema": SCHEMA}]


async def test_running_ahead_changes_no_token_and_no_score(swarm, tiny_model):
    """The draft is the model itself in int8, so it is right often, but not always."""
    entry = launch_rigged(swarm, "none", "--draft", tiny_model).wait_ready()
    # With addresses of their own, they count as two machines.
    first = launch_rigged(swarm, "0:3", "--listen", "127.0.0.2:0")
    last = launch_rigged(swarm, "3:6", "--listen", "127.0.0.3:0")
    first.wait_ready(), last.wait_ready()

    async def answers(**more):
        found = []
        for index, options in enumerate(REQUESTS):
            async with client.generate([10, 11, 12 + index], max_new_tokens=24, **options, **more) as stream:
                found.append([token async for token in stream])
        return found

    async with connect(entry.invite) as client:
        plain = await answers(speculate=False)
        with rigged(first, slow=0.05), rigged(last, slow=0.05):
            assert await answers() == plain
    wait_until(lambda: entry.log.count("session ended") == 2 * len(REQUESTS))
    assert len(re.findall("session ended.*steps_ahead", entry.log)) == len(REQUESTS), entry.log
    assert "route failed" not in entry.log
