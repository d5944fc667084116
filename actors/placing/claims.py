"""Tells the swarm what this peer intends, and agrees with the others on who moves."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import msgspec
import trio

from peerd.actors.world import World
from peerd.protocol.doctor.health import taking_sessions
from peerd.protocol.engine import OnProgress
from peerd.protocol.lifetime import running
from peerd.protocol.membership.models import seen_from
from peerd.protocol.membership.records import Claim, Intent, PeerRecord
from peerd.protocol.model import Blocks, ModelInfo
from peerd.protocol.placing.moves import Move, next_move
from peerd.protocol.routes.routing import missing_blocks
from peerd.protocol.wire.links import Mailbox, ask
from peerd.protocol.wire.messages import DHT_SERVICE, Announce, Confirmed, View, Watch

# How long a move must have been wanted. A request that meets a gap waits only a few seconds for a claim.
_GAP_SECONDS = 1.0
_OTHER_SECONDS = 20.0
_RIVAL_SECONDS = 5.0
_JOINING_ROUNDS = 8
_PROGRESS_SECONDS = 1.0
_STAGE_CHARACTERS = 200


class Claims:
    def __init__(self, world: World) -> None:
        self.intent = Intent()
        self.live: list[PeerRecord] = []
        self._world = world
        self._model = world.model
        self._mailbox = Mailbox()
        self._dht = world.link_to_dht(self._mailbox)
        self._changed = trio.lowlevel.ParkingLot()
        self._still_until = -math.inf

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        self._dht.send(Watch())
        task_status.started()
        while isinstance(view := (await self._mailbox.receive())[1], View):
            self.live = seen_from(self._model, view.live)
            self._changed.unpark_all()

    def state(self, **changes: Any) -> None:
        if (intent := msgspec.structs.replace(self.intent, **changes)) != self.intent:
            self.intent = intent
            self._dht.send(intent)

    def turn_to(self, model: ModelInfo) -> None:
        """For a peer that holds nothing any more."""
        self._model, self._still_until = model, -math.inf
        self.live = seen_from(model, self.live)
        self.state(offer=None, claim=None)

    async def announce(self) -> None:
        """Afterwards every peer within reach knows this one's intent, and `live` has theirs."""
        await ask(self._world.network, self._world.contact, DHT_SERVICE, Announce(), Confirmed)
        await self._look()

    def hold_still(self, seconds: float) -> None:
        self._still_until = trio.current_time() + seconds

    async def has_legs(self) -> bool:
        await self._look()
        return any(load.legs for load in self._own.spans)

    def held_alone(self) -> list[Blocks]:
        """This peer's blocks that no other could take over."""
        total = self._model.blocks
        not_ours = missing_blocks((load.span.blocks for load in self._own.spans), total)
        return missing_blocks([*not_ours, *self._held_by_others], total)

    async def first_move(self) -> Move | None:
        """Claims blocks for a peer that holds none. If it keeps meeting rivals, a later move mends that."""
        await self.announce()
        move = self._best()
        for _ in range(_JOINING_ROUNDS):
            if move is None:
                break
            self.state(claim=Claim(move.blocks))
            await self.announce()
            move, claimed = self._best(), move
            if move == claimed:
                break
        return move

    async def next_move(self) -> Move:
        """Waits until a move has been wanted for a while, and nobody can be leaving on the strength of us."""
        while True:
            move = await self._lasting_wish()
            self.state(claim=Claim(move.blocks))
            await self.announce()
            if await self._outlast_rivals() and self._stands(move):
                self.state(claim=Claim(move.blocks, "Handing its sessions over"))
                return move
            self.state(claim=None)

    async def may_unload(self, move: Move) -> bool:
        """The last look before unloading: the peers that were to cover these blocks may have gone since."""
        await self.announce()
        held = [*(load.span.blocks for load in self._own.spans), *self._held_by_others]
        mending = move.reason == "gap" and bool(missing_blocks(held, self._model.blocks))
        return mending or not self.held_alone()

    @asynccontextmanager
    async def loading(self, blocks: Blocks) -> AsyncIterator[OnProgress]:
        latest = Claim(blocks, "Loading")

        def note(label: str, done: int, total: int) -> None:
            nonlocal latest
            latest = Claim(blocks, label[:_STAGE_CHARACTERS], done, total)

        async def publish(task_status: trio.TaskStatus[None]) -> None:
            task_status.started()
            while True:
                self.state(claim=latest)
                await trio.sleep(_PROGRESS_SECONDS)

        async with running(publish):
            yield note

    @property
    def _own(self) -> PeerRecord:
        return next(record for record in self.live if record.peer == self._world.contact.peer)

    @property
    def _held_by_others(self) -> list[Blocks]:
        own = self._world.contact.peer
        return [holder.span.blocks for holder in taking_sessions(self.live) if holder.peer != own]

    async def _look(self) -> None:
        view = await ask(self._world.network, self._world.contact, DHT_SERVICE, Watch(), View)
        self.live = seen_from(self._model, view.live)

    def _best(self) -> Move | None:
        return next_move(self.live, self._world.contact.peer, self._model.blocks)

    def _stands(self, move: Move) -> bool:
        best = self._best()
        return best is not None and best.blocks == move.blocks

    async def _lasting_wish(self) -> Move:
        if (offer := self.intent.offer) and self._still_until > trio.current_time():
            self.state(offer=msgspec.structs.replace(offer, movable=False))  # or others would count on us
            await trio.sleep_until(self._still_until)
            self.state(offer=offer)
        while True:
            while (move := self._best()) is None:
                await self._changed.park()
            seconds = _GAP_SECONDS if move.reason == "gap" else _OTHER_SECONDS
            with trio.move_on_after(self._world.jitter(seconds)):
                while self._best() == move:
                    await self._changed.park()
                continue
            return move

    async def _outlast_rivals(self) -> bool:
        """Of the peers that claim at once, the lowest id decides first, and the others withdraw.

        Of two such peers at least one sees the other, so no two decide without knowing of each other.
        """
        own = self._world.contact.peer
        with trio.move_on_after(_RIVAL_SECONDS):
            while rivals := [r.peer for r in self.live if r.peer != own and _is_undecided(r)]:
                if min(rivals) < own:
                    return False
                await self._changed.park()
            return True
        return False


def _is_undecided(record: PeerRecord) -> bool:
    return record.intent.claim is not None and not record.intent.claim.stage
