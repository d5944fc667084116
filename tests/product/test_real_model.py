"""The failures that peerd exists to end, on real processes and a real model."""

import math
import time
from contextlib import AsyncExitStack

import psutil
import pytest

from bench.swarm import local_swarm
from peerd.client import Internal, InvalidRequest, Route, Token, TooLong, connect
from peerd.protocol import limits
from tests.models import CHAT_MODEL
from tests.product.harness import (
    GREEDY,
    events_of,
    is_idle,
    launch_rigged,
    rig,
    rigged,
    start_rigged,
    started,
    status_at,
    swarmctl,
    token_ids,
    wait_held,
    wait_until,
)

PROMPT = "The capital of France is"
LONG_PROMPT = list(range(1000, 1500))
SAMPLED = {"max_new_tokens": 24, "temperature": 1, "seed": 7, "ignore_eos": True}
SLOW_PROMPT_SECONDS = 20 * limits.SILENT_TICKS * limits.TICK_SECONDS


@pytest.fixture(scope="module")
def lone():
    with local_swarm(CHAT_MODEL) as swarm:
        yield swarm.start("auto")[0]


@pytest.fixture(scope="module")
def pair():
    with local_swarm(CHAT_MODEL) as swarm:
        launch_rigged(swarm, "0:15", "--attn-cache-size", "300MB", "--max-length", "1024").wait_ready()
        launch_rigged(swarm, "15:30", "--attn-cache-size", "300MiB").wait_ready()
        yield swarm


@pytest.fixture(scope="module")
def chain():
    with local_swarm(CHAT_MODEL) as swarm:
        start_rigged(swarm, "none", "0:10", "10:20", "20:30")
        yield swarm


@pytest.fixture(scope="module")
def slow_request():
    """The module's first test starts it and the last one ends it, so that the others fill its minute."""
    with local_swarm(CHAT_MODEL) as swarm:
        _, tail = start_rigged(swarm, "0:15", "15:30")
        rig(tail, slow=SLOW_PROMPT_SECONDS / 300)
        arguments = ["generate", " word" * 300, "--max-new-tokens=2", "--json", "--join", swarm.invite]
        began = time.monotonic()
        with started("swarmctl", *arguments) as process:
            yield swarm, process, began


def test_status_answers_while_a_peer_is_very_slow(slow_request):
    swarm, process, _ = slow_request
    wait_until(lambda: [peer.legs for peer in status_at(swarm.peers[0]).peers] == [1, 1])
    [status] = events_of(swarmctl("status", "--json", "--join", swarm.peers[1].invite).stdout)
    assert process.poll() is None
    assert [peer["legs"] for peer in status["peers"]] == [1, 1]
    assert status["gone"] == []


async def test_an_idle_swarm_refuses_long_requests_without_an_engine_step_then_serves(pair, lone):
    async with connect(pair.invite) as client, connect(lone.invite) as reference:
        with rigged(pair.peers[0], hold=1):
            for prompt, new_tokens in [
                ([5] * 9000, 1),
                (PROMPT, 9000),
                ([5] * 1000, 25),
                (" a" * 2000, None),
            ]:
                with pytest.raises(TooLong) as refusal:
                    async with client.generate(prompt, max_new_tokens=new_tokens):
                        pytest.fail("a refusal comes on entering the block")
                assert refusal.value.closed == []
        assert await token_ids(client, PROMPT, **SAMPLED) == await token_ids(reference, PROMPT, **SAMPLED)


