"""`swarmctl models`, `pull` and `rm`, which need no running peer."""

import os
from collections.abc import Sequence
from datetime import UTC, datetime

import msgspec

from peerd.engine.files.disk.freeing import delete, total_size, unused
from peerd.engine.files.disk.inventory import StoredModel, stored_models
from peerd.engine.files.disk.records import model_key
from peerd.engine.files.disk.tenancy import keys_in_use, tenancy
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import InvalidRequest

_ID_CHARACTERS = 12
_LEAST_ID_CHARACTERS = 4


class ModelOnDisk(msgspec.Struct, frozen=True):
    name: str
    id: str
    bytes: int  # that peerd stored
    other_bytes: int  # of its weight files that others put here
    last_used: datetime
    in_use: bool


class Listing(msgspec.Struct, frozen=True):
    models: list[ModelOnDisk]  # the most recently used first
    total_bytes: int


class Removal(msgspec.Struct, frozen=True):
    removed: str
    freed_bytes: int
    kept_bytes: int  # that a running peer needs
    other_bytes: int


def list_models() -> Listing:
    with keys_in_use() as keys:
        models = stored_models()
    shown = [_shown(model, keys) for model in reversed(models) if model.items or model.other_bytes]
    return Listing(shown, total_size(models))


def pull_model(model: str, progress: OnProgress) -> ModelOnDisk:
    from peerd.engine.files.checkpoint import open_checkpoint

    with tenancy():
        checkpoint = open_checkpoint(model, progress=progress)
        checkpoint.fetch_weights(progress)
    digest = checkpoint.info.manifest.digest
    with keys_in_use() as keys:
        unrecorded = StoredModel(digest, [checkpoint.info.manifest.name])  # if the cache is read-only
        return _shown(next((each for each in stored_models() if each.id == digest), unrecorded), keys)


def remove_model(asked: str) -> Removal:
    with keys_in_use() as keys:
        models = stored_models()
        model = _choose(asked, [each for each in models if each.items or each.other_bytes])
        shown, items = _shown(model, keys), unused(model, models, keys)
        holds = any(key.startswith(model.id) for key in keys) or any(i.is_weights for i in model.in_use(keys))
        if shown.in_use and (holds or not items):
            raise InvalidRequest(
                f"a running peer uses {shown.name}, so nothing was removed. Run `swarmctl stop` first."
            )
        delete(items)
        if model.record and len(items) == len(model.items) and not shown.in_use:
            model.record.unlink(missing_ok=True)
    freed = sum(item.size for item in items)
    return Removal(shown.name, freed, model.size - freed, model.other_bytes)


def _id(model: StoredModel) -> str:
    return "" if model.id in model.names else model.id[:_ID_CHARACTERS]


def _shown(model: StoredModel, keys: set[str]) -> ModelOnDisk:
    return ModelOnDisk(
        name=model.names[0] if model.names else _id(model),
        id=_id(model),
        bytes=model.size,
        other_bytes=model.other_bytes,
        last_used=datetime.fromtimestamp(int(model.used), UTC),
        in_use=model_key(model.id) in keys or bool(model.in_use(keys)),
    )


def _choose(asked: str, models: Sequence[StoredModel]) -> StoredModel:
    """By a name as it is listed, then by the start of an id, then by a name's repository or last part."""
    name = asked.removeprefix("hf.co/").lower()
    exact = {name, os.path.realpath(os.path.expanduser(asked)).lower()} if asked else set()

    def short_names(model: StoredModel) -> set[str]:
        return {part.lower() for n in model.names for part in (n.partition(":")[0], n.rpartition("/")[2])}

    found = (
        [model for model in models if exact & {each.lower() for each in model.names}]
        or [model for model in models if len(name) >= _LEAST_ID_CHARACTERS and _id(model).startswith(name)]
        or [model for model in models if name in short_names(model)]
    )
    if not found:
        raise InvalidRequest(f"no model {asked} is on this disk; `swarmctl models` lists those that are")
    if found[1:]:
        choices = ", ".join(f"{_id(model)} ({(model.names or ['unnamed'])[0]})".strip() for model in found)
        raise InvalidRequest(f"{asked} may mean several models. Give one's id: {choices}")
    return found[0]
