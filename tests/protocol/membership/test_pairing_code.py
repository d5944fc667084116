from random import Random

import pytest

from peerd.protocol.errors import InvalidRequest
from peerd.protocol.membership.pairing_code import new_code, parse_code


def test_new_codes_differ_and_read_as_themselves():
    codes = {new_code(Random(seed)) for seed in range(500)}
    assert len(codes) == 500 and all(parse_code(code) == code for code in codes)


@pytest.mark.parametrize("typed", ["k70m1xp1", " K7OM IXPl\n", "k7-0m\N{EN DASH}1x_p1", "`Ｋ70M-1XP1`."])
def test_case_separators_and_lookalikes_do_not_matter(typed):
    assert parse_code(typed) == "K70M-1XP1"


@pytest.mark.parametrize("typed", ["", "K70M-1XP", "K70M-1XP11", "K70M-1XPU", "K70M-1XPé", "\udcff"])
def test_what_cannot_be_a_code_is_refused(typed):
    with pytest.raises(InvalidRequest, match="peerd --pair"):
        parse_code(typed)
