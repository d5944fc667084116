import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerd.network.outbox import Outbox
from peerd.protocol import limits
from peerd.protocol.span.joined_tokens import JoinedTokens
from peerd.protocol.wire.flow import CreditWindow, Lane, lane_of
from peerd.protocol.wire.frames import Frame, Kind, Malformed, PieceReader, piece_of
from peerd.protocol.wire.messages import Advance, Halt, Step
from tests.protocol.seeded import seeded


def settled_window(rate, trip):
    """Its size after a while on a path that carries `rate` bytes a second."""
    window, now, free, credits = CreditWindow(), 0.0, 0.0, []
    for _ in range(2000):
        while size := window.next_piece_bytes(now):
            window.spend(size, now)
            free = max(free, now) + size / rate
            credits.append(free + trip)
        window.credit(now := credits.pop(0))
    return window.size


@seeded(30)
@given(st.floats(1e4, 1e9), st.floats(0.0001, 0.3))
def test_the_window_fills_the_path_and_little_more(rate, trip):
    size, filling = settled_window(rate, trip), rate * trip
    assert min(filling, limits.MOST_CREDIT_BYTES) <= size
    assert size <= max(1.5 * limits.LEAST_CREDIT_BYTES, 2 * (filling + rate * limits.LINK_DELAY_SECONDS))


def test_credit_for_nothing_is_ignored():
    window = CreditWindow()
    window.credit(1.0)
    assert (window.size, window.in_flight) == (limits.LEAST_CREDIT_BYTES, 0)


def test_control_goes_first_and_prompts_last():
    decoding, prompt = Step("a", 9, [1, 2], (), 2), Step("a", 0, [1] * 17, (), 1)
    assert [lane_of(message) for message in (Halt(), decoding, prompt, Advance([], 0))] == list(Lane)


async def test_background_work_leaves_only_when_no_other_lane_waits():
    outbox = Outbox(lambda _: None)
    outbox.gives_credit = False  # so that messages leave whole
    for link, lane in enumerate([Lane.BACKGROUND, Lane.PROMPTS, *[Lane.SHORT_STEPS] * 8]):
        outbox.queue(Frame(Kind.MESSAGE, link, bytes([lane]) * 2 * limits.SMALL_MESSAGE_BYTES), lane)
    assert [outbox.take()[-1] for _ in range(10)] == [1, 1, 1, 2, 1, 1, 1, 1, 1, 3]


@seeded()
@given(st.binary(min_size=1, max_size=40), st.integers(1, 50), st.binary(min_size=2, max_size=9))
def test_pieces_join_to_their_message_even_after_one_that_was_given_up(payload, size, abandoned):
    reader, message = PieceReader(), Frame(Kind.MESSAGE, 1, payload)
    assert reader.feed(piece_of(Frame(Kind.MESSAGE, 1, abandoned), 0, 1).payload) is None
    *early, last = [reader.feed(piece_of(message, at, size).payload) for at in range(0, len(payload), size)]
    assert last == payload and not any(early)


@pytest.mark.parametrize("start, total", [(3, 9), (0, limits.FRAME_BYTES + 1), (0, 0)])
def test_a_piece_that_fits_no_message_is_refused(start, total):
    with pytest.raises(Malformed):
        PieceReader().feed(piece_of(Frame(Kind.MESSAGE, 1, bytes(total)), start, 2).payload)


@seeded()
@given(st.lists(st.integers(), max_size=6), st.lists(st.integers(), max_size=4), st.data())
def test_joined_tokens_read_as_the_list_would(held, tail, data):
    length = data.draw(st.integers(0, len(held)))
    joined, plain = JoinedTokens(held, length, tail), held[:length] + tail
    piece = data.draw(st.slices(12))
    assert list(joined) == [joined[at] for at in range(-len(joined), 0)] == plain
    assert joined[piece] == plain[piece]
