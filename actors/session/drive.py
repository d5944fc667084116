"""Sends a session's new tokens round one route."""

import itertools
from collections.abc import Callable

import trio

from peerd.actors.session.answer import Answer
from peerd.actors.session.guessing import Guesser
from peerd.actors.session.route import CurrentRoute
from peerd.protocol import limits
from peerd.protocol.requests.events import Token
from peerd.protocol.span.ledger import common_prefix
from peerd.protocol.wire.messages import StepDone


async def decode(
    route: CurrentRoute,
    answer: Answer,
    done: StepDone,
    room: int,
    guesser: Guesser | None,
    emit: Callable[[Token], None],
) -> None:
    """Returns when the answer is finished, or has filled its reservation.

    A guess counts only if it is what the last leg sampled before it, so guessing never changes the answer.
    """
    tokens, sampled = answer.tokens, done.sampled
    while sampled:
        scores = iter(done.scores)
        for token in sampled:
            emit(answer.add(token, next(scores, None)))
            if answer.finish or len(tokens) >= room:
                return
        most = min(limits.GUESSES, min(room, answer.limit) - len(tokens) - 1)
        proposed = await guesser.propose(most, route.sharers) if guesser else []
        guesses = list(itertools.takewhile(route.vocabulary.__contains__, proposed))
        started = trio.current_time()
        route.feed(len(tokens) - 1, [tokens[-1], *guesses], 1 + len(guesses))
        if guesser:
            await guesser.catch_up()
        done = await route.acknowledged(len(tokens) + len(guesses), 1 + len(guesses))
        accepted = common_prefix(guesses, done.sampled)
        if guesser:
            guesser.learn(len(guesses), accepted, trio.current_time() - started)
        answer.count_guesses(len(guesses), accepted)
        sampled = done.sampled[: accepted + 1]
