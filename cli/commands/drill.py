"""`swarmctl drill`: runs one seeded request undisturbed, and again with each of its legs cut."""

import statistics
import time
from itertools import pairwise

from humanfriendly.text import pluralize
from rich.text import Text

from peerd.cli.terminal import console, harmless, note, print_json
from peerd.client import Route, Swarm, SwarmError, Token
from peerd.protocol.doctor.findings import named
from peerd.protocol.doctor.rehearsal import Drill, Rehearsal, RehearsedFailure, Run, judge
from peerd.protocol.doctor.status import Status
from peerd.protocol.errors import NoRoute, error_for

_PROMPT = [10, 11, 12, 13]  # ids, so that its length is known whatever the tokenizer
_TOKENS = 16


async def drill(swarm: Swarm, seed: int, timeout: float, *, as_json: bool) -> bool:
    """Returns whether the swarm kept its promise at every leg."""
    status = await swarm.status()
    tokens = min(_TOKENS, status.usable_context - len(_PROMPT)) if status.ready else _TOKENS
    if tokens < 2:
        raise NoRoute(f"a drill needs room for {len(_PROMPT) + 2} tokens; see `swarmctl doctor`")

    async def run(cut: RehearsedFailure | None) -> Run:
        result = Run([], [], [])
        request = swarm.rehearse(
            _PROMPT,
            cut,
            on_waiting=lambda waiting: note(f"Waiting: {waiting.reason}"),
            max_new_tokens=tokens,
            seed=seed,
            temperature=1,  # a greedy choice would hide small differences
            top_k=0,
            top_p=1,
            ignore_eos=True,
            speculate=False,
            timeout=timeout,
        )
        try:
            async with request as stream:
                async for event in stream.events():
                    if isinstance(event, Route):
                        result.routes.append((len(result.tokens), event.legs))
                    elif isinstance(event, Token):
                        result.tokens.append(event.id)
                        result.times.append(time.monotonic())
        except SwarmError as error:
            if cut is None:
                code = NoRoute.code if error.callers_fault else error.code  # the request is not the user's
                raise error_for(code, f"the undisturbed request failed: {error.message}") from None
            return result._replace(error=error.message)
        return result

    calm = await run(None)
    status = await swarm.status()  # the request may have waited for a peer to load
    pace = statistics.median(later - earlier for earlier, later in pairwise(calm.times))
    if not as_json:
        legs = pluralize(len(calm.routes[0][1]), "leg")
        console().print(f"Undisturbed: {tokens} tokens over {legs}, {pace * 1000:.1f} ms each (seed {seed}).")
    rehearsals: list[Rehearsal] = []
    while (block := rehearsals[-1].end if rehearsals else 0) < status.blocks:
        cut = RehearsedFailure(block, after=tokens // 2)
        rehearsals.append(judge(calm, await run(cut), cut, status))
        if not as_json:
            _print_rehearsal(rehearsals[-1], status)
    short = sum(rehearsal.shortfall is not None for rehearsal in rehearsals)
    if as_json:
        print_json(
            Drill(not short, seed, tokens, pace, rehearsals, {peer.id: peer.name for peer in status.peers})
        )
    elif short:
        console().print(
            f"The swarm falls short at {short} of {pluralize(len(rehearsals), 'leg')}.", style="bold red"
        )
    else:
        console().print("The request outlived the loss of each leg.", style="bold green")
    return not short


def _print_rehearsal(leg: Rehearsal, status: Status) -> None:
    parts = [f"{named(status, leg.taken_over_by)} took over"] if leg.taken_over_by else []
    if leg.pause_seconds is not None:
        tokens = (
            "same tokens" if leg.matched else f"other tokens{'' if leg.match_owed else ' (no match is owed)'}"
        )
        parts += [f"paused {leg.pause_seconds * 1000:,.0f} ms", tokens]
    outcome = ", ".join(parts) or "no pause measured"
    line = f"Cut {leg.start}:{leg.end} on {status.label(leg.peer)}: {outcome}."
    console().print(harmless(line), soft_wrap=True)
    if leg.shortfall:
        console().print(Text(f"  But {harmless(leg.shortfall)}", "red"), soft_wrap=True)
