"""The names that a request's `model` may have, and what the swarm can do with each."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from peerd.daemon.gateway.error_bodies import ApiError
from peerd.protocol.membership.records import PeerRecord
from peerd.protocol.model import ModelInfo
from peerd.protocol.requests.options import show
from peerd.protocol.routes.adapter_names import adapters_among
from peerd.protocol.routes.routing import holders_of, longest_session

Live = Callable[[], Sequence[PeerRecord]]


def spellings(name: str) -> set[str]:
    """With or without its owner or folder, its source, and its quantisation or tag; all in lower case."""
    whole = name.casefold().rstrip("/")
    names = {whole, whole.removeprefix("ollama:").removeprefix("hf.co/")}
    names |= {each.rpartition("/")[2] for each in names}
    names |= {each.removesuffix(".gguf") for each in names}
    return names | {each.rpartition(":")[0] for each in names if not each.startswith("ollama:")} - {""}


def match(asked: str, names: Iterable[str]) -> str | None:
    """The same name wins over one in another case, and that over a short form. Ollama's clients add a tag."""
    listed, folded = list(names), asked.casefold()
    wanted = {folded, folded.removesuffix(":latest")}
    matches = (
        *(name for name in listed if name == asked),
        *(name for name in listed if name.casefold() in wanted),
        *(name for name in listed if spellings(name) & wanted),
    )
    return matches[0] if matches else None


def no_such_model(asked: str, names: Iterable[str], advice: str = "") -> ApiError:
    message = f"there is no model {show(asked)}; this swarm serves {', '.join(map(repr, names))}{advice}"
    return ApiError(404, "model_not_found", message, "model")


class Models:
    def __init__(self, model: ModelInfo, live: Live, aliases: Sequence[str], max_length: int) -> None:
        self.created = int(time.time())
        self._live, self._model, self._max_length = live, model, max_length
        self._own: dict[str, dict[str, Any]] = {name: {} for name in (model.manifest.name, *aliases)}

    @property
    def names(self) -> dict[str, dict[str, Any]]:
        """With the options that select each. The model is first, and keeps a name that an adapter has too."""
        adapters = {each.name: {"adapter": each.name} for each in adapters_among(self._live())}
        return self._own | adapters | self._own

    def resolve(self, asked: str | None) -> tuple[str, dict[str, Any]]:
        """The model's listed name, and the options that select it."""
        names = self.names
        name = match(asked, names) if asked else self._model.manifest.name
        if name is None:
            raise no_such_model(asked or "", names, ". Its owner can add a name with --alias")
        return name, names[name]

    @property
    def context(self) -> int:
        """The longest session that the swarm has room for. Agents shorten their histories by it."""
        holders = holders_of(self._live())
        return longest_session(holders, self._model.blocks, self._max_length) or self._max_length
