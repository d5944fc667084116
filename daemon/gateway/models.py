"""The names that a request's `model` may have."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from peerd.daemon.gateway.error_bodies import ApiError
from peerd.protocol.membership.records import PeerRecord
from peerd.protocol.model import ModelInfo
from peerd.protocol.requests.options import show
from peerd.protocol.routes.adapter_names import adapters_among

Live = Callable[[], Sequence[PeerRecord]]


class Models:
    def __init__(self, model: ModelInfo, live: Live) -> None:
        self._live = live
        self._model = model
        self._created = int(time.time())

    def _options(self) -> dict[str, dict[str, Any]]:
        """The model comes first, and keeps its name if an adapter has that too."""
        own: dict[str, dict[str, Any]] = {self._model.manifest.name: {}}
        return own | {each.name: {"adapter": each.name} for each in adapters_among(self._live())} | own

    def resolve(self, asked: str | None) -> tuple[str, dict[str, Any]]:
        """The model's listed name, and the options that select it."""
        own = self._model.manifest.name
        options, last = self._options(), own.rstrip("/").rpartition("/")[2]
        short = (last, last.removesuffix(".gguf"), own.removeprefix("ollama:"))
        name = own if not asked or (asked in short and asked not in options) else asked
        if name not in options:
            served = ", ".join(map(repr, options))
            message = f"there is no model {show(name)}; this swarm serves {served}"
            raise ApiError(404, "model_not_found", message, "model")
        return name, options[name]

    def describe(self, asked: str) -> dict[str, Any]:
        return {
            "id": self.resolve(asked)[0],
            "object": "model",
            "created": self._created,
            "owned_by": "peerd",
            "max_model_len": self._model.context,
        }

    def listing(self) -> dict[str, Any]:
        return {"object": "list", "data": [self.describe(name) for name in self._options()]}
