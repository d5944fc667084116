import pytest

from peerd.protocol.errors import InvalidRequest
from peerd.protocol.membership.contact import short_id
from peerd.protocol.membership.naming import find_peer, find_session, label_of

NAMES = {"12D3aaaaaa": "den", "12D3bbbbbb": "den", "12D3cccccc": "Attic.lan", "12D3dddddd": None}


@pytest.mark.parametrize(("peer", "name"), NAMES.items())
def test_whatever_is_printed_for_a_peer_finds_it(peer, name):
    label = label_of(peer, name)
    for printed in (peer, peer[-6:], short_id(peer), label, f"{label}*", label_of(peer, name and name[:2])):
        assert find_peer(printed, NAMES) == peer


def test_a_name_finds_a_peer_unless_two_share_it():
    assert find_peer("attic.LAN", NAMES) == "12D3cccccc"
    with pytest.raises(InvalidRequest, match="could mean den#aaaaaa, den#bbbbbb"):
        find_peer("den", NAMES)


def test_the_start_of_a_sessions_id_finds_it_unless_two_share_it():
    sessions = ["0123456789ab", "0123ffffffff", "abcd", "abcdef"]
    assert [find_session(word, sessions, "den") for word in ("01234567", "abcd")] == ["0123456789ab", "abcd"]
    for word, refusal in [("0123", "could mean"), ("0", "den has no session"), ("", "no session")]:
        with pytest.raises(InvalidRequest, match=refusal):
            find_session(word, sessions, "den")
