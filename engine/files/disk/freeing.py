"""Frees what peerd has stored: one model's files, or the least recently used for the sake of `--disk`."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from humanfriendly import format_size

from peerd.engine.files.disk import tenancy
from peerd.engine.files.disk.inventory import Item, StoredModel, stored_models
from peerd.engine.files.notices import notices
from peerd.protocol.errors import SetupError


class OverLimit(SetupError):
    pass


def total_size(models: Iterable[StoredModel]) -> int:
    return sum({item.paths: item.size for model in models for item in model.items}.values())


def unused(model: StoredModel, models: Sequence[StoredModel], keys: set[str]) -> list[Item]:
    """In the order in which to free them."""
    kept = {item.paths for each in models for item in each.in_use(keys)}
    items = (item for item in model.items if item.paths not in kept)
    return sorted(items, key=lambda item: (not item.is_weights, item.written))


def delete(items: Iterable[Item]) -> None:
    cache = tenancy.cache_folder()
    for path in (path for item in items for path in item.paths):
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise SetupError(f"Cannot delete {path}: {error.strerror}. Check its permissions.") from error
        with suppress(OSError):
            for folder in path.parents:
                if cache not in folder.parent.parents:
                    break
                folder.rmdir()


def make_room(size: int, what: str) -> None:
    """Frees nothing, and raises `OverLimit`, if `size` more bytes cannot be within the limit."""
    if (needed := _free_for(size, partly=False)) is not None:
        raise OverLimit(
            f"There is no room for {what}: with what running peers use, peerd would store "
            f"{format_size(needed)}, and --disk allows {format_size(tenancy.limit() or 0)}. "
            "Raise --disk, or hold fewer blocks with --memory or --blocks."
        )


def trim() -> None:
    """For a limit that is lower than when the files came."""
    if (needed := _free_for(0, partly=True)) is not None:
        notices().warning(f"running peers use {format_size(needed)} of disk, which is more than --disk")


def _free_for(size: int, *, partly: bool) -> int | None:
    """Returns the least limit that would do, if this one does not."""
    if (limit := tenancy.limit()) is None:
        return None
    with tenancy.keys_in_use() as keys:
        models = stored_models()
        total, chosen = total_size(models) + size, {}
        for model in models:
            for item in unused(model, models, keys) if total > limit else ():
                if total > limit and item.paths not in chosen:
                    chosen[item.paths], total = (model, item), total - item.size
        if chosen and (partly or total <= limit):
            delete(item for _, item in chosen.values())
            names = dict.fromkeys((model.names or [model.id[:12]])[0] for model, _ in chosen.values())
            freed = format_size(sum(item.size for _, item in chosen.values()))
            notices().info("freed disk to stay within --disk", freed=freed, models=", ".join(names))
    return total if total > limit else None
