"""A range of the swarm's blocks as a torch module."""

from functools import partial
from typing import Any

import torch
from torch import nn

from peerd.protocol import limits
from peerd.protocol.errors import InvalidRequest
from peerd.protocol.model import Blocks
from peerd.protocol.requests.hidden_states import Taps
from peerd.protocol.requests.options import check_number
from peerd.research.autograd import States, ThroughBlocks
from peerd.research.batches import (
    FLOATS,
    check_finite,
    check_form,
    checked_mask,
    from_wire,
    to_wire,
    unpadded,
)
from peerd.research.blocking_client import BlockingClient, pipelined
from peerd.research.session import InferenceSession, active_session


class SwarmBlocks(nn.Module):
    """Maps hidden states of [batch, positions, width] to those after its last block. It has no parameters."""

    def __init__(self, connection: BlockingClient, span: Blocks, width: int) -> None:
        super().__init__()
        self.connection = connection
        self.span = span
        self.width = width

    def __len__(self) -> int:
        return self.span.count

    def __getitem__(self, key: int | slice) -> "SwarmBlocks":
        if isinstance(key, int) and not -len(self) <= key < len(self):
            raise IndexError(f"index {key} is outside the {len(self)} blocks {self.span}; they count from 0")
        chosen = range(self.span.start, self.span.end)[key]
        chosen = range(chosen, chosen + 1) if isinstance(chosen, int) else chosen
        if chosen.step != 1:
            raise InvalidRequest("a range of blocks has no step; call the blocks one after another")
        span = Blocks(chosen.start, max(chosen.start, chosen.stop))
        return SwarmBlocks(self.connection, span, self.width)

    def extra_repr(self) -> str:
        return str(self.span)

    def inference_session(self, max_length: int | None = None) -> InferenceSession:
        max_length = None if max_length is None else check_number("max_length", max_length)
        return InferenceSession(self.connection, self.span, self.width, max_length)

    def forward(self, hidden_states: torch.Tensor, attention_mask: Any = None) -> torch.Tensor:
        if session := active_session(self.connection, self.span):
            return session.step(hidden_states, attention_mask)
        check_form("hidden_states", hidden_states, ("batch", "positions", self.width), FLOATS)
        mask = checked_mask(attention_mask, *hidden_states.shape[:2])
        return self.outputs(hidden_states, mask, each=False)[-1] if len(self) else hidden_states

    def outputs(self, hidden: torch.Tensor, mask: torch.Tensor, *, each: bool) -> list[torch.Tensor]:
        """The hidden states after each block, or only after the last."""
        check_finite(f"the input of block {self.span.start}", hidden, mask)
        differentiable = torch.is_grad_enabled() and hidden.requires_grad
        taps: Taps = "blocks" if each else "legs" if differentiable else "last"
        jobs = [partial(self._forward, rows, taps) for rows in unpadded(hidden, mask)]
        sequences = self.connection.run(partial(pipelined, jobs, limits.SEQUENCES_IN_FLIGHT))
        # A chain, so that the gradient at each output includes what comes from the blocks after it.
        links = [Blocks(b, b + 1) for b in range(self.span.start, self.span.end)] if each else [self.span]
        return [
            hidden := ThroughBlocks.apply(hidden, mask, self.connection, link, sequences)  # type: ignore[no-untyped-call]
            for link in links
        ]

    async def _forward(self, rows: torch.Tensor, taps: Taps) -> States:
        connection = self.connection
        states = await connection.swarm.blocks.forward(
            self.span, to_wire(rows), taps=taps, adapter=connection.adapter, timeout=connection.timeout
        )
        return {self.span.start: rows} | {block: from_wire(tensor) for block, tensor in states.items()}
