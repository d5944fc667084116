import base64
import shlex

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerd.protocol import limits
from peerd.protocol.errors import InvalidRequest
from peerd.protocol.membership.contact import Address, Contact
from peerd.protocol.membership.invite import (
    Invite,
    contacts_in,
    explain_unreachable,
    issue_invite,
    parse_invite,
    parse_invites,
)
from peerd.protocol.membership.records import Intent, PeerRecord
from tests.protocol.seeded import seeded

INVITE = Invite(b"k" * 32, Contact("12D3Koo", (Address("127.0.0.1", 7433),)))
WORD = INVITE.encode()
addresses = st.builds(Address, st.ip_addresses().map(str) | st.just("x" * 253), st.integers(0, 65535))


@seeded(50)
@given(st.binary(min_size=32, max_size=32), st.lists(addresses, min_size=1, max_size=16))
def test_an_invite_is_one_shell_safe_word_that_reads_back(key, addresses):
    invite = Invite(key, Contact("12D3Koo", tuple(addresses)))
    assert shlex.quote(invite.encode()) == invite.encode()
    assert parse_invite(invite.encode()) == invite


def test_a_pasted_invite_works():
    for pasted in [
        f' "{WORD}"\r\n',
        f"ready {WORD}",
        f"“{WORD}”",
        WORD.upper(),
        f"{WORD[:40]}\n {WORD[40:]}",
    ]:
        assert parse_invite(pasted) == INVITE


def test_any_slip_is_noticed_and_not_echoed():
    for index, letter in enumerate(WORD):
        slips = [WORD[:index] + other + WORD[index + 1 :] for other in ("", "a", "b", "0") if other != letter]
        for slip in [WORD[:index], *slips]:
            with pytest.raises(InvalidRequest) as refusal:
                parse_invite(slip)
            assert WORD[10:20] not in refusal.value.message


def test_a_newer_format_asks_for_an_upgrade():
    with pytest.raises(InvalidRequest, match=r"format 2.*upgrade"):
        parse_invite(WORD.replace("peerd1_", "peerd2_"))


def test_invites_of_two_swarms_do_not_mix():
    with pytest.raises(InvalidRequest, match="different swarms"):
        parse_invites([WORD, Invite(b"x" * 32, INVITE.contact).encode()])


def test_the_key_is_not_printed():
    assert "kkkk" not in f"{INVITE} {INVITE!r}"


def test_only_a_loopback_invite_advises_listening_wider():
    assert "--listen 0.0.0.0:7433" in explain_unreachable(INVITE, "refused")
    distant = Invite(INVITE.key, Contact("12D3Koo", (Address("192.0.2.7", 7433),)))
    assert "--listen" not in explain_unreachable(distant, "refused")


def member(letter, *hosts, **fields):
    contact = Contact(letter * 52, tuple(Address(host, 7433) for host in hosts))
    return PeerRecord(contact, 1, "", "0", 1, **{"sessions": 0} | fields)


def test_an_invite_names_members_that_a_stranger_could_use_once_its_issuer_is_gone():
    own = member("z", "192.0.2.1")
    useless = [
        member("a", "127.0.0.1"),
        member("b", "192.0.2.2", inbound=False),
        member("c", "192.0.2.3", intent=Intent(stopping=True)),
        member("d", "192.0.2.4", sessions=None),
    ]
    live = [own, *useless, member("e", "192.0.2.1"), member("f", "127.0.0.1", "192.0.2.5")]
    invite = parse_invite(issue_invite(INVITE.key, own.contact, live).encode())
    assert invite.others == (member("f", "192.0.2.5").contact, member("e", "192.0.2.1").contact)
    later = Invite(INVITE.key, member("e", "192.0.2.9").contact)
    assert contacts_in([invite, later]) == [
        own.contact,
        member("e", "192.0.2.9", "192.0.2.1").contact,
        invite.others[0],
    ]


@pytest.mark.parametrize(("hosts", "named"), [(1, 3), (16, 2)])
def test_the_invite_of_a_large_swarm_stays_short(hosts, named):
    live = [member(letter, *(f"192.168.1.{n + 100}" for n in range(hosts))) for letter in "abcdefghij"]
    invite = issue_invite(INVITE.key, member("z", "192.168.1.10").contact, live)
    assert len(invite.others) == named and len(invite.encode()) <= limits.INVITE_CHARACTERS


def test_the_first_releases_struct_reads_an_invite_that_names_members():
    first = msgspec.defstruct("Invite", [("key", bytes), ("contact", Contact)], array_like=True)
    word = Invite(INVITE.key, INVITE.contact, (member("a", "192.0.2.1").contact,)).encode()
    text = word.removeprefix("peerd1_")
    body = base64.b32decode(text + "=" * (-len(text) % 8), casefold=True)[:-4]
    assert msgspec.msgpack.decode(body, type=first) == first(INVITE.key, INVITE.contact)
