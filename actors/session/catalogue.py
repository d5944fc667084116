"""The swarm's models as this peer has opened them, so that it can be an entry for each."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple

import msgspec
import trio

from peerd.actors.session.entry import EntrySettings
from peerd.actors.world import World
from peerd.protocol import limits, version
from peerd.protocol.errors import SetupError, SwarmError, Unreachable
from peerd.protocol.membership.models import newest_default, served, short_digest
from peerd.protocol.membership.records import DefaultModel, ModelsState, PeerRecord
from peerd.protocol.model import Manifest, ModelInfo
from peerd.protocol.wire.links import Mailbox, ask
from peerd.protocol.wire.messages import DHT_SERVICE, GetSwarm, ModelsReport, SwarmInfo, View, Watch

_FIRST_RETRY_SECONDS = 1.0
_LAST_RETRY_SECONDS = 60.0


class OpenModel(NamedTuple):
    world: World
    settings: EntrySettings


# Gets a model's small files and loads its tokenizer. Raises `SetupError`.
Opener = Callable[[Manifest], Awaitable[OpenModel]]


class Catalogue:
    """It takes a new default only once that model is open, so no request ever waits for a tokenizer."""

    def __init__(
        self,
        own: OpenModel,
        opener: Opener,
        default: DefaultModel,
        manifests: Iterable[Manifest] = (),
        *,
        follows: bool = False,
    ) -> None:
        """`default` and `manifests` are what the peer was told on joining, or remembers."""
        self.own = own.world.model.manifest.digest  # whose blocks this peer holds
        self.models = {self.own: own}  # replaced at each change, since other threads read it
        self.state = ModelsState(follows=follows)
        self.newest = default
        self.live: list[PeerRecord] = []
        self._world = own.world
        self._opener = opener
        self._manifests = {manifest.digest: manifest for manifest in manifests}
        self._has_met = False
        self._opening: set[str] = set()
        self._failed: set[str] = set()
        self._mailbox = Mailbox()
        self._dht = own.world.link_to_dht(self._mailbox)
        self._changed = trio.lowlevel.ParkingLot()

    @property
    def default(self) -> str:
        return self.state.default.digest if self.state.default else self.own

    def require_default(self) -> str:
        if self.state.stuck:
            raise Unreachable("this peer cannot open the swarm's default model; see its log, or name a model")
        return self.default

    @property
    def served(self) -> list[ModelInfo]:
        default = self.default  # read first, since a model is opened before it is the default
        return served({digest: each.world.model for digest, each in self.models.items()}, self.live, default)

    @property
    def manifests(self) -> list[Manifest]:
        """Those to remember, so that a swarm can restart in any order."""
        known = self._manifests | {digest: each.world.model.manifest for digest, each in self.models.items()}
        return [known[digest] for digest in sorted(self._wanted & known.keys())]

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        async with trio.open_nursery() as self._nursery:
            self._follow_change()
            self._dht.send(Watch())
            task_status.started()
            while isinstance(view := (await self._mailbox.receive())[1], View):
                self.live = view.live
                self._follow_change()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.park()

    async def until_open(self) -> None:
        """Until each of the swarm's models is open here, or has failed to open once.

        For a peer that has met the others, since only they may have the files.
        """
        self._has_met = True
        self.live = (await ask(self._world.network, self._world.contact, DHT_SERVICE, Watch(), View)).live
        self._follow_change()
        await self.until(lambda: self._opening <= self._failed)

    async def until_known(self) -> None:
        """Until every entry takes requests for this peer's model, unless that takes too long."""
        short = short_digest(self.own)

        def is_known() -> bool:
            entries = (r for r in self.live if r.sessions is not None and r.wire >= version.MODELS_WIRE)
            return all(record.model == self.own or short in record.models.open for record in entries)

        with trio.move_on_after(limits.OPENING_SECONDS):
            await self.until(is_known)

    def choose(self, model: OpenModel) -> DefaultModel:
        """Makes it the default of the whole swarm."""
        self.newest = DefaultModel(max(self.newest.serial, 0) + 1, model.world.model.manifest.digest)
        self._add(model)
        return self.newest

    def report(self, *, own: str | None = None, **changes: Any) -> None:
        state = msgspec.structs.replace(self.state, open=tuple(map(short_digest, self.models)), **changes)
        if state != self.state or own:
            self.own, self.state = own or self.own, state
            self._dht.send(ModelsReport(self.own, [each.world.model for each in self.models.values()], state))
        self._changed.unpark_all()

    @property
    def _wanted(self) -> set[str]:
        digests = [self.own, self.default, self.newest.digest, *sorted(record.model for record in self.live)]
        return set(list(dict.fromkeys(digests))[: limits.MODELS])

    def _follow_change(self) -> None:
        self.newest = max(self.newest, newest_default(self.live) or self.newest)
        for digest in self._wanted - self.models.keys() - self._opening if self._has_met else ():
            self._opening.add(digest)
            self._nursery.start_soon(self._keep_opening, digest)
        if self.newest == self.state.default or self.newest.digest not in self.models:
            self.report(stuck=self.newest.digest in self._failed - self.models.keys())
            return
        moving = self.state.follows and (self.state.moving or self.newest.digest != self.own)
        self.report(default=self.newest, finishing=self.state.default is not None, moving=moving, stuck=False)

    def _add(self, model: OpenModel) -> None:
        models, wanted = self.models | {model.world.model.manifest.digest: model}, self._wanted
        unwanted = [digest for digest in models if digest not in wanted]
        dropped = unwanted[: max(0, len(models) - limits.MODELS)]
        self.models = {digest: each for digest, each in models.items() if digest not in dropped}
        self._follow_change()

    async def _keep_opening(self, digest: str) -> None:
        pause = _FIRST_RETRY_SECONDS
        while digest in self._wanted and digest not in self.models:
            try:
                self._add(await self._opener(self._manifests.get(digest) or await self._ask_manifest(digest)))
            except (SetupError, SwarmError) as error:
                if digest not in self._failed:
                    self._world.log.warning(
                        "cannot take requests for one of the swarm's models yet",
                        model=short_digest(digest),
                        reason=str(error),
                    )
                self._failed.add(digest)
                self._follow_change()
                await trio.sleep(self._world.jitter(pause))
                pause = min(2 * pause, _LAST_RETRY_SECONDS)
        self._opening.remove(digest)
        self._failed.discard(digest)
        self._changed.unpark_all()

    async def _ask_manifest(self, digest: str) -> Manifest:
        knowing = [r for r in self.live if r.model == digest or short_digest(digest) in r.models.open]
        if knowing:
            contact = self._world.random.choice(knowing).contact
            with trio.move_on_after(limits.OPENING_SECONDS):
                swarm = await ask(self._world.network, contact, DHT_SERVICE, GetSwarm(), SwarmInfo)
                for manifest in swarm.manifests:
                    if manifest.digest == digest:
                        return manifest
        raise Unreachable("no peer describes it")
