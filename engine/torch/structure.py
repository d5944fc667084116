"""Any transformers family, taken apart into embedding, blocks and head, from its config alone."""

import contextlib
import copy
import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

from peerd.engine.files.gguf import storage
from peerd.engine.files.quiet import quieten_transformers
from peerd.engine.torch.cache import layer_kinds
from peerd.engine.torch.numerics import Numerics, is_out_of_memory
from peerd.engine.torch.tracing import Unsplittable, survey
from peerd.protocol.errors import SetupError
from peerd.protocol.model import CacheShape, Footprint

FLOAT_BYTES = 4


class SplitModel:
    """Refuses a model that cannot be split. Of a multimodal model, it is the text part."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        quieten_transformers()
        self.name = str(settings.get("model_type"))
        if self.name not in CONFIG_MAPPING:
            raise SetupError(
                f"transformers {transformers.__version__} has no language model of the type {self.name!r}, "
                "and peerd never runs a model's own code. Upgrade transformers, or use another model."
            )
        if CONFIG_MAPPING[self.name] not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise SetupError(
                f"The type {self.name!r} is not a language model that peerd can run on text alone. "
                "Use a model of another family, such as Llama, Qwen3, Mistral or Gemma 3."
            )
        with self.refusing():
            self.config = _text_config(settings)
            self.model_class = cast(Any, MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)])
            self.blocks: int = self.config.num_hidden_layers
            self.width: int = self.config.hidden_size
            self.takes_positions = "position_ids" in inspect.signature(self.model_class.forward).parameters
            with torch.device("meta"):
                model: Any = self.model_class(copy.deepcopy(self.config)).eval()
            self.stack = self._find_stack(model)
            self.hollow_blocks: list[nn.Module] = list(model.get_submodule(self.stack))
            self._tensors = model.state_dict()
            conversions = get_model_conversion_mapping(model)
            self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
            self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
            # A tied parameter appears under each of its names.
            self.outer: dict[str, nn.Parameter] = {
                name: parameter
                for name, parameter in model.named_parameters(remove_duplicate=False)
                if self.block_of(name) is None
            }
            if {module.is_causal for module in model.modules() if hasattr(module, "is_causal")} == {False}:
                raise Unsplittable("its tokens attend to later ones")
            kinds = layer_kinds(self.config)
            if kinds is None:
                raise Unsplittable("some of its blocks keep a kind of cache that peerd does not know")
            if len(kinds) != self.blocks:
                raise Unsplittable("its blocks do not each keep a cache of their own")
            self.kinds = kinds
            self._survey = survey(model, self.stack, list(self.outer), kinds, self.width)
        self.designs = self._survey.designs
        self.embedding = self._survey.embedding
        self.head = self.outer.keys() - self.embedding
        self.rewinds = not any(kind.recurrent_states for kind in kinds)

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        """A family that does not fit the pattern can fail in any way at all."""
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except Exception as error:
            if isinstance(error, SetupError) or is_out_of_memory(error):
                raise
            reason = " ".join(str(error).split())[:300]
            if not isinstance(error, Unsplittable):
                reason = f"{type(error).__name__}: {reason}"
            raise SetupError(
                f"This {self.name} model cannot be split: {reason}. "
                "Use a model of another family, such as Llama, Qwen3, Mistral or Gemma 3."
            ) from error

    def footprint(self, numerics: Numerics) -> Footprint:
        embedding = {self.outer[name] for name in self.embedding}
        head = {self.outer[name] for name in self.head}
        sizes = tuple(map(numerics.block_bytes, self.hollow_blocks))
        unread = sum(self._unread_bytes(block, numerics) for block in self.hollow_blocks)
        return Footprint(
            block_bytes=sizes,
            embedding_bytes=numerics.plain_bytes(embedding),
            head_bytes=numerics.plain_bytes(head),
            shared_bytes=numerics.plain_bytes(embedding & head),
            cache=self.cache_shape(numerics),
            read_bytes=(sum(sizes) - unread) // len(sizes) if unread else 0,
        )

    def _unread_bytes(self, block: nn.Module, numerics: Numerics) -> int:
        """Those of the experts that a token does not choose. transformers stacks them in one tensor."""
        chosen = getattr(self.config, "num_experts_per_tok", None)
        stacks = [each for name, each in block.named_parameters() if "experts." in name and each.ndim == 3]
        return sum(numerics.plain_bytes([each[chosen:]]) for each in stacks) if isinstance(chosen, int) else 0

    def cache_shape(self, numerics: Numerics) -> CacheShape:
        return CacheShape(
            block_bytes=self._survey.cached_values * numerics.dtype.itemsize,
            output_bytes=FLOAT_BYTES * self.width,
            page=numerics.page,
            # Often float32 whatever the weights are, and kept from before the last step too.
            state_bytes=2 * FLOAT_BYTES * self._survey.recurrent_values,
        )

    def destination(self, tensor: str) -> str | None:
        """The name in the model that a checkpoint's tensor goes to, or None if it is not needed."""
        prefix = self.model_class.base_model_prefix
        renamed, _ = rename_source_key(tensor, self._renamings, self._converters, prefix, self._tensors)
        return next((name for name in (renamed, tensor) if name in self._tensors), None)

    def block_of(self, name: str) -> int | None:
        inside = name.removeprefix(f"{self.stack}.")
        return None if inside == name else int(inside.partition(".")[0])

    def _find_stack(self, model: nn.Module) -> str:
        lists: list[str] = [
            name
            for name, module in model.named_modules()
            if isinstance(module, nn.ModuleList) and len(module) == self.blocks
        ]
        outermost = [name for name in lists if not any(name.startswith(f"{other}.") for other in lists)]
        if len(outermost) != 1:
            raise Unsplittable("its blocks are not in one list")
        return outermost[0]


def _text_config(settings: Mapping[str, Any]) -> Any:
    config = CONFIG_MAPPING[settings["model_type"]].from_dict(_plain(settings)).get_text_config(decoder=True)
    if "tie_word_embeddings" in settings and "tie_word_embeddings" not in (settings.get("text_config") or {}):
        config.tie_word_embeddings = settings["tie_word_embeddings"]
    return config


def _plain(value: Any) -> Any:
    """Without the settings that make transformers fetch a kernel from the Hub, which is code."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    if value.keys() == {"__float__"}:  # how transformers writes infinity
        return float(value["__float__"])
    return {
        key: _plain(item)
        for key, item in value.items()
        if "_implementation" not in key and key not in ("quantization_config", storage.KEY)
    }
