"""`swarmctl serve`: checks that a model fits the followers, makes it the default, and sees them arrive."""

import shlex
from collections import Counter
from collections.abc import Callable, Sequence

import trio
from humanfriendly import format_size

from peerd.actors.session.catalogue import Catalogue, OpenModel
from peerd.daemon.admin.commands import Serving
from peerd.daemon.joining import check_room
from peerd.daemon.library import Library
from peerd.engine.choice import EngineOptions, can_quantize, whole_only
from peerd.engine.engines import footprint
from peerd.engine.files.checkpoint import Checkpoint, open_checkpoint
from peerd.protocol import limits, version
from peerd.protocol.doctor.health import taking_sessions
from peerd.protocol.errors import Cancelled, InvalidRequest, NoRoute, SetupError
from peerd.protocol.membership.models import arriving, by_name, choose_model, nearest, seen_from, unfinished
from peerd.protocol.membership.records import DefaultModel, PeerRecord
from peerd.protocol.model import Blocks, ModelInfo
from peerd.protocol.placing import sharing
from peerd.protocol.routes.routing import missing_blocks
from peerd.protocol.routes.waiting import Patience, loading, why_waiting

_LOOK_SECONDS = 0.25
_TELL_SECONDS = 5.0


async def serve_model(library: Library, asked: str, tell: Callable[[str], None]) -> Serving:
    catalogue = library.catalogue
    try:
        model = await _open(library, asked, tell)
        info, live = model.world.model, catalogue.live
        older = [record.label for record in live if record.wire < version.MODELS_WIRE]
        check_room(len({info.manifest.digest, *(record.model for record in live)}), older)
        if _missing(info, live):
            checkpoint = library.checkpoints[info.manifest.digest]
            await library.loader.off_loop(lambda _: _check_fit(checkpoint, live))
    except SetupError as error:
        raise InvalidRequest(str(error)) from None
    model.world.log.info("choosing the swarm's model", model=info.manifest.name)
    back = shlex.join(["swarmctl", "serve", catalogue.served[0].manifest.name])
    await _see_arrive(catalogue, info, catalogue.choose(model), back, tell)
    followers = [record for record in catalogue.live if record.models.follows]
    return Serving(info.manifest.name, [r.peer for r in followers if r.model == info.manifest.digest])


async def _open(library: Library, asked: str, tell: Callable[[str], None]) -> OpenModel:
    models = library.catalogue.models
    manifests = [each.world.model.manifest for each in models.values()]
    if not asked.startswith("/") and nearest(asked, by_name(manifests)):  # a path may hold new files by now
        return models[choose_model(asked, manifests).digest]
    tell(f"Reading {asked}.")
    try:
        checkpoint = await library.loader.off_loop(lambda report: open_checkpoint(asked, progress=report))
    except SetupError:
        if asked in (named := by_name(manifests)):  # a path on another peer's machine
            return models[named[asked].digest]
        raise
    return models.get(checkpoint.info.manifest.digest) or await library.open(checkpoint)


def _missing(model: ModelInfo, live: Sequence[PeerRecord]) -> list[Blocks]:
    holders = taking_sessions(seen_from(model, live))
    return missing_blocks((holder.span.blocks for holder in holders), model.blocks)


def _check_fit(checkpoint: Checkpoint, live: Sequence[PeerRecord]) -> None:
    info = checkpoint.info
    available = [record for record in live if not (record.intent.paused or record.intent.stopping)]
    followers = [record for record in available if record.models.memory]
    memories = [size for record in followers for size in record.models.memory]
    for record in seen_from(info, available):
        if record.intent.offer and not record.models.follows:
            memories += [device.memory for device in record.intent.offer.devices]
    staying = [
        r.label for r in available if r.spans and not r.models.follows and r.model != info.manifest.digest
    ]
    enlist = (
        f" {', '.join(staying)} named a model, and would stay with it; restarted as `peerd --forget` with "
        "its other options, a peer follows."
    ) * bool(staying)
    if not followers:
        raise SetupError(f"no peer that holds blocks follows the swarm, so none would move.{enlist}")
    usual = Counter(record.intent.quantization or "none" for record in followers).most_common(1)[0][0]
    options = EngineOptions(threads=1, quantize=usual if can_quantize(checkpoint) else "none")
    sizes, tokens = footprint(checkpoint, options), sharing.least_tokens(info.context)
    whole = whole_only(checkpoint, options)
    if sharing.split_blocks(sizes, [max(memories)] if whole else memories, tokens) is None:
        lacking = sharing.missing_memory(sizes, [] if whole else memories, tokens)
        raise SetupError(
            f"{info.manifest.name} does not fit the {format_size(sum(memories))} of the peers that would "
            f"hold it, so nothing was changed. Add a peer with {format_size(lacking)}, or take a "
            f"smaller model.{enlist}"
        )


async def _see_arrive(
    catalogue: Catalogue, model: ModelInfo, default: DefaultModel, back: str, tell: Callable[[str], None]
) -> None:
    patience, told, quiet_until = Patience(), "", 0.0
    while True:
        await trio.sleep(_LOOK_SECONDS)
        if catalogue.newest != default:
            raise Cancelled("another `swarmctl serve` has chosen a model meanwhile")
        live, missing = seen_from(model, catalogue.live), _missing(model, catalogue.live)
        coming, claims = arriving(live, default.digest), loading(live, missing, model.blocks)
        busy = unfinished(live, default)
        patience.spend(_LOOK_SECONDS, claims, arriving=bool(coming or busy))
        if not (missing or coming or busy) or patience.exhausted:
            break
        labels = {record.peer: record.label for record in live}
        news = _news(busy, coming) if not claims else why_waiting(missing, claims, label=labels.__getitem__)
        if news != told and trio.current_time() >= quiet_until:
            told, quiet_until = news, trio.current_time() + _TELL_SECONDS
            tell(f"{news}.")
    problems = [f"{r.label} could not follow: {r.models.problem}" for r in live if r.models.problem]
    if missing:
        raise NoRoute(
            " ".join([f"{model.manifest.name} is the default, but {why_waiting(missing, {})}.", *problems])
            + f" Add a peer, or go back with `{back}`."
        )
    for problem in problems:
        tell(problem)


def _news(busy: Sequence[PeerRecord], coming: Sequence[PeerRecord]) -> str:
    if running := [record.label for record in busy if record.sessions]:
        return f"Waiting up to {limits.FINISH_SECONDS:g} s for the requests at {', '.join(running)}"
    return f"Moving {', '.join(record.label for record in coming) or 'the entries'}"
