"""`swarmctl remove`, from the stream that runs meanwhile to the removed peer's return."""

import json

from peerd.protocol.membership.invite import parse_invite
from tests.product.harness import (
    events_of,
    launch_rigged,
    read_until,
    rig,
    started,
    status_at,
    swarmctl,
    wait_held,
)

GENERATE = ("generate", "Once upon", "--json", "--max-new-tokens=30", "--temperature=0", "--ignore-eos")


def tokens_in(output):
    return [event["id"] for event in events_of(output) if event["type"] == "token"]


def test_a_removed_peer_and_the_old_invite_are_refused_and_the_rest_goes_on(swarm):
    entry = launch_rigged(swarm, "none", "--name=desk").wait_ready()
    old_invite, local = entry.invite, ("--state-dir", entry.state_dir)
    laptop, spare = (launch_rigged(swarm, "0:6", f"--name={name}") for name in ("laptop", "spare"))
    rig(spare, hold=0)
    laptop.wait_ready()
    rig(laptop, hold=1)
    with (
        started("swarmctl", "chat", "--json", "--max-new-tokens=0", *local) as chat,
        started("swarmctl", *GENERATE, "--join", old_invite) as stream,
    ):
        assert [leg["peer"] for leg in read_until(stream, "route")["legs"]] == [laptop.id]
        wait_held(laptop)
        rig(spare, hold=None)
        spare.wait_ready()
        print("Hello", file=chat.stdin, flush=True)
        read_until(chat, "route")

        removal = swarmctl("remove", "laptop", *local)
        assert (removal.returncode, removal.stdout) == (0, f"removed laptop#{laptop.id[-6:]}\n"), (
            removal.stderr
        )
        assert "spare" in removal.stderr
        rig(laptop, hold=None)
        streamed = tokens_in(stream.stdout.read())
        read_until(chat, "done")
        print("Again", file=chat.stdin, flush=True)
        read_until(chat, "done")
    assert len(streamed) == 30 and streamed == tokens_in(swarmctl(*GENERATE, *local).stdout)

    assert laptop.process.wait(60) == 1 and "was removed from its swarm" in laptop.log
    for member in (entry, spare):
        refusal = swarmctl("status", "--join", member.invite)
        assert refusal.returncode == 1 and "earlier invites no longer work" in refusal.stderr
        status = status_at(member)
        assert ({peer.id for peer in status.peers}, status.gone) == ({entry.id, spare.id}, [])

    new_invite, removed_id = swarmctl("invite", *local).stdout.strip(), laptop.id
    for peer in (spare, laptop):
        peer.kill()
    laptop.command[laptop.command.index(old_invite)] = new_invite
    for peer in (spare, laptop):  # the spare still has the old invite in its command
        peer.launch()
    for peer in (spare, laptop):
        assert parse_invite(peer.wait_ready().invite).key == parse_invite(new_invite).key
    assert laptop.id != removed_id and len(status_at(entry).peers) == 3
    assert not (spare.state_dir / "state.previous.json").exists()
    assert json.loads((spare.state_dir / "state.json").read_text())["format"] == 1