@pytest.mark.parametrize("start", [0, 10, 20], ids=["first", "middle", "last"])
async def test_a_stream_outlives_a_peer_its_replacement_and_a_kill_during_the_replay(chain, lone, start):
    async with connect(lone.invite) as reference:
        expected = await token_ids(reference, LONG_PROMPT, **SAMPLED)
    whole, left, right = f"{start}:{start + 10}", f"{start}:{start + 4}", f"{start + 4}:{start + 10}"
    original = chain.peers[1 + start // 10]
    rig(original, hold=506)
    async with connect(chain.invite) as client, client.generate(LONG_PROMPT, **SAMPLED) as stream:
        [heir] = start_rigged(chain, whole)
        rig(heir, hold=512)
        wait_held(original)
        original.kill()

        wait_held(heir)
        left_heir, right_heir = start_rigged(chain, left, right)
        rig(right_heir, hold=300)
        heir.kill()

        wait_held(right_heir)
        [last_heir] = start_rigged(chain, right)
        right_heir.kill()
        events = [event async for event in stream.events()]

    assert [event.id for event in events if isinstance(event, Token)] == expected
    legs = [event for event in events if isinstance(event, Route)][-1].legs
    assert [leg.peer for leg in legs if start <= leg.start < start + 10] == [left_heir.id, last_heir.id]
    assert all(leg.cached >= 500 for leg in legs if not start <= leg.start < start + 10)
    assert is_idle(chain.peers[0])


async def test_bad_parameters_fail_alone_beside_a_live_stream(pair, lone):
    mistakes = {
        "top_k": [-1, 1.5, "many", True],
        "top_p": [0, 1.1, math.nan],
        "min_p": [-0.1, 2],
        "temperature": [-1, math.nan, math.inf],
        "repetition_penalty": [0, math.nan],
        "max_new_tokens": [-1, 2.5, 2**70],
        "seed": [0.5, 2**70],
        "stop": ["", [3]],
        "timeout": [0, -1],
        "ignore_eos": ["yes"],
        "adapter": ["unknown"],
        "prompt": ["", [], [-1], [10**6], "\ud800", 5],
        "messages": [[], [{"role": "user"}]],
    }
    async with connect(pair.invite) as client, connect(lone.invite) as reference:
        with rigged(pair.peers[1], hold=12):
            async with client.generate(PROMPT, **SAMPLED) as live:
                wait_held(pair.peers[1])
                for field, values in mistakes.items():
                    for value in values:
                        arguments = {"prompt": None if field == "messages" else PROMPT, field: value}
                        with pytest.raises(InvalidRequest, match=field):
                            await token_ids(client, **arguments)
                rig(pair.peers[1], hold=None)
                unlimited = await token_ids(client, PROMPT, top_k=0, **SAMPLED)
                assert [token.id async for token in live] == await token_ids(reference, PROMPT, **SAMPLED)
        assert unlimited == await token_ids(reference, PROMPT, top_k=0, **SAMPLED)


async def test_a_request_that_makes_the_engine_raise_fails_without_its_batch(pair, lone):
    head = pair.peers[0]
    async with connect(pair.invite) as client, connect(lone.invite) as reference:
        with rigged(head, poison=4242, hold=1):
            async with AsyncExitStack() as stack:
                await stack.enter_async_context(client.generate([900], max_new_tokens=1))
                wait_held(head)
                good = await stack.enter_async_context(client.generate([901, 902], **SAMPLED))
                bad = await stack.enter_async_context(client.generate([903, 4242], **SAMPLED))
                await client.status()  # a round trip through the head, behind both first steps
                rig(head, hold=None)
                with pytest.raises(Internal, match="rigged to fail"):
                    await bad.text()
                assert [token.id async for token in good] == await token_ids(reference, [901, 902], **SAMPLED)
    assert int(head.state_dir.with_suffix(".raised").read_text().split()[0]) > 1
    assert is_idle(head)


async def test_a_peer_is_one_process_and_restarts_after_sigkill(pair):
    tail, identity = pair.peers[1], pair.peers[1].id
    async with connect(pair.invite) as client:
        before = await token_ids(client, PROMPT, **SAMPLED)
        assert [psutil.Process(peer.process.pid).children() for peer in pair.peers] == [[], []]
        tail.kill()
        tail.launch()
        assert tail.wait_ready().id == identity
        assert await token_ids(client, PROMPT, **SAMPLED) == before


async def test_reservations_follow_max_length_and_sizes_keep_their_units(pair):
    async with connect(pair.invite) as client:
        reserved = {}
        for length in (256, 1024):
            async with client.session(max_length=length):
                reserved[length] = [peer.cache_reserved_bytes for peer in (await client.status()).peers]
        peers = (await client.status()).peers
    assert reserved[1024] == [4 * size for size in reserved[256]] != [0, 0]
    assert [peer.cache_reserved_bytes for peer in peers] == [0, 0]
    assert [peer.cache_total_bytes for peer in peers] == [300 * 10**6, 300 * 2**20]


async def test_passing_a_length_limit_gives_the_numbers_and_the_option(pair):
    async with connect(pair.peers[1].invite) as client:
        async with client.session(max_length=32) as session:
            with pytest.raises(TooLong) as own:
                await token_ids(session, [5] * 30, max_new_tokens=10)
            assert len(await token_ids(session, [5] * 30, max_new_tokens=2, **GREEDY)) == 2
        with pytest.raises(TooLong) as peers:
            async with client.session(max_length=2000):
                pytest.fail("the head peer allows 1024")
    assert all(part in own.value.message for part in ("30", "10", "32", "max_length"))
    assert all(part in peers.value.message for part in ("2000", "1024", "--max-length"))


async def test_a_token_at_a_time_equals_one_call_across_an_emoji_and_a_stop_string(pair):
    prompt = "red 🦊 one two three, " * 4 + "red"
    options = {"temperature": 0, "stop": ["one two three"]}
    async with connect(pair.invite) as client:
        async with client.generate(prompt, max_new_tokens=20, **options) as stream:
            whole = [(token.id, token.text) async for token in stream]
        pieces = []
        async with client.session(max_length=128) as session:
            for turn in range(len(whole)):
                async with session.generate(None if turn else prompt, max_new_tokens=1, **options) as step:
                    pieces += [(token.id, token.text) async for token in step]
    assert stream.result.text == " 🦊 " and len(whole) >= 5
    assert pieces == whole
    assert stream.result.finish_reason == step.result.finish_reason == "stop"


def test_a_prompt_twenty_times_longer_than_failure_detection_completes_on_one_route(slow_request):
    _, process, began = slow_request
    events = events_of(process.stdout.read())
    assert time.monotonic() - began >= SLOW_PROMPT_SECONDS
    assert [event["type"] for event in events] == ["route", *["progress"] * 3, "token", "token", "done"]
    assert [event["done"] for event in events[1:4]] == [128, 256, 300]
