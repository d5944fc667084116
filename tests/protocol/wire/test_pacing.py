from collections import deque

import pytest

from peerd.protocol.wire.pacing import Pace


def transfer(rate, trip, *, yielding):
    """Over a link with one queue. Returns the share used and the longest queue, once steady."""
    pace, awaited = Pace(), deque()
    now = free_at = asked = 0
    pace.note(trip, 1, yielding=yielding)
    arrivals = []
    for _ in range(3000):
        while not awaited or asked + pace.chunk <= pace.window:
            asked += pace.chunk
            free_at = max(free_at, now + trip) + pace.chunk / rate
            awaited.append((pace.chunk, asked, now, free_at))
        size, asked_then, began, now = awaited.popleft()
        pace.note(now - began, asked_then, yielding=yielding)
        asked -= size
        arrivals.append((now, size, now - began - trip))
    times, sizes, queues = zip(*arrivals[2000:], strict=True)
    return sum(sizes[1:]) / (times[-1] - times[0]) / rate, max(queues)


@pytest.mark.parametrize("rate", [12.5e6, 125e6])
@pytest.mark.parametrize("trip", [0.0002, 0.005, 0.04])
def test_a_link_is_filled_and_its_queue_is_kept_short_while_inference_runs(rate, trip):
    used, queue = transfer(rate, trip, yielding=True)
    assert used > 0.9 and queue < 0.002 + 0.2 * trip
    used, queue = transfer(rate, trip, yielding=False)
    assert used > 0.95 and 0.02 < queue < 0.05
