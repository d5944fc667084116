from types import SimpleNamespace

import trio

from peerd.network.lan.neighbourhood import Neighbourhood
from peerd.network.lan.notices import Presence
from peerd.protocol import limits
from peerd.protocol.membership.contact import Address, Contact
from tests.network.lan.air import start_board, until

KEY, OTHER_KEY = b"k" * 32, b"o" * 32


def at(*hosts):
    return tuple(Address(host, 7433) for host in hosts)


async def start_peer(nursery, name, key, *hosts):
    peer = SimpleNamespace(peer=name, key=key, port=7433, addresses=at(*hosts), listening=at(*hosts))
    peer.warnings = []
    peer.nearby = Neighbourhood(lambda: peer.key, peer.warnings.append)
    peer.board = await nursery.start(peer.nearby.run, peer)
    return peer


async def test_only_members_read_each_other_and_they_follow_the_key_and_the_address(air, nursery, mock_clock):
    first = await start_peer(nursery, "first", KEY, "192.0.2.1", "127.0.0.1")
    second = await start_peer(nursery, "second", KEY, "192.0.2.2")
    stranger = await start_peer(nursery, "stranger", OTHER_KEY, "192.0.2.3")
    await start_peer(nursery, "private", KEY, "127.0.0.1")
    await until(lambda: all(len(peer.board.read(Presence)) == 3 for peer in (first, second, stranger)))
    await trio.testing.wait_all_tasks_blocked()
    assert second.nearby.sighted == [Contact("first", at("192.0.2.1"))]
    assert stranger.nearby.contacts == []
    assert [station.hosts for station in air.stations if "127.0.0.1" in station.hosts] == []
    assert not any(secret in said for said in air.said for secret in (KEY, b"first", b"192.0.2"))

    mock_clock.jump(60)
    assert second.nearby.sighted == []
    first.addresses = first.listening = at("198.51.100.1")
    mock_clock.jump(limits.ADDRESS_POLL_SECONDS)
    assert await until(lambda: second.nearby.sighted) == [Contact("first", at("198.51.100.1"))]
    assert second.nearby.locate(Contact("first", at("192.0.2.1"))).addresses == at(
        "192.0.2.1", "198.51.100.1"
    )
    await until(lambda: ["198.51.100.1"] in [station.hosts for station in air.stations])

    second.key = OTHER_KEY
    mock_clock.jump(limits.ADDRESS_POLL_SECONDS)
    await until(lambda: stranger.nearby.contacts == [Contact("second", second.addresses)])
    await until(lambda: Contact("stranger", stranger.addresses) in second.nearby.contacts)


async def test_a_failure_warns_once_and_is_outlived(air, nursery, mock_clock):
    air.failure = OSError("the port is in use")
    peer = await start_peer(nursery, "peer", KEY, "192.0.2.1")
    await until(lambda: mock_clock.jump(limits.ADDRESS_POLL_SECONDS) or peer.warnings)
    for _ in range(3):
        mock_clock.jump(limits.ADDRESS_POLL_SECONDS)
        await trio.testing.wait_all_tasks_blocked(0.02)
    air.failure = None
    await until(lambda: mock_clock.jump(limits.ADDRESS_POLL_SECONDS) or (air.said and not peer.board.problem))
    assert peer.warnings == ["the port is in use"]


async def test_a_board_skips_what_it_cannot_read_and_keeps_the_newest(air, nursery, monkeypatch):
    monkeypatch.setattr(limits, "LAN_NOTICES", 2)
    board = await start_board(nursery)
    [station] = await until(lambda: air.stations)
    notices = [b"\x82\xa4type\xaapresence/1\xa7contact\xc4\x01%c" % letter for letter in b"abc"]
    for number, data in enumerate([b"\xff", b"\x81\xa4type\xaapresence/2", *notices]):
        station.hear(str(number), data)
    await until(lambda: board.read(Presence) == [Presence(b"b"), Presence(b"c")])
