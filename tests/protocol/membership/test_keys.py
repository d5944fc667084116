import random

import msgspec
import pytest

from peerd.protocol import limits
from peerd.protocol.membership.keys import OUTDATED, REMOVED, Keys

FIRST = Keys(bytes(32))
PEERS = list("abcdefgh")


def removing(keys, victim, author="a"):
    return keys.changed((victim + author).encode().ljust(32), author, [victim], PEERS)


@pytest.mark.parametrize("seed", range(20))
def test_members_agree_whatever_the_order_of_removals_and_news(seed):
    chance, victims = random.Random(seed), list("efgh")
    held = dict.fromkeys("abcd", FIRST)
    for _ in range(200):
        teller, hearer = chance.sample(sorted(held), 2)
        if victims and chance.random() < 0.5:
            held[teller] = removing(held[teller], victims.pop(), teller)
        keys = held[hearer].merged(held[teller].history)
        if keys.wants_renewal_by(hearer):
            keys = keys.changed(chance.randbytes(32), hearer, [], keys.heirs)
        held[hearer] = keys
    assert len({keys.key for keys in held.values()}) == 1
    for peer, keys in held.items():
        assert (keys.removed, keys.heirs) == (set("efgh"), set("abcd"))
        assert any(set(change.removed) == set("efgh") for change in keys.history.changes)
        assert FIRST.key in keys.known and not keys.wants_renewal_by(peer)


def test_only_the_present_key_or_an_heirs_identity_makes_a_member():
    keys = removing(FIRST, "h")
    assert keys.objection("b", FIRST.key) is keys.objection("joiner", keys.key) is None
    assert keys.objection("newcomer", FIRST.key) == OUTDATED
    assert keys.objection("h", keys.key) == REMOVED


def test_a_history_that_the_removed_peer_made_up_neither_lets_it_in_nor_gives_it_the_key():
    true = removing(FIRST, "h")
    made_up = FIRST.changed(b"\xff" * 32, "a", ["h"], [*PEERS, "h-again"])
    keys = true.merged(made_up.history)
    assert keys.key not in made_up.known
    assert keys.objection("h-again", made_up.key) == OUTDATED


def test_a_joiner_keeps_its_key_and_old_news_changes_nothing():
    first = removing(FIRST, "h")
    second = removing(first, "g")
    joiner = Keys(second.key).merged(second.history)
    assert (joiner.known, joiner.mark) == (second.known, second.mark)
    assert second.merged(first.history) is second.merged(FIRST.history) is second


def test_former_keys_are_bounded_and_no_secret_is_shown():
    keys = FIRST
    for number in range(limits.FORMER_KEYS + 5):
        keys = removing(keys, f"peer{number}")
    assert len(keys.history.former) == limits.FORMER_KEYS and FIRST.key not in keys.known
    assert keys.key in msgspec.msgpack.encode(keys.history) and "peer" not in repr(keys.history)
