"""Each of a prompt's positions is scored once, whatever happens to its route or its entry."""

import random
from itertools import pairwise

import pytest

from peerd.protocol import limits
from peerd.protocol.requests.events import PromptScores, Token
from tests.actors.session.test_failover import THIRDS
from tests.simulation.fake_model import BLOCKS, WORDS, FakeEngine, FakeText, activation, score
from tests.simulation.swarm import simulated

PROMPT = random.Random(0).choices(WORDS, k=700)


def assert_scored(request, start=0):
    digest, expected = 0, [None]
    for token, following in pairwise(PROMPT):
        digest = hash((digest, token))
        expected.append(score(activation(digest, BLOCKS), following).sampled)
    scored = []
    for event in request.events:
        if isinstance(event, PromptScores):
            assert event.position == start + len(scored)
            scored += event.tokens
        assert not isinstance(event, Token) or start + len(scored) == len(PROMPT)
    assert [token.id for token in scored] == PROMPT[start:]
    assert [token.logprob and token.logprob.logprob for token in scored] == expected[start:]
    assert start or "".join(token.text for token in scored) == FakeText().decode(PROMPT)


@pytest.mark.parametrize("victim", ["entry", 0, 5])
@simulated
async def test_scores_come_once_through_a_failure(swarm, victim):
    entry = await swarm.add_peer(None)
    await swarm.add_peers(*THIRDS, *THIRDS)
    request = (await swarm.add_client(entry)).generate(PROMPT, prompt_logprobs=0, max_new_tokens=5)
    await request.until(progress=2)
    (entry if victim == "entry" else swarm.holder(request, victim)).kill()
    await request.assert_reference()
    assert len(request.routes) > 1
    assert_scored(request)


@simulated
async def test_a_cached_prompt_is_scored_a_little_at_a_time_without_computing_it_again(swarm):
    rows = []

    class Counting(FakeEngine):
        def run(self, batch):
            rows.extend(len(work.scored) for work in batch)
            return super().run(batch)

    peers = await swarm.add_peers(*THIRDS, kind=Counting)
    client = await swarm.add_client()
    await client.generate(PROMPT, max_new_tokens=0).end()
    computed = [peer.engine.computed for peer in peers]
    request = await client.generate(PROMPT, prompt_logprobs=0, max_new_tokens=0).end()
    assert_scored(request)
    assert request.code == "done"
    assert [peer.engine.computed for peer in peers] == computed
    assert (sum(rows), max(rows)) == (len(PROMPT) - 1, 32)


@simulated
async def test_a_sessions_later_call_scores_only_its_own_prompt(swarm):
    await swarm.add_peers(*THIRDS)
    client, fields = await swarm.add_client(), {"history": PROMPT[:300]}
    request = await client.generate(PROMPT[300:], fields=fields, prompt_logprobs=0, max_new_tokens=1).end()
    assert_scored(request, start=300)


def test_too_many_scores_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "PROMPT_LOGPROBS", 2 * len(PROMPT))

    @simulated
    async def story(swarm):
        await swarm.add_peer((0, BLOCKS))
        request = await (await swarm.add_client()).generate(PROMPT, prompt_logprobs=2).end()
        assert request.code == "too_long"
        assert "prompt_logprobs" in request.ending.message

    story()
