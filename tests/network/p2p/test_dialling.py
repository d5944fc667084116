import socket

import pytest
import trio

from peerd.network.transport import PipeBroken
from peerd.protocol.membership.contact import Address, Contact
from tests.network.p2p.helpers import (
    assert_works,
    at,
    client,
    connect,
    contact,
    proxy,
    read_to_end,
    server,
    tcp_server,
)


async def test_a_failed_dial_says_that_nothing_listens_and_bans_nobody():
    secret = bytes(32)
    async with server(secret=secret) as first:
        remote = contact(first)
    async with client() as dialling:
        with pytest.raises(PipeBroken, match=f"nothing listens at {remote.addresses[0]}"):
            await dialling.dial(remote)
        async with server(secret=secret, listen=remote.addresses[0]) as second:
            await assert_works(*await connect(dialling, second))


async def test_silence_is_no_answer(short_silence):
    async with tcp_server(read_to_end) as port, client() as dialling:
        with trio.fail_after(10), pytest.raises(PipeBroken, match=f"no answer from 127.0.0.1:{port}"):
            await dialling.dial(at(port))


async def test_another_swarms_key_is_named_every_time():
    async with server() as listening, client(key=bytes(32)) as stranger:
        for _ in range(20):
            with pytest.raises(
                PipeBroken, match=f":{listening.port}, but it does not share this swarm's key"
            ):
                await stranger.dial(contact(listening))


async def test_another_identity_is_named():
    async with server() as listening, client() as dialling:
        with pytest.raises(PipeBroken, match=f"another peer is at 127.0.0.1:{listening.port}"):
            await dialling.dial(at(listening.port))


@pytest.mark.parametrize(
    ("remote", "message"), [(Contact("not-base58"), "not a peer's id"), (Contact("12D3"), "no address")]
)
async def test_a_contact_that_cannot_be_dialled_is_explained(remote, message):
    async with client() as dialling:
        with pytest.raises(PipeBroken, match=message):
            await dialling.dial(remote)


async def test_a_silent_and_a_wrong_address_do_not_hide_a_good_name():
    async with server() as listening, server() as other, tcp_server(read_to_end) as silent:
        addresses = (Address("127.0.0.1", silent), *other.addresses, Address("localhost", listening.port))
        near = await other.dial(Contact(listening.peer, addresses))
        await assert_works(near, await listening.accept())


async def test_a_name_is_looked_up_at_each_dial(monkeypatch):
    look_up, records = socket.getaddrinfo, {}

    def mock_dns(host, port, family=0, type=0, proto=0, flags=0):
        if host == b"peer.example" and not flags & socket.AI_NUMERICHOST:
            host, port = records["peer.example"]
        return look_up(host, port, family, type, proto, flags | socket.AI_NUMERICHOST)

    monkeypatch.setattr(socket, "getaddrinfo", mock_dns)
    async with client() as dialling:
        for _ in range(2):
            async with server(secret=bytes(32), announce=Address("peer.example", 7)) as listening:
                records["peer.example"] = ("127.0.0.1", listening.port)
                await assert_works(*await connect(dialling, listening))


async def test_two_good_addresses_make_one_pipe():
    async with (
        server() as listening,
        proxy(listening.port, delay=0.02) as first,
        proxy(listening.port, delay=0.015) as second,
        client() as dialling,
    ):
        addresses = (Address("127.0.0.1", first), Address("127.0.0.1", second))
        near = await dialling.dial(Contact(listening.peer, addresses))
        await assert_works(near, await listening.accept())
        with pytest.raises(trio.TooSlowError), trio.fail_after(0.3):
            await listening.accept()


async def test_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    async with server(listen=Address("::1", 0)) as listening, client() as dialling:
        await assert_works(*await connect(dialling, listening))


async def test_a_handshake_longer_than_the_silence_limit_succeeds(short_silence):
    async with server() as listening, proxy(listening.port, delay=0.15) as port, client() as dialling:
        near = await dialling.dial(at(port, listening.peer))
        await assert_works(near, await listening.accept())


async def test_a_nonce_that_arrives_in_pieces_is_read_whole():
    async with (
        server() as listening,
        proxy(listening.port, delay=0.001, chunk_bytes=5) as port,
        client() as dialling,
    ):
        near = await dialling.dial(at(port, listening.peer))
        await assert_works(near, await listening.accept())
