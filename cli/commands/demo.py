"""`swarmctl demo`: a swarm of real peers on this machine, one of which dies in the middle of an answer."""

import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import trio

from peerd.cli.scratch import Scratch, scratch_folder
from peerd.cli.showing import Show, Shown, answer, text_display
from peerd.cli.signals import interruptible
from peerd.cli.tables import print_status
from peerd.cli.terminal import Interrupted, note, print_json, progress_bars
from peerd.client import Route, Token, connect
from peerd.daemon.preparing import fetch_model
from peerd.protocol.errors import SetupError
from peerd.protocol.lifetime import ungrouped
from peerd.protocol.membership.invite import parse_invite
from peerd.protocol.membership.naming import label_of
from peerd.protocol.model import Blocks
from peerd.protocol.requests.events import RouteLeg
from peerd.protocol.requests.options import OptionArguments

_PEERS = 3
_KILL_AFTER_TOKENS = 20
_STOP_SECONDS = 5


class _LocalPeers:
    def __init__(self, model: str, folder: Scratch) -> None:
        self._model = model
        self._folder = folder
        self.processes: list[trio.Process] = []
        self.by_id: dict[str, trio.Process] = {}
        self._started = 0

    async def start(self, blocks: Blocks, invite: str | None = None) -> str:
        self._started += 1
        state = self._folder.path / f"peer-{self._started}"
        command = [
            sys.executable,
            "-P",
            "-m",
            "peerd.cli.peerd",
            f"--blocks={blocks}",
            f"--state-dir={state}",
            f"--name={state.name}",
        ]
        command += ["--listen=127.0.0.1:0", "--stop-with-stdin", "--", self._model]
        # The user's own PEERD_* settings are for their real peer. The invite stays out of `ps`.
        variables = {name: value for name, value in os.environ.items() if not name.startswith("PEERD_")}
        variables |= {"PEERD_JOIN": invite} if invite else {}
        log = state.with_suffix(".log")
        with log.open("wb") as stderr, trio.CancelScope(shield=True):
            # In a session of its own, so that Ctrl-C reaches only us. If we are killed, its stdin closes.
            process = await trio.lowlevel.open_process(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env=variables,
                start_new_session=True,
                pass_fds=[self._folder.lease],
            )
            self.processes.append(process)
        assert process.stdout is not None
        line = b""
        while not line.endswith(b"\n"):
            if not (more := await process.stdout.receive_some()):
                last_words = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise SetupError(f"the peer for blocks {blocks} did not start. {last_words}")
            line += more
        own_invite = line.decode().split()[1]
        self.by_id[parse_invite(own_invite).contact.peer] = process
        return own_invite


@asynccontextmanager
async def _local_peers(model: str) -> AsyncIterator[_LocalPeers]:
    with scratch_folder("peerd-demo-") as folder:
        peers = _LocalPeers(model, folder)
        try:
            yield peers
        finally:
            for process in peers.processes:
                process.terminate()
            with trio.CancelScope(shield=True):
                deadline = trio.current_time() + _STOP_SECONDS
                for process in peers.processes:
                    with trio.move_on_at(deadline):
                        await process.wait()
                    process.kill()
                    await process.wait()


class _Saboteur:
    """Passes events on, and kills the holder of some blocks once the answer is under way."""

    def __init__(self, peers: _LocalPeers, blocks: Blocks | None, show: Show) -> None:
        self._peers = peers
        self._blocks = blocks
        self._show = show
        self._routes: list[Route] = []
        self._times: list[float] = []
        self._victim: RouteLeg | None = None

    def __call__(self, event: Shown) -> None:
        self._show(event)
        if isinstance(event, Route):
            self._routes.append(event)
        elif isinstance(event, Token):
            self._times.append(time.monotonic())
            if len(self._times) == _KILL_AFTER_TOKENS and self._blocks:
                self._victim = self._holder(self._routes[-1])
                self._peers.by_id[self._victim.peer].kill()

    def _holder(self, route: Route) -> RouteLeg:
        assert self._blocks is not None
        return next(leg for leg in route.legs if leg.start <= self._blocks.start < leg.end)

    def summary(self) -> str:
        gaps = sorted(later - earlier for earlier, later in itertools.pairwise(self._times))
        if not gaps:
            return f"{len(self._times)} tokens."
        text = f"{len(self._times)} tokens, at {1 / statistics.median(gaps):.0f} a second (median)."
        if self._victim and (heir := self._holder(self._routes[-1])).peer != self._victim.peer:
            lost, spare = (label_of(leg.peer, leg.name) for leg in (self._victim, heir))
            text += (
                f"\nAfter token {_KILL_AFTER_TOKENS}, {lost} was killed. The spare "
                f"{spare} took over blocks {self._blocks}; the longest pause was {gaps[-1]:.2f} s."
            )
        return text


async def _start_swarm(peers: _LocalPeers, spans: list[Blocks]) -> str:
    started = time.monotonic()
    note(f"Starting {len(spans)} peers, for blocks {', '.join(map(str, spans))}.")
    invite = await peers.start(spans[0])
    with ungrouped():
        async with trio.open_nursery() as nursery:
            for span in spans[1:]:
                nursery.start_soon(peers.start, span, invite)
    note(f"Ready in {time.monotonic() - started:.1f} s.\n")
    return invite


async def _ask(
    peers: _LocalPeers,
    invite: str,
    prompt: str,
    options: OptionArguments,
    doomed: Blocks | None,
    as_json: bool,
) -> None:
    async with connect(invite) as swarm:
        request = partial(swarm.generate, messages=[{"role": "user", "content": prompt}], **options)
        if as_json:
            print_json(await answer(request, _Saboteur(peers, doomed, print_json)))
            return
        print_status(await swarm.status())
        note(f"\n> {prompt}")
        with text_display() as display:
            await answer(request, saboteur := _Saboteur(peers, doomed, display))
        note(f"\n{saboteur.summary()}")


def demo(model: str, prompt: str, options: OptionArguments, *, kill: bool, as_json: bool) -> None:
    with progress_bars() as progress:
        total = fetch_model(model, progress)
    count = min(_PEERS, total)
    spans = [Blocks(total * index // count, total * (index + 1) // count) for index in range(count)]
    doomed = spans[count // 2] if kill else None

    async def run() -> None:
        with interruptible() as scope:
            async with _local_peers(model) as peers:
                invite = await _start_swarm(peers, [*spans, doomed] if doomed else spans)
                await _ask(peers, invite, prompt, options, doomed, as_json)
        if scope.cancelled_caught:
            raise Interrupted

    trio.run(run)
