"""Puts the swarm in place of a model's blocks. The family's own `forward` still runs all around them."""

import functools
import inspect
import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import nn
from transformers.cache_utils import Cache, DynamicCache
from transformers.utils.output_capturing import maybe_install_capturing_hooks

from peerd.engine.torch import SplitModel
from peerd.engine.torch.cache import BatchCache
from peerd.engine.torch.state import TorchState
from peerd.protocol.errors import InvalidRequest
from peerd.research.batches import FLOATS, INTEGERS, check_form, check_gaps, check_positions, checked_mask
from peerd.research.blocks import SwarmBlocks
from peerd.research.session import InferenceSession, active_session

_MOST_EXTRAS = 4
_NEED_THE_BLOCKS = (
    "output_attentions",
    "output_router_logits",
    "encoder_hidden_states",
    "cu_seq_lens_q",
    "seq_idx",
)


@dataclass
class _Pass:
    run: Callable[[torch.Tensor], list[torch.Tensor]]
    outputs: list[torch.Tensor] = field(default_factory=list)


class _NothingKept(Cache):
    """In the output of a call outside a session. Passing None back would lose the past in silence."""


_pass: ContextVar[_Pass] = ContextVar("pass")


class RemoteStack:
    """The first block's gate runs all of them on the peers, and each gate then returns its own output."""

    def __init__(self, model: Any, split: SplitModel, blocks: SwarmBlocks) -> None:
        self._split = split
        self._blocks = blocks
        self._config = model.config
        self._gap_reach = _gap_reach(split)
        self._vocabulary, self._embedding_width = model.get_input_embeddings().weight.shape
        self._extras: tuple[None, ...] | None = None  # what a block returns beside its hidden states
        stack = model.get_submodule(split.stack)
        for index, block in enumerate(stack):
            block.forward = functools.partial(self._gate, index)
        _empty_stand_ins(stack)
        self._find_extras(model)
        maybe_install_capturing_hooks(model)
        for module in stack.modules():
            module.__class__ = _sealed(module.__class__)
        decoder = model.get_submodule(split.stack.rpartition(".")[0])
        self._decode = decoder.forward
        self._parameters = list(inspect.signature(decoder.forward).parameters)
        decoder.forward = functools.update_wrapper(functools.partial(self._forward), decoder.forward)

    def _forward(self, *arguments: Any, **options: Any) -> Any:
        options |= dict(zip(self._parameters, arguments, strict=False))
        for name in _NEED_THE_BLOCKS:
            if (value := self._setting(options, name)) is not None and value is not False:
                raise InvalidRequest(
                    f"{name} needs the blocks' insides, which stay on the peers; leave it out"
                )
        session = self._session(options)
        past = session.position if session else 0
        batch, columns = self._shape(options)
        given = options.pop("attention_mask", None)
        mask = checked_mask(given, batch, past + columns)[:, past:]
        whole = session.mask_with(mask) if session else mask
        if (positions := options.get("position_ids")) is not None:
            check_positions(positions, whole, past)
        elif past and self._split.takes_positions:
            device = next(
                options[n] for n in ("input_ids", "inputs_embeds") if options.get(n) is not None
            ).device
            options["position_ids"] = torch.arange(past, past + columns, device=device)[None]
        check_gaps(whole, positions, self._gap_reach)
        if given is not None and not past:  # some families count positions by it
            options["attention_mask"] = given
        if past and not self._split.takes_positions:
            options["cache"] = self._empty_cache(past)

        wanted = self._setting(options, "output_hidden_states")
        each = wanted is not None and wanted is not False
        token = _pass.set(_Pass(lambda hidden: (session or self._blocks).outputs(hidden, mask, each=each)))
        try:
            output = self._decode(**options | {"use_cache": False, "return_dict": True})
        finally:
            _pass.reset(token)
        if session or self._setting(options, "use_cache"):
            output = type(output)(**{**output, "cache": session or _NothingKept(layers=[])})
        return output.to_tuple() if self._setting(options, "return_dict") is False else output

    def _setting(self, options: dict[str, Any], name: str) -> Any:
        return getattr(self._config, name, None) if options.get(name) is None else options[name]

    def _session(self, options: dict[str, Any]) -> InferenceSession | None:
        caches = [options.pop(name, None) for name in ("cache", "past_key_values")]
        cache = next((each for each in caches if each is not None), None)
        connection, span = self._blocks.connection, self._blocks.span
        if cache is None:
            return active_session(connection, span)
        if isinstance(cache, _NothingKept):
            raise InvalidRequest(
                "this cache is from a call outside a session, of which the peers kept nothing; "
                "make both calls inside `with model.inference_session():`"
            )
        if not isinstance(cache, InferenceSession) or not cache.serves(connection, span):
            raise InvalidRequest(
                "keys and values stay on the peers, so the only cache is this model's inference_session(). "
                "Prefix tuning brings its own and cannot work; use prompt tuning"
            )
        return cache

    def _shape(self, options: dict[str, Any]) -> tuple[int, int]:
        ids: Any = options.get("input_ids")
        embeddings: Any = options.get("inputs_embeds")
        if (ids is None) == (embeddings is None):
            raise InvalidRequest("give either input_ids or inputs_embeds")
        if ids is None:
            check_form("inputs_embeds", embeddings, ("batch", "positions", self._embedding_width), FLOATS)
            return embeddings.shape[0], embeddings.shape[1]
        check_form("input_ids", ids, ("batch", "positions"), INTEGERS)
        if wrong := ids[(ids < 0) | (ids >= self._vocabulary)][:1].tolist():
            raise InvalidRequest(f"input_ids holds {wrong[0]}, outside the vocabulary of {self._vocabulary}")
        return ids.shape[0], ids.shape[1]

    def _empty_cache(self, length: int) -> Cache:
        """Tells the position to a family that takes no `position_ids`."""
        state = TorchState(self._blocks.span, page=1)
        state.advance(length, {})
        return BatchCache(self._split.kinds, [state])

    def _gate(self, index: int, hidden_states: torch.Tensor, *_: Any, **__: Any) -> Any:
        current = _pass.get(None)
        if current is None:
            raise InvalidRequest(f"this block is on the peers; call model.blocks[{index}] to run it alone")
        if index == 0:
            current.outputs = current.run(hidden_states)
        output = current.outputs[min(index, len(current.outputs) - 1)]
        return output if self._extras is None else (output, *self._extras)

    @torch.no_grad()
    def _find_extras(self, model: Any) -> None:
        """Tries each form of a block's result until the family's loop takes one."""
        token = _pass.set(_Pass(lambda hidden: [hidden]))
        try:
            for self._extras in (None, *((None,) * count for count in range(_MOST_EXTRAS))):
                try:
                    if model(torch.zeros((1, 1), dtype=torch.long), use_cache=False).logits.ndim == 3:
                        return
                except (ValueError, IndexError, TypeError, AttributeError, RuntimeError):
                    continue
        finally:
            _pass.reset(token)
        raise InvalidRequest(f"a {self._split.name} model cannot run without its blocks; use another family")


