import math

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerd.protocol import limits
from peerd.protocol.errors import InvalidRequest, TooLong
from peerd.protocol.model import Sampling
from peerd.protocol.requests.options import (
    Options,
    check_messages,
    check_options,
    check_prompt,
    check_vocabulary,
)
from peerd.protocol.wire.frames import decode_message, encode_message
from peerd.protocol.wire.messages import Generate
from tests.protocol.seeded import seeded

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
HUGE = 10**5000  # Python refuses to print it
BAD_VALUES = {
    "max_new_tokens": [-1, 1.5, True, "3", HUGE],
    "temperature": [-0.1, math.nan, math.inf, HUGE],
    "top_k": [-1, 0.5],
    "top_p": [0, 1.01],
    "min_p": [-0.1, 1.01],
    "repetition_penalty": [0, math.inf],
    "seed": [2**64, -(2**63) - 1],
    "timeout": [0, math.nan],
    "stop": [
        "",
        [1],
        [HUGE],
        "\ud800",
        "x" * (limits.STOP_CHARACTERS + 1),
        ["x"] * (limits.STOP_STRINGS + 1),
    ],
    "ignore_eos": ["no"],
    "adapter": ["", "two words", "x" * 65, 3],
}


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_value_is_refused_by_name(name):
    for value in BAD_VALUES[name]:
        with pytest.raises(InvalidRequest, match=f"^{name} "):
            check_options({name: value})


@seeded(300)
@given(st.sampled_from(Options.__struct_fields__), scalars | st.lists(scalars, max_size=2))
def test_what_a_client_accepts_reaches_the_entry_and_is_accepted_there(name, value):
    try:
        options = check_options({name: value})
    except InvalidRequest as refusal:
        assert refusal.message.startswith(name)
    else:
        arrived = decode_message(encode_message(Generate("s", options))).options
        assert check_options(msgspec.structs.asdict(arrived)) == options


def test_zeros_override_the_checkpoints_defaults_and_none_does_not():
    options = check_options({"temperature": 0, "top_k": np.int64(0), "top_p": None})
    assert options.sampling(Sampling(0.7, 50, 0.9)) == Sampling(0, 0, 0.9)


def test_an_unknown_option_gets_the_nearest():
    with pytest.raises(InvalidRequest, match="nearest is 'max_new_tokens'"):
        check_options({"max_tokens": 5})


def test_a_prompt_is_text_or_token_ids():
    assert check_prompt(np.array([1, 2])) == [1, 2]
    for prompt in ["", [], b"x", None, [1.0], [True], [-1], [[1]], [HUGE], "a\ud800"]:
        with pytest.raises(InvalidRequest, match=r"^prompt "):
            check_prompt(prompt)
    with pytest.raises(InvalidRequest, match=r"id 10;.* 0 to 9"):
        check_vocabulary("prompt", [9, 10], 10)


def test_bad_messages_are_refused():
    for messages in ["hi", [], [{"role": "user"}], [{"role": "user", "content": "\ud800"}]]:
        with pytest.raises(InvalidRequest, match=r"^messages "):
            check_messages(messages)


def test_sizes_are_counted_in_bytes():
    most = "é" * (limits.PROMPT_BYTES // 2)
    assert check_prompt(most) is most
    with pytest.raises(TooLong):
        check_prompt(most + "a")
    with pytest.raises(TooLong):
        check_messages([{"role": "user", "content": most}])
