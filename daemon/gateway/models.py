"""The names that a request's `model` may have."""

import time
from typing import Any

from peerd.daemon.gateway.errors import ApiError
from peerd.protocol.model import ModelInfo
from peerd.protocol.options import show


class Models:
    def __init__(self, model: ModelInfo) -> None:
        self._model = model
        self._created = int(time.time())
        self._options: dict[str, dict[str, Any]] = {model.manifest.name: {}}

    def resolve(self, asked: str | None) -> tuple[str, dict[str, Any]]:
        """The model's listed name, and the options that select it."""
        own = self._model.manifest.name
        name = own if not asked or asked == own.rstrip("/").rpartition("/")[2] else asked
        if name not in self._options:
            served = ", ".join(map(repr, self._options))
            message = f"there is no model {show(name)}; this swarm serves {served}"
            raise ApiError(404, "model_not_found", message, "model")
        return name, self._options[name]

    def describe(self, asked: str) -> dict[str, Any]:
        return {
            "id": self.resolve(asked)[0],
            "object": "model",
            "created": self._created,
            "owned_by": "peerd",
            "max_model_len": self._model.context,
        }

    def listing(self) -> dict[str, Any]:
        return {"object": "list", "data": [self.describe(name) for name in self._options]}
