"""Sends a session's new tokens round one route."""

from collections.abc import Callable

from peerd.actors.session.answer import Answer
from peerd.actors.session.flights import Flights
from peerd.actors.session.guessing import Guesser
from peerd.actors.session.route import CurrentRoute
from peerd.protocol.requests.events import Token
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
    flights = Flights(route, tokens)
    while sampled:
        scores = iter(done.scores)
        for token in sampled:
            emit(answer.add(token, next(scores, None)))
            if answer.finish or len(tokens) >= room:
                return
        if guesser:
            before = guesser.sent
            flight, done, accepted = await guesser.take_turn(flights, min(room, answer.limit))
            answer.count_guesses(guesser.sent - before, accepted, ahead=flight.ahead)
        else:
            flights.send([])
            _, done, accepted = await flights.land()
        sampled = done.sampled[: accepted + 1]
