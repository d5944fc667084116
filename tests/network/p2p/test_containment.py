"""Whatever a remote does costs it its own connection, and leaves nothing behind."""

import contextlib
import gc
import os
import socket

import psutil
import pytest
import trio
import trio.testing
from Crypto.Cipher import Salsa20
from libp2p.protocol_muxer.exceptions import MultiselectClientError
from libp2p.security.pnet.psk_conn import PskConn
from libp2p.utils.varint import encode_uvarint

from peerd.network.p2p import dialer, handshake, node
from peerd.network.p2p.buffered import Buffered
from peerd.network.p2p.muxer import WINDOW_BYTES
from peerd.network.p2p.pipe import SecuredPipe
from peerd.network.p2p.tcp import Wire
from peerd.network.transport import PipeBroken
from peerd.protocol import limits
from peerd.protocol.doctor.examination import Refusal
from tests.network.p2p.helpers import (
    KEY,
    assert_works,
    client,
    connect,
    contact,
    many_loopback_addresses,
    read_to_end,
    receive,
    server,
    until,
)


@contextlib.asynccontextmanager
async def with_the_key(transport):
    """A connection that has the swarm's key and has said nothing yet, as an older release makes it."""
    wire = Wire(socket.socket(), 10)
    try:
        await wire.connect(("127.0.0.1", transport.port))
        yield Buffered(PskConn(wire, KEY.hex()))
    finally:
        wire.abort()


async def answer_to(data, transport, source="127.0.0.1"):
    async with await trio.open_tcp_stream("127.0.0.1", transport.port, local_address=source) as stream:
        await stream.send_all(data)
        await stream.send_eof()
        return await read_to_end(stream)


def tasks_and_files():
    return trio.lowlevel.current_statistics().tasks_living, psutil.Process().num_fds()


async def test_plaintext_is_refused():
    async with server() as listening, with_the_key(listening) as channel:
        with pytest.raises(MultiselectClientError, match="not supported"):
            await handshake.propose(channel, ["/plaintext/2.0.0"])


async def test_a_huge_announced_length_is_refused_unread(monkeypatch):
    monkeypatch.setattr(limits, "DIAL_SECONDS", 60)
    async with server() as listening, with_the_key(listening) as channel:
        await channel.write(b"\x13/multistream/1.0.0\n" + encode_uvarint(2**40))
        await channel.read(20)
        with pytest.raises(EOFError):
            await channel.read(1)


async def test_garbage_ends_only_its_own_connection():
    async with server() as listening, client() as dialling:
        pipes = await connect(dialling, listening)
        for garbage in (b"", b"\0", b"GET / HTTP/1.1\r\n\r\n", os.urandom(4096)):
            await answer_to(garbage, listening)
        await assert_works(*pipes)


@pytest.mark.parametrize("protocol", [node.PIPE_PROTOCOL, "/ipfs/kad/1.0.0"])
async def test_an_exception_in_a_handler_ends_only_its_own_connection(protocol):
    async with server() as listening, client() as dialling:
        confused = await dialer.dial(dialling._pool, contact(listening), protocol)
        await confused.send(b"\x03\xc1\xc1\xc1")
        with pytest.raises(PipeBroken):
            await confused.receive()
        await assert_works(*await connect(dialling, listening))


async def test_a_sender_that_ignores_the_window_is_cut_off(declining):
    async with server() as listening, client() as dialling:
        near, far = await connect(dialling, listening)
        near._stream._stream.send_window = 2**40
        with pytest.raises(PipeBroken):
            await near.send(bytes(16 * WINDOW_BYTES))
        with pytest.raises(PipeBroken):
            await receive(far, WINDOW_BYTES + 1)


async def test_more_than_250_connections_in_a_lifetime_leave_nothing():
    async with server() as listening, client() as dialling:
        await trio.testing.wait_all_tasks_blocked()
        before = tasks_and_files()
        for index in range(300):
            pipes = await connect(dialling, listening)
            pipes[index % 2].close()
            with pytest.raises(PipeBroken):
                await pipes[1 - index % 2].receive()
        del pipes
        await until(lambda: tasks_and_files() <= before)
        assert tasks_and_files()[1] <= before[1]
        gc.collect()
        # The accept loop's variables still hold the last wire.
        assert sum(issubclass(type(thing), SecuredPipe | Wire) for thing in gc.get_objects()) < 10


