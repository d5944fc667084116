import itertools
import struct
import tracemalloc

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerd.protocol import limits
from peerd.protocol.wire.frames import (
    Frame,
    FrameReader,
    Greeting,
    Kind,
    Malformed,
    decode_message,
    encode_message,
)
from peerd.protocol.wire.messages import LegOpened, Step
from tests.protocol.seeded import seeded

frames = st.builds(Frame, st.integers(0, 255), st.integers(0, 2**32 - 1), st.binary(max_size=20))


@seeded()
@given(st.lists(frames, max_size=5), st.lists(st.integers(0, 150)))
def test_frames_survive_any_cutting_of_the_stream(sent, cuts):
    data, reader = b"".join(frame.encode() for frame in sent), FrameReader()
    pieces = [data[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    assert [frame for piece in pieces for frame in reader.feed(piece)] == sent


def test_an_oversized_frame_is_refused_on_its_header():
    assert list(FrameReader().feed(struct.pack("!IIB", limits.FRAME_BYTES, 1, Kind.MESSAGE))) == []
    with pytest.raises(Malformed, match="over the limit"):
        list(FrameReader().feed(struct.pack("!IIB", limits.FRAME_BYTES + 1, 1, Kind.MESSAGE)))


def test_releases_talk_if_each_speaks_the_others_oldest_protocol():
    old, middle, new = Greeting("1.0", 1, 1), Greeting("2.0", 2, 1), Greeting("3.0", 3, 2)
    for ours, theirs in [(old, middle), (middle, old), (middle, new), (new, middle)]:
        ours.check(theirs.frame())
    for ours, theirs in [(old, new), (new, old)]:
        with pytest.raises(Malformed, match=f"peerd {theirs.release} .* peerd {ours.release} "):
            ours.check(theirs.frame())


def test_unknown_fields_are_ignored_and_unknown_types_are_not():
    assert decode_message(msgspec.msgpack.encode({"type": "leg_opened", "known": 3, "new": 1})) == LegOpened(
        3
    )
    with pytest.raises(Malformed):
        decode_message(msgspec.msgpack.encode({"type": "from_the_future"}))


def test_a_step_is_checked_as_it_is_decoded():
    for position, ids in [(-1, [1]), (0, []), (0, [1] * (limits.STEP_TOKENS + 1))]:
        with pytest.raises(Malformed):
            decode_message(encode_message(Step("leg", position, ids, ())))


def test_a_list_that_only_claims_to_be_long_allocates_nothing():
    payload = b"\x82\xa4type\xa8accepted\xa6prompt\xdd" + (2**26).to_bytes(4)
    tracemalloc.start()
    try:
        with pytest.raises(Malformed):
            decode_message(payload)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
