import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerd.protocol.errors import InvalidRequest
from peerd.protocol.membership.contact import Address, Contact
from peerd.protocol.membership.invite import Invite, explain_unreachable, parse_invite, parse_invites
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
