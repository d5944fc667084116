"""Any transformers family, taken apart into embedding, blocks and head, and loaded in part."""

import contextlib
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

import numpy as np
import torch
import transformers
from torch import nn
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

from peerd.engine.weights import STORAGE, Safetensors, to_float32
from peerd.protocol.engine import Progress
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks, CacheShape, Footprint

FLOAT_BYTES = 4
PAGE_POSITIONS = 16
READ_BYTES = 32 << 20


class Leave(Exception):
    """Ends a family's `forward` early, with the output of the last block that was wanted."""

    def __init__(self, output: Any = None) -> None:
        self.output = output


class Family:
    """A model's structure, found on a copy that holds no weights."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.name = str(config.get("model_type"))
        if self.name not in CONFIG_MAPPING or CONFIG_MAPPING[self.name] not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise SetupError(
                f"transformers {transformers.__version__} has no language model of the type {self.name!r}, "
                "and peerd never runs a model's own code. Upgrade transformers, or use another model."
            )
        self.stand_in = torch.zeros(())  # the value of all foreign weights outside the blocks
        self._settings = config
        self._class = cast(Any, MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[self.name]])
        with self.refusing():
            with torch.device("meta"):
                model: Any = self._class(self._config()).eval()
            self.config = model.config.get_text_config(decoder=True)
            self.blocks: int = self.config.num_hidden_layers
            self.width: int = self.config.hidden_size
            kinds = {type(layer) for layer in DynamicCache(config=model.config).layers}
            if not kinds <= {DynamicLayer, DynamicSlidingWindowLayer}:
                raise self.refusal("some of its blocks keep a state other than keys and values")
            self.stack = self._find_stack(model)
            self._block_bytes = tuple(_bytes(block.parameters()) for block in model.get_submodule(self.stack))
            # A tied parameter appears under each of its names.
            self._outer: dict[str, nn.Parameter] = {
                name: parameter
                for name, parameter in model.named_parameters(remove_duplicate=False)
                if not name.startswith(f"{self.stack}.")
            }
            self._embedding = self._trace_embedding(model)
            self._head = self._outer.keys() - self._embedding

    def refusal(self, reason: str) -> SetupError:
        return SetupError(f"This {self.name} model cannot be split: {reason}. Use another model.")

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        """A family that does not fit the pattern can fail in any way at all."""
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except (SetupError, MemoryError):
            raise
        except Exception as error:
            raise self.refusal(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}") from error

    def footprint(self) -> Footprint:
        embedding = {self._outer[name] for name in self._embedding}
        head = {self._outer[name] for name in self._head}
        heads = self.config.num_attention_heads
        head_width = getattr(self.config, "head_dim", None) or self.width // heads
        cached_heads = getattr(self.config, "num_key_value_heads", None) or heads
        cache = self.cache_shape(2 * cached_heads * head_width * FLOAT_BYTES)
        return Footprint(self._block_bytes, _bytes(embedding), _bytes(head), _bytes(embedding & head), cache)

    def cache_shape(self, block_bytes: int) -> CacheShape:
        return CacheShape(block_bytes, FLOAT_BYTES * self.width, PAGE_POSITIONS)

    def load(self, weights: Safetensors, blocks: Blocks, progress: Progress) -> Any:
        """The family's model in float32, holding only the tensors of `blocks`."""
        first, last = blocks.start == 0, blocks.end == self.blocks
        owned = (self._embedding if first else set()) | (self._head if last else set())
        config = self._config()
        if last:
            tied = {self._outer[name] for name in self._head}
            owned |= {name for name, parameter in self._outer.items() if parameter in tied}
        else:
            config.tie_word_embeddings = False
        tensors = _read(weights, [name for name in weights if self._needs(name, blocks, owned)], progress)

        def build(model: Any, *arguments: Any, **options: Any) -> None:
            self._class.__init__(model, *arguments, **options)
            for index, block in enumerate(model.get_submodule(self.stack)):
                if not blocks.start <= index < blocks.end:
                    _hollow(block)
            for name in self._outer.keys() - owned:
                _stand_in(model, name, self.stand_in)

        # transformers looks up a family's weight conversions and attention by its class's name and module.
        partial: Any = type(self._class.__name__, (self._class,), {"__init__": build})
        partial.__module__ = self._class.__module__
        with self.refusing():
            model, report = partial.from_pretrained(
                None,
                config=config,
                state_dict=tensors,
                dtype=torch.float32,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
        if wrong := sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]):
            raise SetupError(
                f"The checkpoint has no tensor {wrong[0]} of the shape that its config.json describes. "
                "Use a complete copy of a decoder-only language model."
            )
        return model.requires_grad_(False)

    def _config(self) -> Any:
        # An implementation named in a config can be a kernel to fetch from the Hub, which is code.
        settings = {key: value for key, value in self._settings.items() if "_implementation" not in key}
        return CONFIG_MAPPING[self.name].from_dict(settings)

    def _find_stack(self, model: nn.Module) -> str:
        lists: list[str] = [
            name
            for name, module in model.named_modules()
            if isinstance(module, nn.ModuleList) and len(module) == self.blocks
        ]
        outermost = [name for name in lists if not any(name.startswith(f"{other}.") for other in lists)]
        if len(outermost) != 1:
            raise self.refusal("its blocks are not in one list")
        return outermost[0]

    def _trace_embedding(self, model: Any) -> set[str]:
        """The names of the parameters whose modules run before the first block."""
        ran: set[nn.Module] = set()
        owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in self._outer}
        for name, owner in owners.items():
            _stand_in(model, name, self.stand_in)
            owner.register_forward_pre_hook(lambda module, _: ran.add(module))
        for name, buffer in list(model.named_buffers()):
            if not name.startswith(f"{self.stack}."):
                path, _, leaf = name.rpartition(".")
                setattr(model.get_submodule(path), leaf, torch.zeros_like(buffer, device="cpu"))

        def leave(*_: Any, **__: Any) -> None:
            raise Leave

        model.get_submodule(self.stack)[0].forward = leave
        with contextlib.suppress(Leave), torch.inference_mode():
            model(input_ids=torch.zeros((1, 1), dtype=torch.long), use_cache=False)
        return {name for name, owner in owners.items() if owner in ran}

    def _needs(self, tensor: str, blocks: Blocks, owned: set[str]) -> bool:
        if block := re.search(rf"(?:^|\.){self.stack.rpartition('.')[2]}\.(\d+)\.", tensor):
            return blocks.start <= int(block[1]) < blocks.end
        for name in (tensor, f"{self._class.base_model_prefix}.{tensor}"):
            if name in self._outer:
                return name in owned
        # transformers renames some tensors as it loads them, so an unknown one may belong to either end.
        return bool(owned)


