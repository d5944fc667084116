"""What a recording of a connection's first bytes is worth."""

import contextlib
import socket

import pytest
import trio
from Crypto.Cipher import Salsa20

from peerd.network.p2p import dialer
from peerd.network.p2p.opening import GREETING, Proof
from peerd.network.transport import OtherKey, PipeBroken
from peerd.protocol import limits
from peerd.protocol.membership.keys import Keys
from peerd.protocol.wire.keyring import Keyring
from tests.network.p2p.helpers import KEY, assert_works, at, client, contact, server, tcp_server, until
from tests.network.p2p.test_containment import answer_to

NOISE = b"\x07/noise\n"


def as_released(*messages, nonce=b"8 bytes."):
    return nonce + Salsa20.new(KEY, nonce).encrypt(GREETING + b"".join(messages))


def deciphered(answer):
    return Salsa20.new(KEY, answer[:8]).decrypt(answer[8:])


def is_noise(answer):
    return len(answer) == 28 and deciphered(answer) != GREETING


async def record_a_connection(dialling, listening):
    said, heard = bytearray(), bytearray()

    async def forward(source, sink, tape):
        with contextlib.suppress(trio.BrokenResourceError):
            async for data in source:
                tape += data
                await sink.send_all(data)

    async def tap(near):
        async with (
            await trio.open_tcp_stream("127.0.0.1", listening.port) as far,
            trio.open_nursery() as both,
        ):
            both.start_soon(forward, near, far, said)
            both.start_soon(forward, far, near, heard)

    async with tcp_server(tap) as port:
        await assert_works(await dialling.dial(at(port, listening.peer)), await listening.accept())
    return bytes(said), bytes(heard)


async def test_a_recording_of_either_side_gets_a_strangers_answer_from_every_member():
    async with server() as listening, server() as other, client() as dialling:
        for recording in await record_a_connection(dialling, listening):
            for member in (listening, other):
                assert is_noise(await answer_to(recording, member))
        assert [refusal.host for refusal in other.refusals] == ["127.0.0.1"]


async def test_an_older_releases_opening_is_answered_once_and_the_answer_opens_nothing():
    async with server() as listening, server() as other:
        answer = await answer_to(as_released(NOISE), listening)
        assert deciphered(answer) == GREETING + NOISE
        assert is_noise(await answer_to(as_released(NOISE), listening))
        assert is_noise(await answer_to(answer, other))


async def test_an_older_opening_draws_few_known_bytes_and_cannot_be_guessed_in_parts():
    async with server() as listening:
        answer = await answer_to(as_released(b"\x03ls\n" * 50), listening)
        assert deciphered(answer) == GREETING + b"\x03na\n" * 3
        right = as_released(nonce=bytes(8))[:9]
        wrong = right[:8] + bytes([right[8] ^ 1])
        assert await answer_to(right, listening) == await answer_to(wrong, listening) == b""


async def test_recordings_rank_below_members_when_handshakes_are_dropped(monkeypatch):
    monkeypatch.setattr(limits, "DIAL_SECONDS", 60)
    async with server() as listening, client() as dialling:
        said, _ = await record_a_connection(dialling, listening)
        with contextlib.ExitStack() as stack:
            for opening in (as_released(), said[:28]):
                caller = stack.enter_context(trio.socket.socket(socket.AF_INET))
                await caller.connect(("127.0.0.1", listening.port))
                await caller.send(opening)
                await caller.recv(28)
            pool = listening._pool
            assert [each.proof for each in pool._arriving.values()] == [Proof.UNCHALLENGED, Proof.NONE]
            pool._evict_a_handshake()
            assert [each.proof for each in pool._arriving.values()] == [Proof.UNCHALLENGED]


async def test_a_former_key_opens_a_pipe_that_says_so_and_nothing_else():
    keyring = Keyring(KEY)
    async with server(key=keyring) as listening, client() as outdated:
        keyring.replace(Keys(KEY).changed(b"n" * 32, listening.peer, ["removed"], []))
        assert await keyring.changed(KEY) == b"n" * 32
        await outdated.dial(contact(listening))
        assert (await listening.accept()).key == KEY
        await until(lambda: listening.refusals)
        with pytest.raises(PipeBroken):
            await (await dialer.dial(outdated._pool, contact(listening), "/ipfs/kad/1.0.0")).receive()
        with pytest.raises(OtherKey):
            await outdated.dial(contact(listening), b"x" * 32)
