"""Sends a session's tokens round one route: first those that the legs lack, then the new ones."""

from collections.abc import Callable

from peerd.actors.session.answer import Answer
from peerd.actors.session.flights import Flights
from peerd.actors.session.guessing import Guesser
from peerd.actors.session.prompt_scores import PromptScorer
from peerd.actors.session.route import CurrentRoute
from peerd.protocol import limits
from peerd.protocol.requests.events import Token
from peerd.protocol.wire.messages import StepDone


async def read_tokens(
    route: CurrentRoute,
    tokens: list[int],
    samples: int,
    reached: Callable[[int], None],
    scorer: PromptScorer | None = None,
) -> StepDone:
    """Sends what any leg lacks, and always the last token, in a window of steps. Returns what was sampled.

    What is to be scored is sent too. Legs that hold it compute no block again.
    """
    total = len(tokens)
    position = max(0, min(route.known, total - 1, scorer.position if scorer else total))
    window = route.window
    done = StepDone(total)
    while position < total or window.ends:
        end = min(position + limits.STEP_TOKENS, total)
        if position < total and await route.make_way(end):
            route.feed(position, tokens[position:end], samples if end == total else 0)
            position = end
        else:
            done = await route.acknowledged(window.ends[0], samples if window.ends[0] == total else 0)
            if scorer and not scorer.add(done.end, done.prompt_scores):
                raise route.blame(-1, "it answered a step with the wrong scores")
            reached(window.leave())
    return done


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
