"""Reads `config.json`, and declines whatever the kernel might compute differently from transformers."""

import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

from peerd.engine.files.gguf.storage import Storage
from peerd.engine.native import extension, models
from peerd.engine.native.config_keys import Config, flag, positive, size, unsupported
from peerd.engine.native.family import Family
from peerd.engine.native.parts import Attention, Block, DeltaRule, Ends, GatedMlp, Part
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
    gguf: Storage | None = None

    @classmethod
    def of(cls, config: Config) -> "Architecture":
        """Raises `SetupError` with the reason if the kernel cannot run the model."""
        if (storage := Storage.of(config)) and storage.declined:
            raise SetupError(storage.declined)
        family = family_named(config.get("model_type"))
        config = family.complete(config)
        model = cls(
            blocks=family.blocks(config),
            names=family.names,
            vocabulary=size(config, "vocab_size"),
            width=size(config, "hidden_size"),
            epsilon=positive(config, "rms_norm_eps"),
            tied=flag(config, "tie_word_embeddings"),
            ends=family.ends(config),
        )
        return model if storage is None else model._stored_as(storage)

    def _stored_as(self, storage: Storage) -> "Architecture":
        """With parts that take a GGUF file's tensors as they are. As in llama.cpp, some are optional."""
        present = {name.split(".", 2)[-1] for name in storage.tensors}

        @cache  # Blocks that are alike share their parts.
        def adapt(part: Part) -> Part:
            part = replace(part, norm_offset=part.norm_offset - storage.added_to_norms)
            match part:
                case Attention():
                    inputs, outputs = {"attn_q.bias", "attn_qkv.bias"}, {"attn_output.bias", "attn_out.bias"}
                    return replace(
                        part, input_bias=bool(inputs & present), output_bias=bool(outputs & present)
                    )
                case GatedMlp():
                    scales = "layer_output_scale.weight" in present
                    return replace(
                        part, bias="ffn_down.bias" in present, scales_sum=part.scales_sum and scales
                    )
                case DeltaRule():
                    return replace(part, tiled=storage.tiled_heads, negated_rates=True)
            return part

        blocks = [Block(*map(adapt, block)) for block in self.blocks]
        ends = replace(self.ends, norm_offset=self.ends.norm_offset - storage.added_to_norms)
        return replace(self, blocks=blocks, ends=ends, gguf=storage)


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
