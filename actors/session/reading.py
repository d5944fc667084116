"""Sends the tokens that a route's legs lack, in steps that keep all its machines busy."""

from collections.abc import Callable, Iterator

import trio

from peerd.actors.session.prompt_scores import PromptScorer
from peerd.actors.session.route import CurrentRoute
from peerd.protocol import limits
from peerd.protocol.routes.pipeline import Pipeline
from peerd.protocol.wire.flow import is_short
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
    total, started = len(tokens), trio.current_time()
    scored = scorer.position if scorer else total
    position = max(0, min(route.known, total - 1, scored))
    known = {}
    ends: Iterator[int] = iter(range(position + limits.STEP_TOKENS, total, limits.STEP_TOKENS))
    if route.sharers == 1 and not is_short(total - position):  # company would fill the gaps anyway
        known = {hop: min(leg.cached, scored) for hop, leg in zip(route.hops, route.describe(), strict=True)}
        ends = Pipeline(route.hops, known, total, route.forecaster.reading(started, opened=True)).step_ends()
    end, window, done = next(ends, total), route.window, StepDone(total)
    undisturbed = not scorer
    while position < total or window.ends:
        if position < total and await route.make_way(end):
            route.feed(position, tokens[position:end], samples if end == total else 0)
            position, end = end, next(ends, total)
        else:
            done = await route.acknowledged(window.ends[0], samples if window.ends[0] == total else 0)
            if scorer and not scorer.add(done.end, done.prompt_scores):
                raise route.blame(-1, "it answered a step with the wrong scores")
            undisturbed = undisturbed and route.sharers == 1
            reached(window.leave())
    if known and undisturbed:
        route.forecaster.note_reading(known, total, started, trio.current_time())
    return done
