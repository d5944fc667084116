"""The bulk channel between two peers on loopback."""

import hashlib
from contextlib import closing

import pytest
import trio

from peerd.network.bulk import dial_bulk
from peerd.protocol import limits
from peerd.protocol.membership.contact import Address, Contact
from peerd.protocol.membership.stock import WEIGHTS_SERVICE, AskTicket, MemberLost, Piece, Ticket
from peerd.protocol.wire.links import Mailbox
from peerd.protocol.wire.messages import LinkLost
from tests.daemon.weights.giving import member
from tests.engine.driving import checkpoint_of
from tests.network.p2p.helpers import tcp_server, until


@pytest.fixture
def data(tiny_model):
    return (tiny_model / "model.safetensors").read_bytes()


@pytest.fixture
async def pair(tiny_model):
    async with member(checkpoint_of(tiny_model)) as giver, member(knows=[giver.network.contact]) as taker:
        yield giver, taker


async def ticket_for(pair, data):
    link = pair[1].network.open(pair[0].network.contact, WEIGHTS_SERVICE, mailbox := Mailbox())
    link.send(AskTicket(hashlib.sha256(data).hexdigest()))
    return link, (await mailbox.receive())[1]


async def take(channel, *ranges):
    return await trio.to_thread.run_sync(lambda: b"".join(channel.take(ranges, lambda: False)))


async def test_a_ticket_opens_one_channel_which_ends_with_its_link(pair, data):
    contact = pair[0].network.contact
    link, ticket = await ticket_for(pair, data)
    with pytest.raises(MemberLost):
        await dial_bulk(contact, Ticket(bytes(16), ticket.secret))
    elsewhere_first = Contact(contact.peer, pair[1].network.contact.addresses + contact.addresses)
    with closing(await dial_bulk(elsewhere_first, ticket)) as channel:
        assert await take(channel, Piece(5, 300_000), Piece(0, 7)) == data[5:300_005] + data[:7]
        with pytest.raises(MemberLost):
            await dial_bulk(contact, ticket)
        link.close()
        await until(lambda: not pair[0].network.links())
        with pytest.raises(MemberLost):
            await take(channel, Piece(0, len(data)))


async def test_nothing_is_given_but_the_ranges_of_an_open_models_files(pair, data):
    assert isinstance((await ticket_for(pair, b"another file"))[1], LinkLost)
    _, ticket = await ticket_for(pair, data)
    with closing(await dial_bulk(pair[0].network.contact, ticket)) as channel, pytest.raises(MemberLost):
        await take(channel, Piece(len(data) - 1, 2))


async def test_the_path_can_neither_read_nor_change_the_bytes(pair, data):
    seen, spoiling = bytearray(), False

    async def relay(near):
        async def carry(source, sink):
            async for chunk in source:
                seen.extend(chunk)
                spoil = spoiling and sink is near
                await sink.send_all(chunk[:-1] + bytes([chunk[-1] ^ spoil]))

        port = pair[0].network.contact.addresses[0].port
        async with await trio.open_tcp_stream("127.0.0.1", port) as far, trio.open_nursery() as nursery:
            nursery.start_soon(carry, near, far)
            nursery.start_soon(carry, far, near)

    _, ticket = await ticket_for(pair, data)
    async with tcp_server(relay) as port:
        channel = await dial_bulk(Contact("relay", (Address("127.0.0.1", port),)), ticket)
        assert await take(channel, Piece(0, 9000)) == data[:9000]
        assert len(seen) > 9000 and data[100:120] not in seen and ticket.secret not in seen
        spoiling = True
        with pytest.raises(MemberLost, match="changed on the way"):
            await take(channel, Piece(0, 1))
    channel.close()


async def test_a_member_that_stops_answering_is_awaited_a_while_for_its_model(tiny_model, data, monkeypatch):
    sha256, call = hashlib.sha256(data).hexdigest(), trio.to_thread.run_sync
    async with member(checkpoint_of(tiny_model)) as giver, member(knows=[giver.network.contact]) as taker:
        assert await call(taker.others.ask, sha256) and not await call(taker.others.awaits, [sha256])
        monkeypatch.setattr(limits, "TRANSFERS", 0)
        assert not await call(taker.others.ask, sha256)
        assert await call(taker.others.awaits, [sha256]) and not await call(taker.others.awaits, ["other"])
        monkeypatch.setattr(limits, "SOURCE_WAIT_SECONDS", 0)
        assert not await call(taker.others.awaits, [sha256])
