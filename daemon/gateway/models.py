"""The names that a request's `model` may have, and what the swarm can do with each."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from peerd.actors.session.catalogue import Catalogue
from peerd.daemon.gateway.error_bodies import ApiError
from peerd.protocol.engine import Text
from peerd.protocol.errors import InvalidRequest
from peerd.protocol.membership.models import ambiguity, by_name, nearest, seen_from
from peerd.protocol.membership.records import PeerRecord
from peerd.protocol.model import ModelInfo
from peerd.protocol.requests.chat import ChatMessage, Thinking
from peerd.protocol.requests.options import Options, show
from peerd.protocol.routes.adapter_names import adapters_among
from peerd.protocol.routes.routing import holders_of, longest_session


class ChatTraits(NamedTuple):
    thinking: Thinking
    takes_chats: bool  # the model has a chat template

    @classmethod
    def of(cls, text: Text) -> "ChatTraits":
        try:
            return cls(text.thinking(), bool(text.render_chat([ChatMessage("user", "Hello")], Options())))
        except InvalidRequest:
            return cls(text.thinking(), False)


class Model(NamedTuple):
    """What one name stands for."""

    name: str
    selection: dict[str, Any]  # the options that select it
    info: ModelInfo
    text: Text
    max_length: int
    live: list[PeerRecord]
    thinking: Thinking
    takes_chats: bool

    @property
    def context(self) -> int:
        """The longest session that the swarm has room for. Agents shorten their histories by it."""
        return longest_session(holders_of(self.live), self.info.blocks, self.max_length) or self.max_length


class Models:
    def __init__(
        self, catalogue: Catalogue, traits: Mapping[str, ChatTraits], aliases: Sequence[str]
    ) -> None:
        self.created = int(time.time())
        self._catalogue, self._traits, self._aliases = catalogue, traits, aliases

    @property
    def listed(self) -> list[Model]:
        """The default is first. A model keeps a name that an alias or an adapter has too."""
        catalogue = self._catalogue
        named = by_name(info.manifest for info in catalogue.served)
        models = [self._model(name, manifest.digest) for name, manifest in named.items()]
        aliased = catalogue.default if catalogue.state.follows else catalogue.own
        aliases = [self._model(name, aliased) for name in self._aliases]
        adapters = [
            model._replace(name=adapter.name, selection=model.selection | {"adapter": adapter.name})
            for model in models
            for adapter in adapters_among(model.live)
        ]
        unique: dict[str, Model] = {}
        for model in (*models, *aliases, *adapters):
            unique.setdefault(model.name, model)
        return list(unique.values())

    def resolve(self, asked: str | None) -> Model:
        if not asked:
            self._catalogue.require_default()
        named = {model.name: model for model in self.listed}
        found = nearest(asked, named) if asked else list(named)[:1]
        if len({named[name].selection["model"] for name in found}) == 1:
            return named[found[0]]
        unknown = (
            f"there is no model {show(asked)}; this swarm serves {', '.join(map(repr, named))}. "
            "Its owner can add a name with --alias"
        )
        raise ApiError(404, "model_not_found", ambiguity(asked or "", found) if found else unknown, "model")

    def _model(self, name: str, digest: str) -> Model:
        world, settings = self._catalogue.models[digest]
        live = seen_from(world.model, self._catalogue.live)
        traits = self._traits[digest]
        return Model(name, {"model": digest}, world.model, settings.text, settings.max_length, live, *traits)
