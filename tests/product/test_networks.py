"""Real peers on machines of their own, with firewalls, partitions and addresses that change."""

import re
import signal
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from bench.swarm import program
from peerd.daemon.listening import DEFAULT_PORT
from peerd.protocol.membership.invite import parse_invite
from tests.product.harness import events_of, is_idle, rig, status_at, swarmctl, wait_held, wait_until
from tests.product.namespaces import open_lan

REQUEST = ["generate", "Once", "--max-new-tokens=30", "--temperature=1", "--seed=3", "--ignore-eos", "--json"]
NO_INBOUND = ["iif lo accept", "ct state established accept", "drop"]

_DIAL = """
import sys, trio
from peerd.network.p2p import open_transport
from peerd.protocol.membership.contact import Address, Contact

async def main():
    async with open_transport(bytes(32), bytes(32)) as transport:
        try:
            await transport.dial(Contact(transport.peer, tuple(Address(host, 7) for host in sys.argv[1:])))
        except Exception as error:
            print(error)

trio.run(main)
"""


@pytest.fixture
def lan(tiny_model, tmp_path):
    with open_lan(tiny_model, tmp_path) as lan:
        yield lan


@pytest.fixture(scope="module")
def reference(tiny_model, tmp_path_factory):
    """The tokens of one peer that holds every block."""
    with open_lan(tiny_model, tmp_path_factory.mktemp("alone")) as lan:
        machine = lan.machine()
        return tokens(machine, lan.launch(machine, "0:6").wait_ready().invite)


@contextmanager
def request(machine, invite):
    command = [*machine.prefix, program("swarmctl"), *REQUEST, "--join", invite]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as client:
        try:
            yield client
        finally:
            client.kill()


def finish(client):
    events = events_of(client.stdout.read())
    assert events[-1]["type"] == "done", events[-1]
    return [event["id"] for event in events if event["type"] == "token"]


def tokens(machine, invite):
    with request(machine, invite) as client:
        return finish(client)


def hosts_of(peer, *, seen_by):
    """Empty unless `seen_by` takes it for live."""
    listed = [each for each in status_at(seen_by).peers if each.id == peer.id]
    return [address.removesuffix(f":{DEFAULT_PORT}") for each in listed for address in each.addresses]


def listening_sockets(peer):
    table = Path(f"/proc/{peer.process.pid}/net/tcp").read_text().splitlines()[1:]
    local = [row.split()[1].split(":") for row in table if row.split()[3] == "0A"]
    return [(socket.inet_ntoa(struct.pack("=I", int(host, 16))), int(port, 16)) for host, port in local]


def test_a_peer_that_accepts_no_connection_serves_blocks(lan, reference):
    home, office = lan.machine("10.0.0.1/24"), lan.machine("10.0.0.2/24")
    office.firewall(*NO_INBOUND)
    entry = lan.launch(home, "0:2", "--listen", "0.0.0.0").wait_ready()
    hidden = lan.launch(office, "4:6", "--join", entry.invite)
    # This one must hand activations to a peer that it cannot dial.
    middle = lan.launch(lan.machine("10.0.0.3/24"), "2:4", "--join", entry.invite)
    hidden.wait_ready(), middle.wait_ready()
    assert tokens(home, entry.invite) == reference
    wait_until(lambda: [peer.id for peer in status_at(middle).peers if not peer.inbound] == [hidden.id])
    assert tokens(home, middle.invite) == reference


def test_a_swarm_survives_a_one_way_partition_heals_and_outlives_its_first_peer(lan, reference):
    home, near, far = (lan.machine(f"10.0.0.{number}/24") for number in (1, 2, 3))
    entry = lan.launch(home, "none", "--listen", "0.0.0.0").wait_ready()
    head, tail = (lan.launch(m, span, "--join", entry.invite) for m, span in [(near, "0:3"), (far, "3:6")])
    head.wait_ready(), tail.wait_ready()
    rig(head, hold=15)
    with request(home, entry.invite) as client:
        wait_held(head)
        far.firewall("ip saddr 10.0.0.2 drop")
        rig(head, hold=None)
        assert finish(client) == reference
    assert hosts_of(tail, seen_by=head) == []

    far.firewall()
    wait_until(lambda: hosts_of(tail, seen_by=head) and hosts_of(head, seen_by=tail))
    wait_until(lambda: is_idle(entry))
    entry.kill()
    assert tokens(home, head.invite) == reference


def test_requests_survive_a_change_of_address_at_either_peer(lan, reference):
    home, laptop = lan.machine("10.0.0.1/24"), lan.machine("10.0.0.2/24")
    for machine in (home, laptop):
        machine.ip(
            "link add name docker0 type veth peer name inside", "address add 172.17.0.1/16 dev docker0"
        )
        machine.ip("link set docker0 up", "link set inside up")
    founder = lan.launch(home, "0:3", "--listen", "0.0.0.0").wait_ready()
    joiner = lan.launch(laptop, "3:6", "--join", founder.invite).wait_ready()
    rig(joiner, hold=15)
    with request(home, founder.invite) as client:
        wait_held(joiner)
        laptop.ip("address flush dev eth0", "address add 10.0.0.22/24 dev eth0")
        rig(joiner, hold=None)
        assert finish(client) == reference
    assert hosts_of(joiner, seen_by=founder) == ["10.0.0.22"]
    assert listening_sockets(joiner) == [("10.0.0.22", DEFAULT_PORT)]

    home.ip("address flush dev eth0", "address add 10.0.0.11/24 dev eth0")
    wait_until(lambda: hosts_of(founder, seen_by=joiner) == ["10.0.0.11", "172.17.0.1", "127.0.0.1"])
    assert tokens(home, founder.invite) == reference


