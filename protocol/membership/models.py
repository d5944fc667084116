"""Several models in one swarm: their names, which is the default, and who is on the way to it."""

from collections.abc import Iterable, Mapping, Sequence

import msgspec

from peerd.protocol import version
from peerd.protocol.errors import InvalidRequest
from peerd.protocol.membership.records import DefaultModel, Intent, PeerRecord, misfit
from peerd.protocol.model import Manifest, ModelInfo

_SHORT_DIGEST = 12


def short_digest(digest: str) -> str:
    return digest[:_SHORT_DIGEST]


def spellings(name: str) -> set[str]:
    """With or without its owner or folder, its source, and its quantisation or tag; all in lower case."""
    whole = name.casefold().rstrip("/")
    names = {whole, whole.removeprefix("ollama:").removeprefix("hf.co/")}
    names |= {each.rpartition("/")[2] for each in names}
    names |= {each.removesuffix(".gguf") for each in names}
    return names | {each.rpartition(":")[0] for each in names if not each.startswith("ollama:")} - {""}


def nearest(asked: str, names: Iterable[str]) -> list[str]:
    """The same name wins over one in another case, and that over a short form. Ollama's clients add a tag."""
    listed, folded = list(names), asked.casefold()
    wanted = {folded, folded.removesuffix(":latest")}
    return (
        [name for name in listed if name == asked]
        or [name for name in listed if name.casefold() in wanted]
        or [name for name in listed if spellings(name) & wanted]
    )


def ambiguity(asked: str, names: Sequence[str]) -> str:
    return f"{asked!r} could mean {' or '.join(map(repr, names))}; give the whole name"


def by_name(manifests: Iterable[Manifest]) -> dict[str, Manifest]:
    """Different files under one name are told apart by their digests."""
    listed = list(manifests)
    names = [manifest.name for manifest in listed]
    return {
        each.name if names.count(each.name) == 1 else f"{each.name}#{short_digest(each.digest)}": each
        for each in listed
    }


def choose_model(asked: object, manifests: Iterable[Manifest]) -> Manifest:
    if not isinstance(asked, str):
        raise InvalidRequest(f"model must be a name, not {type(asked).__name__}")
    named = by_name(manifests)
    digests = (name for name, each in named.items() if asked in (each.digest, short_digest(each.digest)))
    found = nearest(asked, named) or list(digests)
    if len(found) == 1:
        return named[found[0]]
    served = ", ".join(map(repr, named))
    raise InvalidRequest(
        ambiguity(asked, found) if found else f"there is no model {asked[:200]!r}; this swarm serves {served}"
    )


def served(known: Mapping[str, ModelInfo], live: Sequence[PeerRecord], default: str) -> list[ModelInfo]:
    """The default comes first."""
    others = ({record.model for record in live} & known.keys()) - {default}
    return [known[default], *(known[d] for d in sorted(others, key=lambda d: (known[d].manifest.name, d)))]


def seen_from(model: ModelInfo, live: Sequence[PeerRecord]) -> list[PeerRecord]:
    """To one model's routing and placement, the peers of the others are only entries."""
    digest = model.manifest.digest
    return [
        record
        if record.model == digest and not misfit(record, model.blocks)  # it may have come before the model
        else msgspec.structs.replace(record, spans=(), intent=Intent(stopping=record.intent.stopping))
        for record in live
    ]


def newest_default(live: Sequence[PeerRecord]) -> DefaultModel | None:
    return max((record.models.default for record in live if record.models.default), default=None)


def arriving(live: Sequence[PeerRecord], digest: str) -> list[PeerRecord]:
    """The followers that have yet to hold blocks of that model, if it is the default."""
    default = newest_default(live)
    if default is None or default.digest != digest or not default.serial:
        return []
    return [
        record
        for record in live
        if record.models.follows and not (record.intent.stopping or record.models.stuck)
        if record.models.default != default or record.models.moving
    ]


def unfinished(live: Sequence[PeerRecord], default: DefaultModel) -> list[PeerRecord]:
    """The entries that may still run a request that began before `default` was chosen."""
    return [
        record
        for record in live
        if record.sessions is not None and record.wire >= version.MODELS_WIRE and not record.models.stuck
        if record.models.default != default or record.models.finishing
    ]
