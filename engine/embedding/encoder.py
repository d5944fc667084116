"""Loads an embedding model with transformers, and runs one batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, AutoConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_TEXT_ENCODING_MAPPING,
    AutoModel,
    AutoModelForTextEncoding,
)
from transformers.models.auto.tokenization_auto import AutoTokenizer

from peerd.engine.embedding import onednn
from peerd.engine.embedding.files import EncoderFiles
from peerd.engine.embedding.head import Head
from peerd.engine.embedding.inputs import Inputs, Row
from peerd.engine.embedding.recipe import Recipe, read_recipe
from peerd.engine.files.checkpoint import CONFIG
from peerd.engine.files.notices import notices
from peerd.engine.files.quiet import quieten_transformers
from peerd.engine.files.weights import readable
from peerd.protocol import limits
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import SetupError

_LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
_OVERHEAD_BYTES = 64 * 2**20  # the tokenizer, and code compiled for each shape
_WORKING_STATES = 24  # a layer's live values for one token, in units of the hidden size
_WORKING_SCORES = 3  # copies of the attention scores, where attention is not fused


class Encoder:
    def __init__(self, model: Any, inputs: Inputs, head: Head, recipe: Recipe, memory: int) -> None:
        self.inputs = inputs
        self.width = head.width
        self.pooling = recipe.pooling
        self.memory = memory
        self._model = model
        self._head = head
        self._padding = getattr(model.config, "pad_token_id", None) or 0
        self._is_abandoned: Callable[[], bool] = lambda: False
        for stack in model.modules():
            for layer in stack if isinstance(stack, nn.ModuleList) else ():
                layer.register_forward_pre_hook(self._stop_if_abandoned)

    @torch.inference_mode()
    def encode(self, rows: Sequence[Row], is_abandoned: Callable[[], bool]) -> NDArray[np.float32]:
        """Raises `InterruptedError` at the next layer once `is_abandoned`."""
        self._is_abandoned = is_abandoned
        lengths = np.array([len(row.tokens) for row in rows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        tokens = np.full(mask.shape, self._padding, np.int64)
        tokens[mask] = np.concatenate([row.tokens for row in rows])
        output = self._model(input_ids=torch.from_numpy(tokens), attention_mask=torch.from_numpy(mask).long())
        pooled = [
            self._head.pool(states[: len(row.tokens)], row.unpooled)
            for states, row in zip(output.last_hidden_state, rows, strict=True)
        ]
        return self._head.finish(torch.stack(pooled)).numpy()

    def _stop_if_abandoned(self, *_: object) -> None:
        if self._is_abandoned():
            raise InterruptedError


def load_encoder(model: str, threads: int, progress: OnProgress, admit: Callable[[int], None]) -> Encoder:
    """`admit` is told the memory that it will take, and may refuse before the weights are downloaded."""
    torch.set_num_threads(threads)  # for the whole process, so it is the number that the blocks use too
    quieten_transformers()
    with readable():
        files = EncoderFiles(model, progress)
        recipe = read_recipe(files)
        files.fetch_tokenizer()
        with _refusing(model):
            config, kind = _architecture(files)
            with torch.device("meta"):
                outline = kind.from_config(config, trust_remote_code=False)
            inputs = _inputs(files, recipe, outline)
            head = Head(recipe, config.hidden_size)
        admit(memory := _memory(outline, head, inputs.max_tokens))
        files.fetch_weights()
        with _refusing(model):
            encoder = Encoder(_load_weights(files, config, kind), inputs, head, recipe, memory)
            encoder.encode([inputs.row("a", "a trial", truncate=True)], lambda: False)
        files.remember()
    return encoder


@contextmanager
def _refusing(model: str) -> Iterator[None]:
    """transformers has no one exception for a model that it cannot load or run."""
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:300]
        raise SetupError(
            f"transformers cannot run {model} as a text encoder ({type(error).__name__}: {reason}). "
            "Check its files, or give --embedding another model."
        ) from error


def _architecture(files: EncoderFiles) -> tuple[Any, Any]:
    """The config, and the class of transformers that loads the model without any head or decoder."""
    stated = files.read(CONFIG, dict[str, Any])
    family = str(stated.get("model_type"))
    if family not in CONFIG_MAPPING:
        raise SetupError(
            f"transformers does not know the family {family} of {files.name}, and peerd never runs a model's "
            "own code. Give --embedding another model."
        )
    if stated.get("quantization_config"):
        raise SetupError(f"{files.name} is quantised. Give --embedding the model that it was made from.")
    if stated.get("auto_map"):
        notices().warning(f"{files.name} comes with its own code; transformers' {family} is run instead")
    config = AutoConfig.from_pretrained(files.folder, **_LOCAL)
    config.use_cache = False
    if type(config) in MODEL_FOR_TEXT_ENCODING_MAPPING:
        return config, AutoModelForTextEncoding
    if config.is_encoder_decoder:
        raise SetupError(f"{files.name} is an encoder-decoder model. Give --embedding an encoder.")
    return config, AutoModel


def _inputs(files: EncoderFiles, recipe: Recipe, outline: Any) -> Inputs:
    tokenizer: Any = AutoTokenizer.from_pretrained(files.folder, **_LOCAL)
    positions = getattr(outline.config, "max_position_embeddings", -1)
    bounds = [recipe.max_tokens or tokenizer.model_max_length, limits.EMBEDDING_TOKENS]
    table = getattr(getattr(outline, "embeddings", None), "position_embeddings", None)
    if isinstance(table, nn.Embedding):  # RoBERTa's positions start after the one that it pads with
        bounds.append(table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1))
    elif positions > 0 and not recipe.max_tokens:
        bounds.append(positions)
    backend = tokenizer.backend_tokenizer
    backend.encode_special_tokens = tokenizer.split_special_tokens
    keep_end = tokenizer.truncation_side == "left"
    return Inputs(backend, tokenizer.all_special_ids, recipe, int(min(bounds)), keep_end)


def _memory(outline: Any, head: Head, max_tokens: int) -> int:
    config, tokens = outline.config, max(max_tokens, limits.EMBEDDING_BATCH_TOKENS)
    values: int = outline.num_parameters() + head.values + tokens * config.hidden_size * _WORKING_STATES
    if config._attn_implementation == "eager":
        values += tokens * max_tokens * config.num_attention_heads * _WORKING_SCORES
    return values * torch.float32.itemsize + _OVERHEAD_BYTES


def _load_weights(files: EncoderFiles, config: Any, kind: Any) -> Any:
    model, report = kind.from_pretrained(
        files.folder,
        config=config,
        dtype=torch.float32,
        use_safetensors=True,
        output_loading_info=True,
        **_LOCAL,
    )
    # transformers fills in what is missing at random. Only the pooler goes unused.
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise SetupError(f"{files.name} lacks the tensor {missing[0]}. Use a complete copy of the model.")
    if onednn.is_faster():
        onednn.use_onednn(model)
    return model
