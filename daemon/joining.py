"""Which swarm a starting peer belongs to, and which of its models it holds."""

import secrets
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from peerd.daemon.preparing import Loader
from peerd.daemon.settings.peer_settings import Settings
from peerd.daemon.state.folder import Membership, StateFolder
from peerd.engine.files.checkpoint import Checkpoint
from peerd.protocol import limits, version
from peerd.protocol.errors import OtherModel, SetupError, SwarmError
from peerd.protocol.membership.contact import Address, Contact
from peerd.protocol.membership.invite import Invite, contacts_in, explain_unreachable
from peerd.protocol.membership.models import nearest
from peerd.protocol.membership.records import DefaultModel
from peerd.protocol.model import Manifest
from peerd.protocol.wire.dialling import ask_for_swarm
from peerd.protocol.wire.keyring import Keyring
from peerd.protocol.wire.links import Network, ask
from peerd.protocol.wire.messages import DHT_SERVICE, GetStatus, StatusReport, SwarmInfo


def choose_swarm(settings: Settings, folder: StateFolder) -> tuple[Keyring, Membership | None]:
    """The swarm's key, and what the folder remembers of that swarm. An earlier invite undoes no removal."""
    remembered = None if settings.new_swarm else folder.state.swarm
    if remembered and (not settings.join or settings.join[0].key in remembered.keys.known):
        return Keyring(remembered.key, remembered.history), remembered
    return Keyring(settings.join[0].key if settings.join else secrets.token_bytes(32)), None


def refuse_own_address(invites: Sequence[Invite], own: Sequence[Address]) -> None:
    """A loopback invite from another machine often names the very port that this peer has just taken."""
    if invites and all(set(contact.addresses) <= set(own) for contact in contacts_in(invites)):
        raise SetupError(explain_unreachable(invites[0], f"nothing listens at {own[0]}"))


async def enter_swarm(
    loader: Loader,
    network: Network,
    folder: StateFolder,
    key: bytes,
    remembered: Membership | None,
    seeds: Sequence[Contact],
) -> tuple[Membership, Checkpoint]:
    """A returning peer needs nobody to answer, so that a whole swarm can restart in any order."""
    if remembered is None and not loader.settings.join:
        checkpoint = await loader.checkpoint(None)
        return Membership(key, checkpoint.info.manifest), checkpoint
    if (swarm := remembered) is None:
        told = await _ask_swarm(network, loader.settings.join)
        loader.members.meet(told.entries)
        swarm = Membership(key, told.manifest, tuple(seeds), default=told.default, others=tuple(told.others))
    try:
        try:
            checkpoint = await _open_model(loader, [swarm.manifest, *swarm.others])
        except SetupError:
            if remembered is None or (updated := await _with_news(network, remembered, seeds)) is None:
                raise
            swarm, checkpoint = updated, await _open_model(loader, [updated.manifest, *updated.others])
    except OtherModel as error:
        raise SetupError(f"{error} {_ways_out(loader.settings, folder if remembered else None)}") from None
    own, known = checkpoint.info.manifest, [swarm.manifest, *swarm.others]
    if all(each.digest != own.digest for each in known):
        await _check_room(network, seeds)
    return msgspec.structs.replace(
        swarm,
        manifest=next((each for each in known if each.digest == own.digest), own),
        default=swarm.default or DefaultModel(0, swarm.manifest.digest),
        others=tuple(each for each in known if each.digest != own.digest),
    ), checkpoint


def check_room(models: int, older: Sequence[str]) -> None:
    """For a swarm that is to serve so many models, and has `older` peers with those labels."""
    if models > limits.MODELS:
        raise SetupError(f"a swarm serves up to {limits.MODELS} models. Stop the peers of one first.")
    if models > 1 and older:
        raise SetupError(
            f"{', '.join(older)} can be in a swarm of only one model. Upgrade peerd there first."
        )


async def _with_news(network: Network, swarm: Membership, seeds: Sequence[Contact]) -> Membership | None:
    """None unless the swarm's models have changed while this peer was away."""
    if not (others := [seed for seed in seeds if seed.peer != network.peer]):
        return None
    try:
        told = await ask_for_swarm(network, others)
    except SwarmError:
        return None
    if [each.digest for each in told.manifests] == [each.digest for each in (swarm.manifest, *swarm.others)]:
        return None
    default = max(told.default, swarm.default or told.default)
    return msgspec.structs.replace(swarm, manifest=told.manifest, default=default, others=tuple(told.others))


async def _check_room(network: Network, seeds: Sequence[Contact]) -> None:
    """Asked before this peer announces a model that older peers would take for a fault."""
    for seed in seeds:
        with suppress(SwarmError):
            status = (await ask(network, seed, DHT_SERVICE, GetStatus(), StatusReport)).status
            older = [peer.label for peer in status.peers if peer.wire < version.MODELS_WIRE]
            return check_room(len(status.models) + 1, older)


async def _open_model(loader: Loader, known: Sequence[Manifest]) -> Checkpoint:
    settings = loader.settings
    if not settings.model:
        checkpoint = await loader.checkpoint_of(known[0])
        loader.check_blocks(checkpoint)
        return checkpoint
    likeliest = sorted(known, key=lambda manifest: not nearest(settings.model, [manifest.name]))
    refusals = []
    for manifest in likeliest:
        try:
            return await loader.checkpoint(manifest)
        except OtherModel as error:
            refusals.append(error)
    if settings.new_model:
        return await loader.checkpoint(None)
    raise refusals[0]


def _ways_out(settings: Settings, remembering: StateFolder | None) -> str:
    if not settings.model:
        return "Other files have that name here. Restore them, or name an exact copy of the swarm's."
    ways = "Join without a model to get the swarm's, or add --new-model to serve this one beside it."
    if remembering is None or settings.join:
        return ways
    return (
        f"The state folder {remembering.path} remembers that swarm. Start without a model to return to it, "
        "add --new-model to serve this one beside the swarm's, or add --new-swarm to start another."
    )


async def _ask_swarm(network: Network, invites: Sequence[Invite]) -> SwarmInfo:
    try:
        return await ask_for_swarm(network, contacts_in(invites))
    except SwarmError as error:
        raise SetupError(explain_unreachable(invites[0], error.message)) from None
