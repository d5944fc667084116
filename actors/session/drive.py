"""Sends a session's tokens round one route: first those that the legs lack, then the new ones."""

import itertools
from collections.abc import Callable

import trio

from peerd.actors.session.answer import Answer
from peerd.actors.session.guessing import Guesser
from peerd.actors.session.prompt_scores import PromptScorer
from peerd.actors.session.route import CurrentRoute
from peerd.protocol import limits
from peerd.protocol.requests.events import Token
from peerd.protocol.span.ledger import common_prefix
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
