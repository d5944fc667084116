"""Reads `config.json`, and declines whatever the kernel might compute differently from transformers."""

import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass

from peerd.engine.native import extension, models
from peerd.engine.native.config_keys import Config, flag, positive, size, unsupported
from peerd.engine.native.family import Family
from peerd.engine.native.parts import Block, Ends
from peerd.protocol.errors import SetupError


@dataclass(frozen=True, slots=True)
class Architecture:
    blocks: list[Block]
    names: Mapping[str, str]  # see `Family`
    vocabulary: int
    width: int
    epsilon: float  # of the final norm
    tied: bool
    ends: Ends

    @classmethod
    def of(cls, config: Config) -> "Architecture":
        """Raises `SetupError` with the reason if the kernel cannot run the model."""
        family = family_named(config.get("model_type"))
        config = family.complete(config)
        return cls(
            blocks=family.blocks(config),
            names=family.names,
            vocabulary=size(config, "vocab_size"),
            width=size(config, "hidden_size"),
            epsilon=positive(config, "rms_norm_eps"),
            tied=flag(config, "tie_word_embeddings"),
            ends=family.ends(config),
        )


def declines(config: Config) -> str | None:
    """Why the kernel cannot run this model here, or None if it can."""
    try:
        Architecture.of(config)
    except SetupError as error:
        return str(error)
    return extension.unavailable


def family_named(model_type: object) -> Family:
    for module in pkgutil.walk_packages(models.__path__, f"{models.__name__}."):
        if not module.ispkg and module.name.rpartition(".")[2] == model_type:
            family: Family = importlib.import_module(module.name).FAMILY
            return family
    raise unsupported("model_type", model_type)