def test_an_ipv6_swarm_restarts_before_its_network_is_up_and_the_old_invite_works(lan, reference):
    home, other = lan.machine("10.0.0.1/24"), lan.machine()
    plug_in = {home: "address add fd00::1/64 dev eth0 nodad", other: "address add fd00::2/64 dev eth0 nodad"}
    try:
        for machine, line in plug_in.items():
            machine.ip(line)
    except OSError as error:
        pytest.skip(f"this kernel has no IPv6: {error}")
    founder = lan.launch(home, "0:3", "--listen", "::").wait_ready()
    invite = founder.invite
    hosts = [address.host for address in parse_invite(invite).contact.addresses]
    assert hosts == ["10.0.0.1", "fd00::1", "127.0.0.1", "::1"]
    joiner = lan.launch(other, "3:6", "--join", invite).wait_ready()

    for machine, peer in [(home, founder), (other, joiner)]:
        peer.kill()
        machine.ip("address flush dev eth0 scope global")
        peer.launch()
    assert parse_invite(founder.wait_ready().invite).is_loopback
    assert parse_invite(joiner.wait_ready().invite).is_loopback
    for machine, line in plug_in.items():
        machine.ip(line)
    wait_until(lambda: hosts_of(joiner, seen_by=founder) == ["[fd00::2]"])
    assert tokens(other, invite) == reference


def test_a_failed_dial_tells_a_firewall_from_a_closed_port_and_a_missing_route(lan):
    caller = lan.machine("10.0.0.1/24")
    caller.ip("route add unreachable 10.2.0.0/24")
    lan.machine("10.0.0.2/24")
    lan.machine("10.0.0.3/24").firewall(*NO_INBOUND)
    hosts = ["10.0.0.2", "10.0.0.3", "10.1.0.1", "10.2.0.1", "127.0.0.1"]
    assert caller.run(sys.executable, "-c", _DIAL, *hosts).stdout.strip().split("; ") == [
        "nothing listens at 10.0.0.2:7",
        "no answer from 10.0.0.3:7 (a firewall is in the way, or the machine is off or asleep)",
        "no route to 10.1.0.1:7 (this machine is on no network that leads there)",
        "no route to 10.2.0.1:7 (no machine has that address now, or a firewall rejects the call)",
    ]


def approve(member, *code):
    return swarmctl("approve", *code, "--state-dir", member.state_dir)


def test_a_new_peer_pairs_and_the_swarm_heals_when_every_address_changes(lan, reference):
    home, laptop = machines = lan.machine("10.0.0.1/24"), lan.machine("10.0.0.2/24")
    laptop.firewall("udp dport 5353 accept", *NO_INBOUND)
    founder = lan.launch(home, "0:3", "--listen", "0.0.0.0")
    joiner = lan.launch(laptop, "3:6", "--pair", "--name", "laptop", follows=True)
    code = wait_until(lambda: re.search(r"swarmctl approve (\S+)\n", joiner.log))[1]
    wrong = approve(founder.wait_ready(), code[:-1] + ("2" if code[-1] == "3" else "3"))
    assert (wrong.returncode, "not the code" in wrong.stderr) == (2, True)
    assert approve(founder, *code.lower().split("-")).stdout == "approved laptop\n"
    assert tokens(laptop, joiner.wait_ready().invite) == reference
    laptop.firewall()

    def renumber(network):
        """With no route to the old one."""
        for machine in machines:
            machine.ip("address flush dev eth0")
        for number, machine in enumerate(machines, 1):
            machine.ip(f"address add {network}.{number}/24 dev eth0")

    def wait_healed(network):
        wait_until(lambda: hosts_of(joiner, seen_by=founder) == [f"{network}.2"])
        wait_until(lambda: hosts_of(founder, seen_by=joiner) == [f"{network}.1", "127.0.0.1"])
        wait_until(lambda: [peer.inbound for peer in status_at(founder).peers] == [True, True])

    renumber("10.1.0")
    wait_healed("10.1.0")

    founder.kill(), joiner.kill()
    renumber("10.2.0")
    founder.launch(), joiner.launch()
    founder.wait_ready(), joiner.wait_ready()
    wait_healed("10.2.0")
    assert tokens(laptop, founder.invite) == reference
    assert joiner.log.count("swarmctl approve") == 1


def test_peers_on_loopback_or_told_so_stay_off_the_lan_and_one_that_waits_says_so(lan):
    member = lan.launch(lan.machine("10.0.0.1/24"), "none")
    quiet = lan.launch(lan.machine("10.0.0.3/24"), "none", "--listen", "0.0.0.0", "--no-lan")
    waiting = lan.launch(lan.machine("10.0.0.2/24"), "none", "--pair", RIG_LIMITS='{"PAIRING_SECONDS": 1}')
    refused = approve(member.wait_ready(), "K7QM-4XPD")
    assert (refused.returncode, f"--listen 0.0.0.0:{DEFAULT_PORT}" in refused.stderr) == (2, True)
    assert "runs with --no-lan" in approve(quiet.wait_ready(), "K7QM-4XPD").stderr
    for peer in (member, quiet):
        assert "zeroconf" not in Path(f"/proc/{peer.process.pid}/maps").read_text()
    wait_until(lambda: re.search("no swarm has been heard.*--join", waiting.log))
    assert "not on the machine that shows the code" in approve(waiting, "K7QM-4XPD").stderr
    waiting.process.send_signal(signal.SIGINT)
    assert (waiting.process.wait(), waiting.process.stdout.read()) == (0, b"")
    assert "Traceback" not in waiting.log and not waiting.state_dir.exists()
