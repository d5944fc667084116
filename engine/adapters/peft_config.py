"""Reads `adapter_config.json` as peft does, and refuses each setting that peerd would not honour."""

import math
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from peerd.engine.adapters.adapter import Change, Layer
from peerd.protocol.model import Positive
from peerd.protocol.requests.options import show

Value = TypeVar("Value")

# These matter only in training, or only beside a setting that is refused. The factors have one shape
# whatever `fan_in_fan_out` says.
_HARMLESS = {
    *("peft_type", "peft_version", "auto_mapping", "revision", "inference_mode", "runtime_config"),
    *("lora_dropout", "fan_in_fan_out", "ensure_weight_tying", "megatron_core", "qalora_group_size"),
    *("eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config"),
}
# Any other start, such as PiSSA's, OLoRA's or LoftQ's, also changes the base weights.
_PLAIN_STARTS = (True, "gaussian", "eva", "orthogonal", "nora")
_ALLOWED: dict[str, tuple[object, ...]] = {
    "bias": ("none",),
    "task_type": ("CAUSAL_LM",),
    "init_lora_weights": _PLAIN_STARTS,
}
_WAY_OUT = "Merge it into the model with peft's merge_and_unload, and serve that as a model"


class Unusable(Exception):
    """Why an adapter cannot be served, as the rest of a sentence that begins with its name."""


def unsupported(what: str) -> Unusable:
    return Unusable(f"{what}, but peerd serves only plain LoRA on the blocks' linear layers. {_WAY_OUT}")


class LoraConfig(msgspec.Struct, frozen=True):
    base_model_name_or_path: str | None = None
    r: Positive = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Positive] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None  # names the list of blocks, of which a model here has one

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "LoraConfig":
        if (kind := settings.get("peft_type")) != "LORA":
            raise Unusable(f"has the peft_type {show(kind)}, and peerd serves only LORA adapters")
        for key, value in settings.items():
            known = key in _HARMLESS or key in cls.__struct_fields__ or value in _ALLOWED.get(key, ())
            if not known and value is not False and value not in (None, [], {}):
                raise unsupported(f"sets {show(key)} to {show(value)}")
        try:
            return msgspec.convert(settings, cls)
        except msgspec.ValidationError as error:
            raise Unusable(f"has a malformed config ({error}). Save it again with peft") from None

    def change(self, layer: Layer) -> Change:
        rank = _by_pattern(self.rank_pattern, layer.name, self.r)
        alpha = _by_pattern(self.alpha_pattern, layer.name, self.lora_alpha)
        return Change(rank, alpha / (math.sqrt(rank) if self.use_rslora else rank))

    def targets(self, layer: Layer) -> bool | None:
        """None where peft would go by tables of its own."""
        targets, blocks = self.target_modules, self.layers_to_transform
        if self.exclude_modules and _matches(self.exclude_modules, layer.name):
            return False
        if targets is None or (isinstance(targets, str) and targets.lower() == "all-linear"):
            return None
        if isinstance(targets, str) or layer.name in targets or blocks is None or blocks == []:
            return _matches(targets, layer.name)
        chosen = [blocks] if isinstance(blocks, int) else blocks
        return _matches(targets, layer.name) and layer.block in chosen


def _matches(names: list[str] | str, layer: str) -> bool:
    if isinstance(names, str):
        return re.fullmatch(names, layer) is not None
    return any(layer == name or layer.endswith(f".{name}") for name in names)


def _by_pattern(patterns: Mapping[str, Value] | None, layer: str, default: Value) -> Value:
    matching = (value for key, value in (patterns or {}).items() if re.match(rf"(.*\.)?({key})$", layer))
    return next(matching, default)