async def test_half_open_connections_cannot_lock_members_out(monkeypatch):
    monkeypatch.setattr(limits, "HANDSHAKES", 4)
    monkeypatch.setattr(limits, "DIAL_SECONDS", 60)
    async with server() as listening, client() as dialling, contextlib.AsyncExitStack() as stack:
        slow_member = await stack.enter_async_context(with_the_key(listening))
        with pytest.raises(MultiselectClientError):
            await handshake.propose(slow_member, ["/unknown"])
        idle = [
            await stack.enter_async_context(await trio.open_tcp_stream("127.0.0.1", listening.port))
            for _ in range(12)
        ]
        await assert_works(*await connect(dialling, listening))
        with trio.fail_after(10):
            for stream in idle[:8]:
                await read_to_end(stream)
        await slow_member.write(b"\x07/noise\n")
        assert await slow_member.read(8) == b"\x07/noise\n"


@many_loopback_addresses
async def test_a_flood_pushes_out_only_its_own_and_members_are_served_throughout(monkeypatch):
    monkeypatch.setattr(limits, "HANDSHAKES", 16)
    monkeypatch.setattr(limits, "DIAL_SECONDS", 60)
    async with server() as listening, client() as dialling, contextlib.AsyncExitStack() as stack:
        pipes = await connect(dialling, listening)
        yet_to_speak = await stack.enter_async_context(with_the_key(listening))
        for _ in range(10):
            for _ in range(20):
                idle = await trio.open_tcp_stream("127.0.0.1", listening.port, local_address="127.0.0.2")
                await stack.enter_async_context(idle)
            await assert_works(*pipes)
            await assert_works(*await connect(dialling, listening))
            assert len(listening._pool._arriving) <= 16
        assert await handshake.propose(yet_to_speak, ["/noise"]) == "/noise"


async def test_a_stranger_gets_nothing_or_bytes_that_owe_nothing_to_the_key():
    async with server() as listening:
        assert await answer_to(b"", listening) == b""
        answer = await answer_to(b"GET / HTTP/1.1\r\nHost: peer\r\n\r\n", listening)
        assert len(answer) == 28
        assert b"multistream" not in answer + Salsa20.new(KEY, answer[:8]).decrypt(answer[8:])


@many_loopback_addresses
async def test_the_last_few_hosts_without_the_key_are_listed_for_a_while(monkeypatch):
    monkeypatch.setattr(limits, "REFUSALS", 3)
    async with server() as listening, client() as member, client(key=bytes(32)) as stranger:
        await connect(member, listening)
        await answer_to(b"", listening)
        assert listening.refusals == []
        with pytest.raises(PipeBroken):
            await stranger.dial(contact(listening))
        assert listening.refusals == [Refusal("127.0.0.1", "it does not have this swarm's key")]
        for last in (2, 3, 2, 4):
            await answer_to(bytes(28), listening, f"127.0.0.{last}")
        assert [refusal.host for refusal in listening.refusals] == ["127.0.0.4", "127.0.0.2", "127.0.0.3"]
        monkeypatch.setattr(limits, "REFUSAL_SECONDS", 0)
        assert listening.refusals == []


async def test_a_handshake_that_never_finishes_is_ended(monkeypatch):
    monkeypatch.setattr(node, "HANDSHAKE_SECONDS", 0.1)
    monkeypatch.setattr(limits, "DIAL_SECONDS", 60)
    async with server() as listening, with_the_key(listening) as channel:
        with pytest.raises(EOFError):
            await channel.read(100)


async def test_a_full_peer_refuses_newcomers_and_keeps_its_pipes(monkeypatch):
    monkeypatch.setattr(limits, "CONNECTIONS", 2)
    async with server() as listening, client() as first, client() as second:
        kept = [await connect(first, listening) for _ in range(2)]
        with pytest.raises(PipeBroken, match="may be full"):
            await second.dial(contact(listening))
        with pytest.raises(PipeBroken, match="already has 2 connections"):
            await first.dial(contact(listening))
        for pipes in kept:
            await assert_works(*pipes)
