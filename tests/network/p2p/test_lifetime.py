import subprocess
import sys

import pytest
import trio

from peerd.network.identity import new_secret, peer_id
from peerd.network.transport import PipeBroken, PortInUse
from peerd.protocol.errors import SetupError
from peerd.protocol.membership.contact import Address
from tests.network.p2p.helpers import assert_works, client, connect, contact, receive, server


async def test_a_used_port_is_refused():
    async with server() as first:
        with pytest.raises(PortInUse, match=str(first.port)):
            async with server(listen=first.addresses[0]):
                pass


async def test_another_machines_address_is_refused():
    with pytest.raises(SetupError, match="not an address of this machine"):
        async with server(listen=Address("203.0.113.1", 0)):
            pass


async def test_an_announced_address_replaces_the_bound_one():
    async with server(announce=Address("peer.example", 0)) as transport:
        assert transport.addresses == (Address("peer.example", transport.port),)


async def test_an_exception_from_the_body_comes_out_as_itself():
    with pytest.raises(KeyError):
        async with server():
            raise KeyError


async def test_a_cancelled_transport_works_until_it_is_left_and_then_closes_everything():
    async with client() as dialling:
        with trio.CancelScope() as scope:
            async with server() as listening:
                scope.cancel()
                with trio.CancelScope(shield=True):
                    near, far = await connect(dialling, listening)
                    await assert_works(near, far)
                    await far.send(b"bye")
                await trio.sleep_forever()
        assert await near.receive() == b"bye"
        with pytest.raises(PipeBroken):
            await near.receive()
        with pytest.raises(PipeBroken, match="nothing listens"):
            await dialling.dial(contact(listening))


async def test_transports_in_different_threads_talk():
    async def greet(remote):
        async with server() as dialling:
            await (await dialling.dial(remote)).send(b"hello")

    async with server() as listening:
        await trio.to_thread.run_sync(trio.run, greet, contact(listening))
        assert await receive(await listening.accept(), 5) == b"hello"


async def test_a_signature_binds_the_peer_and_the_data():
    async with client() as signer, client() as other:
        signature = signer.sign(b"data")
        assert other.verify(signer.peer, b"data", signature)
        assert not other.verify(signer.peer, b"atad", signature)
        assert not other.verify(signer.peer, b"data", signature[:-1])
        for peer in (other.peer, "", "0OIl", "é", signer.peer[:-1], signer.peer + " "):
            assert not other.verify(peer, b"data", signature)


def test_a_peers_id_follows_from_its_secret():
    assert peer_id(bytes(32)) == "12D3KooWDpJ7As7BWAwRMfu1VU2WCqNjvq387JEYKDBj4kx6nXTN"
    assert peer_id(new_secret()) != peer_id(new_secret())
    with pytest.raises(ValueError, match="32 bytes"):
        peer_id(b"")


def test_libp2p_loads_little_prints_nothing_and_writes_nothing(tmp_path):
    program = """
import logging, sys
import peerd.network.p2p
assert not {"httpx", "requests", "zeroconf", "prometheus_client", "libp2p.kad_dht"} & set(sys.modules)
logging.getLogger("libp2p.stream_muxer").error("noise")
assert not logging.getLogger().handlers
from libp2p import new_host
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr, list(tmp_path.iterdir())) == (0, "", "", [])
