"""What ends an answer, also when it goes on at another entry."""

import pytest

from peerd.protocol.requests.chat import ChatMessage, ReplyForm
from tests.simulation import fake_model
from tests.simulation.fake_model import BLOCKS, END, PIECES, FakeText
from tests.simulation.swarm import simulated

SCRIPT = [b"a", b"b"] * 20 + [b"</think>", b"c", b"a", b"b", b"d"]


@pytest.fixture
def reasoner(monkeypatch):
    """It says "ab" many times in its reasoning, and then once in its answer."""
    pieces = [*PIECES[:4], b"</think>", *PIECES[5:]]
    monkeypatch.setattr(fake_model, "PIECES", pieces)
    monkeypatch.setattr(
        fake_model, "sample", lambda _, tokens, __: pieces.index(SCRIPT[(len(tokens) - 1) % 45])
    )
    monkeypatch.setattr(FakeText, "render_chat", lambda *_: ("d", ReplyForm(reasoning="opened")))


@pytest.mark.usefixtures("reasoner")
@pytest.mark.parametrize("victim", ["entry", "leg"])
def test_a_stop_string_in_the_reasoning_does_not_end_the_answer_after_a_failure(victim):
    @simulated
    async def story(swarm):
        entry = await swarm.add_peer(None)
        await swarm.add_peers((0, BLOCKS), (0, BLOCKS))
        fields = {"messages": [ChatMessage("user", "Hi")]}
        request = (await swarm.add_client(entry)).generate(
            None, fields=fields, stop=("ab",), max_new_tokens=60
        )
        await request.until(tokens=5)
        (entry if victim == "entry" else swarm.holder(request, 0)).kill()
        await request.end()
        assert len(request.routes) > 1
        assert (request.ending.text, request.ending.stop_string) == ("ab" * 20 + "</think>c", "ab")

    story()


@simulated
async def test_a_stop_token_ends_the_answer_without_its_text_even_if_end_tokens_do_not(swarm):
    await swarm.add_peer((0, BLOCKS))
    client = await swarm.add_client()
    ids = (await client.generate([2], max_new_tokens=40).end()).ids
    stop = max(set(ids) - {END}, key=ids.index)
    request = await client.generate([2], max_new_tokens=40, stop_token_ids=(stop,)).end()
    assert request.ids == ids[: ids.index(stop) + 1]
    assert request.ending.text == FakeText().decode(request.ids[:-1])
    assert (request.ending.finish_reason, request.ending.stop_string) == ("stop", None)
    refused = await client.generate([2], stop_token_ids=(len(PIECES),)).end()
    assert "stop_token_ids holds token id" in refused.ending.message


@pytest.mark.usefixtures("reasoner")
def test_a_fill_ends_at_its_own_end_token_also_at_another_entry(monkeypatch):
    def encode_gap(text, prefix, suffix, *, first):
        return text.encode(prefix + suffix, first=first)

    monkeypatch.setattr(FakeText, "encode_gap", encode_gap, raising=False)
    monkeypatch.setattr(FakeText, "gap_ends", lambda _: frozenset([4]), raising=False)

    @simulated
    async def story(swarm):
        entry, _ = await swarm.add_peers(None, (0, BLOCKS))
        request = (await swarm.add_client(entry)).generate(
            "", suffix="d", ignore_eos=False, max_new_tokens=60
        )
        await request.until(tokens=5)
        entry.kill()
        await request.end()
        assert (request.ending.text, request.ending.finish_reason) == ("ab" * 20, "stop")

    story()
