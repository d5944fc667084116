"""Which addresses a peer gives out, and how they follow its machine."""

import socket
from types import SimpleNamespace

import psutil
import pytest
import trio

from peerd.network.p2p.interfaces import dialable_hosts
from peerd.network.transport import PipeBroken
from peerd.protocol import limits
from peerd.protocol.membership.contact import Address
from tests.network.p2p.helpers import (
    assert_works,
    client,
    connect,
    contact,
    many_loopback_addresses,
    server,
    until,
)


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    monkeypatch.setattr(limits, "ADDRESS_POLL_SECONDS", 0.01)


def following(hosts):
    async def follow():
        return list(hosts)

    return server(follow=follow)


def test_useful_addresses_come_first_and_useless_ones_are_left_out(monkeypatch):
    machine = {
        "lo": ["127.0.0.1", "::1"],
        "docker0": ["172.17.0.1"],
        "unplugged": ["192.0.2.9"],
        "eth0": ["fe80::1%eth0", "169.254.0.9", "fd00::2", "10.0.0.2"],
    }

    def entry(host):
        return SimpleNamespace(address=host, family=socket.AF_INET6 if ":" in host else socket.AF_INET)

    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {n: list(map(entry, machine[n])) for n in machine})
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {"unplugged": SimpleNamespace(isup=False)})
    assert dialable_hosts(ipv6=False) == ["10.0.0.2", "172.17.0.1", "127.0.0.1"]
    assert dialable_hosts(ipv6=True) == ["10.0.0.2", "fd00::2", "172.17.0.1", "127.0.0.1", "::1"]


@many_loopback_addresses
async def test_a_peer_that_moves_keeps_its_port_and_leaves_the_old_address():
    hosts = ["127.0.0.1"]
    async with following(hosts) as mover, client() as dialling:
        old, pipes = contact(mover), await connect(dialling, mover)
        hosts[:] = ["127.0.0.2", "127.0.0.3"]
        await until(lambda: mover.addresses == tuple(Address(host, mover.port) for host in hosts))
        await assert_works(*await connect(dialling, mover))
        await assert_works(*pipes)
        with pytest.raises(PipeBroken, match="nothing listens"):
            await dialling.dial(old)


@many_loopback_addresses
async def test_a_port_that_is_taken_at_the_new_address_is_replaced_there():
    hosts = ["127.0.0.1"]
    async with following(hosts) as mover, server(listen=Address("127.0.0.2", mover.port)) as squatter:
        hosts[:] = ["127.0.0.2"]
        await until(lambda: mover.addresses[0].host == "127.0.0.2")
        await assert_works(*await connect(squatter, mover))


async def test_a_peer_stays_put_while_the_new_address_cannot_be_used():
    async with following(["203.0.113.1"]) as mover, client() as dialling:
        assert mover.addresses == (Address("127.0.0.1", mover.port),)
        await assert_works(*await connect(dialling, mover))


@many_loopback_addresses
async def test_kademlia_passes_the_new_address_on():
    hosts = ["127.0.0.1"]
    async with server() as hub, server() as watcher, following(hosts) as mover:
        for dialling in (watcher, mover):
            await connect(dialling, hub)
        await mover.discover("model")
        hosts[:] = ["127.0.0.2"]
        await until(lambda: mover.addresses[0].host == "127.0.0.2")
        await mover.discover("model")
        with trio.fail_after(10):
            assert await watcher.discover("model") == [contact(mover)]
