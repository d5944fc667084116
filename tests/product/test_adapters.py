"""An adapter on real peers."""

import json
import re
import urllib.request

import trio

from bench.swarm import local_swarm
from peerd.client import Route, Token, connect
from tests.adapters import greedy_tokens, save_adapter
from tests.product.harness import GREEDY, launch_rigged, replace_held, rig, swarmctl, token_ids, wait_held

PROMPT = list(range(10, 20)) * 2  # Repeats invite guesses.


def over_http(url, body=None):
    request = urllib.request.Request(
        url, body and json.dumps(body).encode(), {"content-type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


async def test_an_adapters_answer_is_pefts_through_a_failover_and_over_http(tiny_model, tmp_path):
    reference = save_adapter(tmp_path, tiny_model, target_modules="all-linear")
    expected, given = greedy_tokens(reference, PROMPT, 24), f"poet={tmp_path}"
    with local_swarm(tiny_model) as swarm:
        head = launch_rigged(swarm, "0:3", "--adapter", given, "--http", "127.0.0.1:0").wait_ready()
        doomed, spare = (launch_rigged(swarm, "3:6", PEERD_ADAPTER=given) for _ in range(2))
        rig(spare, hold=0)
        rig(doomed.wait_ready(), hold=32)
        wait_held(spare)
        async with connect(head.invite) as client:
            async with client.generate(PROMPT, max_new_tokens=24, adapter="poet", **GREEDY) as stream:
                await trio.to_thread.run_sync(replace_held, doomed, spare)
                events = [event async for event in stream.events()]
            with reference.disable_adapter():
                unadapted = greedy_tokens(reference, PROMPT, 24)
            assert await token_ids(client, PROMPT, max_new_tokens=24, **GREEDY) == unadapted != expected
        assert [event.id for event in events if isinstance(event, Token)] == expected
        assert [event.legs[-1].peer for event in events if isinstance(event, Route)] == [doomed.id, spare.id]

        url = head.url
        assert [model["id"] for model in over_http(f"{url}/v1/models")["data"]] == [str(tiny_model), "poet"]
        asked = {"model": "poet", "prompt": PROMPT, "max_tokens": 24, **GREEDY}
        reply = over_http(f"{url}/v1/completions", asked)
        assert (reply["model"], reply["choices"][0]["text"]) == ("poet", stream.result.text)
        assert re.search(
            r"Adapter poet \(\w{12}\) is ready", swarmctl("status", "--join", head.invite).stdout
        )
