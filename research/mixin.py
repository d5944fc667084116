"""What a swarm's model has beyond its family's own class."""

import functools
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from transformers.models.auto.tokenization_auto import AutoTokenizer

from peerd.protocol.errors import InvalidRequest
from peerd.research.batches import INTEGERS, check_form, checked_mask
from peerd.research.blocks import SwarmBlocks
from peerd.research.session import InferenceSession, active_session


class SwarmModel:
    """Made by `swarm_model`, as the first base of a subclass of the family's causal language model."""

    blocks: SwarmBlocks
    folder: Path  # of the checkpoint's small files
    has_warned_of_padding = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends its calls and sessions in order."""
        self.blocks.connection.close()

    @functools.cached_property
    def tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)

    def inference_session(self, max_length: int | None = None) -> InferenceSession:
        """Keeps the attention cache on the peers between calls, for `max_length` positions a sequence."""
        return self.blocks.inference_session(max_length)

    def gradient_checkpointing_enable(self, *_: Any, **__: Any) -> None:
        """The peers always recompute."""

    def save_pretrained(self, *_: Any, **__: Any) -> NoReturn:
        raise InvalidRequest(
            "the blocks' weights stay on the peers, so this would save a model without them. Save a tuned "
            "prompt with its peft model's save_pretrained, or the local weights with "
            'torch.save(model.state_dict(), path) and, in a Trainer, save_strategy="no"'
        )

    def generate(
        self, inputs: Any = None, *arguments: Any, session: InferenceSession | None = None, **options: Any
    ) -> Any:
        """In a session it goes on from the last call, and returns only `inputs` and the new tokens."""
        ids = options.get("input_ids") if inputs is None else inputs
        if ids is not None and options.get("inputs_embeds") is None:
            check_form("input_ids", ids, ("batch", "positions"), INTEGERS)
        generate = functools.partial(super().generate, **options)  # type: ignore[misc]
        if options.get("cache") is not None or options.get("past_key_values") is not None:
            return generate(inputs, *arguments)
        session = active_session(self.blocks.connection, self.blocks.span) if session is None else session
        if session is not None:
            return self._go_on(session, inputs, arguments, options)
        if options.get("use_cache") is False:
            return generate(inputs, *arguments)
        with self.inference_session() as session:
            session.is_for_one_call = True
            return generate(inputs, *arguments, cache=session, use_cache=True)

    def _validate_generated_length(self, generation_config: Any, input_ids_length: int, *rest: Any) -> None:
        """The one place where transformers has settled how many tokens are to come."""
        super()._validate_generated_length(generation_config, input_ids_length, *rest)  # type: ignore[misc]
        session = active_session(self.blocks.connection, self.blocks.span)
        if session and session.is_for_one_call:
            session.new_tokens = generation_config.max_length - input_ids_length

    def _go_on(
        self, session: InferenceSession, ids: Any, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        if not isinstance(session, InferenceSession):
            raise InvalidRequest(f"session is a {type(session).__name__}; use model.inference_session()")
        if options.get("inputs_embeds") is not None:
            raise InvalidRequest(
                "generate goes on from token ids in a session; give inputs_embeds outside one"
            )
        ids = options.pop("input_ids", None) if ids is None else ids
        with session.retold():
            parts = [session.transcript] if session.transcript else []
            earlier = parts[0][0].shape[1] if parts else 0
            if ids is not None:
                check_form("input_ids", ids, (len(parts[0][0]) if parts else "batch", "positions"), INTEGERS)
                parts.append((ids, checked_mask(options.get("attention_mask"), *ids.shape).to(ids)))
            if not parts:
                raise InvalidRequest("this session has nothing to go on from; give its first call input_ids")
            ids, mask = (torch.cat(each, dim=1) for each in zip(*parts, strict=True))
            options |= {"attention_mask": mask, "cache": session, "use_cache": True}
            result: Any = super().generate(ids, *arguments, **options)  # type: ignore[misc]
            whole = result if isinstance(result, torch.Tensor) else result.sequences
            mask = mask.repeat_interleave(len(whole) // len(mask), dim=0)
            session.transcript = whole, torch.cat([mask, torch.ones_like(whole[:, mask.shape[1] :])], dim=1)
        if result is whole:
            return whole[:, earlier:].clone()
        result.sequences = whole[:, earlier:].clone()
        return result