def _bytes(parameters: Iterable[nn.Parameter]) -> int:
    return FLOAT_BYTES * sum(parameter.numel() for parameter in parameters)


def _hollow(block: nn.Module) -> None:
    """Drops a foreign block's weights. Its plain attributes stay, since the family's loop may read them."""
    for name, _ in [*block.named_children(), *block.named_parameters(recurse=False)]:
        delattr(block, name)
    vars(block)["_is_hf_initialized"] = True


def _stand_in(model: nn.Module, name: str, value: torch.Tensor) -> None:
    """Swaps a foreign parameter for a view of one number, which takes no memory."""
    path, _, leaf = name.rpartition(".")
    owner = model.get_submodule(path)
    view = value.expand(getattr(owner, leaf).shape)
    delattr(owner, leaf)
    setattr(owner, leaf, view)
    vars(owner)["_is_hf_initialized"] = vars(view)["_is_hf_initialized"] = True


def _read(weights: Safetensors, names: list[str], progress: Progress) -> dict[str, torch.Tensor]:
    # Older checkpoints also hold masks, which are not floats and are never loaded.
    shapes = {name: weights.describe(name)[1] for name in names if weights.describe(name)[0] in STORAGE}
    total = FLOAT_BYTES * sum(map(math.prod, shapes.values()))
    tensors, done = {}, 0
    for name, shape in shapes.items():
        tensors[name] = torch.empty(shape, dtype=torch.float32)
        rows = np.atleast_1d(tensors[name].numpy())
        step = max(1, READ_BYTES // max(1, rows[:1].nbytes))
        for start in range(0, len(rows), step):
            part = rows[start : start + step]
            part[:] = to_float32(weights.read(name, start, start + step))
            done += part.nbytes
            progress("Loading weights", done, total)
    return tensors
