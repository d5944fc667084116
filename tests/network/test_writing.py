"""When a connection writes: at once for a lone stream, and together for a batch."""

from contextlib import asynccontextmanager
from random import Random

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from peerd.network.switchboard import open_switchboard
from peerd.protocol.model import Tensor
from peerd.protocol.wire.links import Mailbox
from peerd.protocol.wire.messages import Step, StepDone
from tests.simulation import fake_network
from tests.simulation.fake_network import FakePipe, FakeTransport, Internet


@asynccontextmanager
async def links_to_a_mailbox(count, monkeypatch):
    """The links, their far mailbox, and the writes made from now on."""
    internet, mailbox, writes = Internet(Random(0)), Mailbox(), []
    async with (
        open_switchboard(FakeTransport(internet, "near")) as near,
        open_switchboard(FakeTransport(internet, "far")) as far,
    ):
        with far.serve("span", lambda _: mailbox):
            links = [near.open(far.contact, "span", Mailbox()) for _ in range(count)]
            await trio.sleep(0.1)
            start = FakePipe.start_sending
            monkeypatch.setattr(FakePipe, "start_sending", lambda *given: writes.append(1) or start(*given))
            yield links, mailbox, writes


@pytest.mark.parametrize("width", [576, 4096])
async def test_a_lone_streams_step_leaves_whole_before_its_task_yields(width, autojump_clock, monkeypatch):
    step = Step("leg", 0, [1], (), 1, Tensor("float32", (1, width), bytes(4 * width)))
    async with links_to_a_mailbox(1, monkeypatch) as ([link], mailbox, writes):
        link.send(step)
        assert len(writes) == 1
        assert (await mailbox.receive())[1] == step


async def test_a_batch_leaves_in_one_write(autojump_clock, monkeypatch):
    async with links_to_a_mailbox(8, monkeypatch) as (links, mailbox, writes):
        for turn in (1, 2):
            for link in links:
                link.send(StepDone(turn))
            await trio.sleep(0.01)
            assert (len(writes), len(mailbox)) == (turn, 8 * turn)


async def test_a_write_that_does_not_fit_is_finished_before_the_next(autojump_clock, monkeypatch):
    async with links_to_a_mailbox(1, monkeypatch) as ([link], mailbox, writes):
        monkeypatch.setattr(fake_network, "BUFFER_BYTES", 10)
        monkeypatch.setattr(fake_network, "SEGMENT_BYTES", 10)
        for ends in ([1], [2, 3, 4]):
            writes.clear()
            for end in ends:
                link.send(StepDone(end))
            assert len(writes) == 1
            await trio.sleep(0.01)
            assert len(mailbox) == len(ends)
            assert [(await mailbox.receive())[1].end for _ in ends] == ends


async def test_no_message_is_taken_at_once_ahead_of_one_that_waits():
    taken = []
    mailbox = Mailbox(lambda _, message: message.end % 2 == 0 and not taken.append(message.end))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(mailbox.receive)
        await wait_all_tasks_blocked()
        for end in (2, 3, 4):
            mailbox.offer(None, StepDone(end))
    assert taken == [2] and (await mailbox.receive())[1].end == 4
