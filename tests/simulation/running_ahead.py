"""A storm's answers are too short and too crowded for much running ahead to pay, so it is made to."""

import contextlib
import random
import re
from unittest import mock

from peerd.protocol import limits
from peerd.protocol.text.ring import Plan, Ring

# Another route would put these right, and so hide them.
_MISUNDERSTANDINGS = re.compile("answered a step with|steps are waiting|a step (starts|runs|lacks|does)")


def reckless_plans(seed):
    """In half of the seeds, any plan that the limits allow. None may change an answer."""
    source = random.Random(seed)

    def best(ring, chances, sharers, making=0):
        if not (chances and ring.devices):
            return Plan()
        length, depth = source.randint(1, 1 + limits.GUESSES), source.randint(2, limits.WINDOW_STEPS)
        return Plan(1 + source.random(), length, depth)

    return mock.patch.object(Ring, "best", best) if seed % 2 else contextlib.nullcontext()


def check_steps_were_understood(observer):
    for *_, fields in observer.find("route failed"):
        observer.require(not _MISUNDERSTANDINGS.search(fields["reason"]), fields["reason"])
