"""`swarm_model`: connects, and loads the few weights that stay local."""

import functools
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers

from peerd.engine.files.checkpoint import Checkpoint, folder_of, open_checkpoint, read_json
from peerd.engine.files.generation_config import GENERATION
from peerd.engine.torch import SplitModel
from peerd.engine.torch.ends import load_ends
from peerd.protocol.errors import InvalidRequest, OtherModel, SetupError
from peerd.protocol.model import Blocks, Manifest
from peerd.protocol.requests.options import check_number, check_options
from peerd.research.batches import FLOATS, check_form
from peerd.research.blocking_client import BlockingClient
from peerd.research.blocks import SwarmBlocks
from peerd.research.mixin import SwarmModel
from peerd.research.stack import RemoteStack


def swarm_model(
    invite: str | Sequence[str],
    *,
    model: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    adapter: str | None = None,
    dtype: torch.dtype = torch.float32,
    timeout: float | None = None,
) -> Any:
    """The swarm's model: a `SwarmModel`, and an instance of its family's transformers class.

    `model` names a copy of it, if the swarm's own name is a folder on another machine, and `revision` that
    copy's branch, tag or commit on the Hub. `adapter` names one that the peers serve; no gradient flows
    through it. `dtype` is that of the local weights. `timeout` bounds each call to the peers, in seconds.
    """
    if dtype not in FLOATS:
        raise InvalidRequest(f"dtype is {dtype!r}; use {' or '.join(map(str, FLOATS))}")
    check_options({"adapter": adapter})
    connection = BlockingClient(invite, None if timeout is None else check_number("timeout", timeout))
    with ExitStack() as unless_loaded:
        unless_loaded.callback(connection.close)
        if adapter is not None:
            connection.keep_to_adapter(adapter)
        manifest = connection.swarm.manifest
        name = manifest.name if model is None else os.fspath(model)
        with _explained(name, manifest), _users_logging():
            pinned = name if revision is None else f"{name}@{revision}"
            checkpoint = open_checkpoint(pinned, expected=manifest, progress=_quietly)
            split = SplitModel(checkpoint.config)
            loaded = load_ends(split, checkpoint.weights(_quietly), dtype)
            _configure(loaded, checkpoint, name)
            blocks = SwarmBlocks(connection, Blocks(0, split.blocks), split.width)
            RemoteStack(loaded, split, blocks)
        loaded.__class__ = _model_class(split.model_class)
        loaded.blocks, loaded.folder = blocks, folder_of(checkpoint)
        loaded.register_forward_pre_hook(_check_arguments, with_kwargs=True)
        unless_loaded.pop_all()
    return loaded.requires_grad_()


def _configure(model: Any, checkpoint: Checkpoint, name: str) -> None:
    model.name_or_path = model.config.name_or_path = name
    if GENERATION in checkpoint.files:
        settings = read_json(checkpoint.files, GENERATION, dict[str, Any])
        model.generation_config = transformers.GenerationConfig.from_dict(settings)
    model.generation_config.cache_implementation = None
    if getattr(model.config, "output_router_logits", False):
        model.config.output_router_logits = False


def _check_arguments(model: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """Those that need the whole model to judge. `RemoteStack` checks the rest."""
    embeddings, labels = options.get("inputs_embeds"), options.get("labels")
    if embeddings is not None and not torch.is_autocast_enabled(model.device.type):
        width = model.get_input_embeddings().weight.shape[1]
        check_form("inputs_embeds", embeddings, ("batch", "positions", width), [model.dtype])
    given = (*arguments[:1], options.get("input_ids"), embeddings)
    inputs = next((each for each in given if isinstance(each, torch.Tensor) and each.ndim > 1), None)
    if labels is not None and inputs is not None and not options.get("logits_to_keep"):
        check_form("labels", labels, inputs.shape[:2], [torch.int64])
        _check_labels(model, labels, options.get("attention_mask"), options.get("ignore_index", -100))


def _check_labels(model: Any, labels: torch.Tensor, mask: Any, ignored: int) -> None:
    vocabulary, counted = model.get_output_embeddings().weight.shape[0], labels != ignored
    if wrong := labels[counted & ((labels < 0) | (labels >= vocabulary))][:1].tolist():
        raise InvalidRequest(
            f"labels holds {wrong[0]}, outside the vocabulary of {vocabulary}; {ignored} skips a position"
        )
    if model.has_warned_of_padding or not isinstance(mask, torch.Tensor) or mask.shape != labels.shape:
        return
    if (counted[:, 1:].cpu() & (mask[:, :-1].cpu() == 0)).any():
        model.has_warned_of_padding = True
        warnings.warn(
            "A label is predicted from a masked position, which the peers skip, so the loss differs "
            f"from that of local transformers. Pad on the right, or set labels to {ignored} at the padding "
            "and at the first token after it.",
            stacklevel=1,
        )


@functools.cache
def _model_class(family_class: type) -> type:
    # transformers knows a family by its class's name and module.
    return type(family_class.__name__, (SwarmModel, family_class), {"__module__": family_class.__module__})


@contextmanager
def _explained(name: str, manifest: Manifest) -> Iterator[None]:
    advice = "Give model= the path or Hub name of an exact copy."
    try:
        yield
    except OtherModel:
        raise InvalidRequest(f"{name} is not the model that the swarm runs, {manifest}. {advice}") from None
    except SetupError as error:
        raise InvalidRequest(
            f"The embeddings and head of {name} cannot be loaded. {error} {advice}"
        ) from None


@contextmanager
def _users_logging() -> Iterator[None]:
    """`SplitModel` silences transformers for the whole process, which suits only a peer."""
    logging = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _quietly(*_: object) -> None:
    pass
