"""Autograd's way through remote blocks. The client keeps the hidden states, and the peers recompute."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from peerd.protocol import limits
from peerd.protocol.errors import InvalidRequest, TooLong
from peerd.protocol.model import Blocks
from peerd.research.batches import check_finite, from_wire, padded, to_wire, unpadded
from peerd.research.blocking_client import BlockingClient, pipelined

# One sequence's hidden states, by the block that they enter.
States = dict[int, torch.Tensor]


class ThroughBlocks(torch.autograd.Function):
    """Ties the output of `blocks`, which `sequences` already hold, to their input."""

    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        mask: torch.Tensor,
        connection: BlockingClient,
        blocks: Blocks,
        sequences: list[States],
    ) -> torch.Tensor:
        inputs = [{b: t for b, t in states.items() if blocks.start <= b < blocks.end} for states in sequences]
        context.call, context.keys = (connection, blocks), [list(states) for states in inputs]
        context.save_for_backward(mask, *(tensor for states in inputs for tensor in states.values()))
        return padded([states[blocks.end] for states in sequences], mask, hidden)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        connection, blocks = context.call
        if connection.adapter:
            raise InvalidRequest(
                "gradients do not flow through an adapter; open the model without adapter=, or merge "
                f"{connection.adapter.name} with peft's merge_and_unload and serve that model"
            )
        saved = iter(context.saved_tensors)
        mask = next(saved)
        check_finite(f"the gradient of the output of blocks {blocks}", gradient, mask)
        sequences = [{block: next(saved) for block in keys} for keys in context.keys]
        jobs = [
            partial(_backward, connection, blocks, micro_batch)
            for micro_batch in _micro_batches(list(zip(sequences, unpadded(gradient, mask), strict=True)))
        ]
        parts = connection.run(partial(pipelined, jobs, limits.MICRO_BATCHES_IN_FLIGHT))
        return padded(parts, mask, gradient), None, None, None, None


class ThroughSession(torch.autograd.Function):
    """Refuses the gradient, which would otherwise silently stop at the blocks."""

    @staticmethod
    def forward(context: Any, hidden: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        return output.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> None:
        raise InvalidRequest("gradients do not flow through an inference session; call the model outside it")


def _micro_batches(
    sequences: Sequence[tuple[States, torch.Tensor]],
) -> Iterator[list[tuple[States, torch.Tensor]]]:
    """Of whole sequences, and small enough that each leg has one to work on."""
    legs = max((len(states) for states, _ in sequences), default=1)
    most = min(limits.MICRO_BATCH_ROWS, -(-sum(len(gradient) for _, gradient in sequences) // legs))
    batch: list[tuple[States, torch.Tensor]] = []
    rows = 0
    for states, gradient in sequences:
        if batch and rows + len(gradient) > most:
            yield batch
            batch, rows = [], 0
        batch.append((states, gradient))
        rows += len(gradient)
    if batch:
        yield batch


async def _backward(
    connection: BlockingClient, blocks: Blocks, batch: Sequence[tuple[States, torch.Tensor]]
) -> torch.Tensor:
    inputs = [{block: to_wire(tensor) for block, tensor in states.items()} for states, _ in batch]
    gradient = to_wire(torch.cat([gradient for _, gradient in batch]))
    try:
        return from_wire(
            await connection.swarm.blocks.backward(blocks, inputs, gradient, timeout=connection.timeout)
        )
    except TooLong as error:
        if len(batch) == 1:
            message = f"the backward pass of one sequence does not fit: {error.message}"
            raise TooLong(message, error.closed) from None
    halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
    return torch.cat([await _backward(connection, blocks, half) for half in halves])
