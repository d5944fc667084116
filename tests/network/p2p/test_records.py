"""Sealed records: who gets them, what their keys depend on, and what becomes of a changed one."""

from types import SimpleNamespace

import pytest
import trio
from cryptography.exceptions import InvalidTag
from hypothesis import given
from hypothesis import strategies as st

from peerd.network.p2p.records import RECORD_BYTES, Opener, Sealer, ciphers_after
from peerd.network.p2p.sealed_pipe import SealedPipe
from peerd.network.p2p.yamux_pipe import YamuxPipe
from peerd.network.transport import PipeBroken
from tests.network.p2p.helpers import KEY, assert_works, client, connect, server


def side(sending=b"a", receiving=b"b", transcript=b"handshake", swarm_key=KEY):
    noise = SimpleNamespace(
        cipher_state_encrypt=SimpleNamespace(k=sending * 32),
        cipher_state_decrypt=SimpleNamespace(k=receiving * 32),
        handshake_hash=transcript,
    )
    session = SimpleNamespace(conn=SimpleNamespace(noise_state=SimpleNamespace(noise_protocol=noise)))
    return ciphers_after(session, swarm_key)


@given(
    st.lists(st.sampled_from([0, 1, 300, RECORD_BYTES, RECORD_BYTES + 1]), max_size=4),
    st.lists(st.integers(0, 400) | st.integers(0, 4 * RECORD_BYTES), max_size=6),
)
def test_what_is_sealed_opens_however_it_is_cut(sizes, cuts):
    sealer, opener = Sealer(KEY), Opener(KEY)
    messages = [bytes([index]) * size for index, size in enumerate(sizes)]
    stream, cuts = b"".join(map(sealer.seal, messages)), sorted(cuts)
    parts = [stream[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert b"".join(map(opener.open, parts)) == b"".join(messages)


def test_a_record_opens_only_once_and_in_its_place():
    sealer = Sealer(KEY)
    first, second = sealer.seal(b"prompt"), sealer.seal(b"prompt")
    assert first != second and b"prompt" not in first
    for stream in (second, first + first, first[:-1] + bytes([first[-1] ^ 1]), bytes(2)):
        with pytest.raises(InvalidTag):
            Opener(KEY).open(stream)


def test_a_key_needs_the_swarms_key_noises_secret_the_handshake_and_the_direction():
    record = side().sealer.seal(b"prompt")
    assert side(b"b", b"a").opener.open(record) == b"prompt"
    others = side(), side(b"b", b"c"), side(b"b", b"a", b"another"), side(b"b", b"a", swarm_key=bytes(32))
    for other in others:
        with pytest.raises(InvalidTag):
            other.opener.open(record)


async def test_current_peers_use_records_and_changed_bytes_end_only_that_pipe():
    async with server() as listening, client() as dialling:
        (near, far), others = await connect(dialling, listening), await connect(dialling, listening)
        assert type(near) is type(far) is SealedPipe
        await assert_works(near, far)
        near.wire.write_now(b"\0\x20" + bytes(32))
        with trio.fail_after(10):
            with pytest.raises(PipeBroken, match="changed on the way"):
                await far.receive()
            with pytest.raises(PipeBroken, match="other side"):
                await near.receive()
        await assert_works(*others)


async def test_a_listener_that_declines_records_gets_yamux(declining):
    async with server() as listening, client() as dialling:
        near, far = await connect(dialling, listening)
        assert type(near) is type(far) is YamuxPipe
        await assert_works(near, far)