def _gap_reach(split: SplitModel) -> float:
    """Up to how many columns only `position_ids` say where a token is. Windows and states go by column."""
    if not split.takes_positions or any(kind.recurrent_states for kind in split.kinds):
        return 0
    windows = [getattr(layer, "sliding_window", None) for layer in DynamicCache(config=split.config).layers]
    windows.append(getattr(split.config, "window_size", None))  # GPT-Neo's, of which its cache knows nothing
    return min(filter(None, windows), default=math.inf)


def _empty_stand_ins(stack: nn.Module) -> None:
    """The blocks' weights keep their shapes, but have no values that could be taken for the real ones."""
    for module in stack.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, torch.Tensor):
                setattr(module, name, torch.empty_like(value, device="meta"))


class _Sealed:
    """A module that never runs here. What would have no effect on it is refused."""

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module | nn.Parameter):
            raise InvalidRequest(
                f"{name} is in a block, and the blocks' weights stay on the peers, so LoRA and the like "
                "can be neither tuned nor loaded here; use prompt tuning. To run an adapter that "
                "the peers serve, open the model with its name as swarm_model's `adapter`"
            )
        super().__setattr__(name, value)

    def register_forward_hook(self, *_: Any, **__: Any) -> NoReturn:
        raise InvalidRequest(
            "the blocks run on the peers, where no hook reaches; use output_hidden_states, "
            "or call model.blocks[a:b] and change the hidden states in between"
        )

    register_forward_pre_hook = register_full_backward_hook = register_forward_hook


@functools.cache
def _sealed(kind: Any) -> Any:
    return type(kind.__name__, (_Sealed, kind), {})
