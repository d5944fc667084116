"""Gradients by torch's autograd, with a graph for each block and sequence.

A long sequence goes through attention in chunks of queries, last to first. Each chunk hands the gradients
of the earlier keys and values to the chunks that made them, so memory stays linear in the length.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import structlog
import torch

from peerd.engine.backend import Floats
from peerd.engine.gradients import Costs, Sliced
from peerd.engine.torch.frozen import FrozenProducts
from peerd.engine.torch.numerics import Numerics, is_out_of_memory
from peerd.engine.torch.state import KeysValues, TorchState
from peerd.engine.torch.structure import SplitModel
from peerd.protocol.model import Blocks

log = structlog.get_logger()

CHUNK_TOKENS = 256
# A graph is measured on this many tokens. A shorter one may take more for each, so it is not kept.
PROBE_TOKENS = 16
# Float32 copies of a chunk's scores that attention may keep for the way back, and make on that way.
KEPT_SCORES, PASSING_SCORES = 2, 3

# Runs one block on [1, tokens, width], which follow what the state holds. None means no cache at all.
RunBlock = Callable[[int, torch.Tensor, TorchState | None], torch.Tensor]


class History(TorchState):
    """The keys and values before a chunk, which autograd can follow, and then those of the chunk."""

    def __init__(self, block: int, length: int, past: Sequence[torch.Tensor]) -> None:
        super().__init__(Blocks(block, block + 1), 1)
        self.length = length
        self.past = [each[:, :, :length].detach().requires_grad_() for each in past] if length else []
        self.whole: Sequence[torch.Tensor] = ()

    def write(self, block: int, keys: torch.Tensor, values: torch.Tensor) -> KeysValues:
        if self.past:
            keys, values = torch.cat([self.past[0], keys], 2), torch.cat([self.past[1], values], 2)
        self.whole = (keys, values)
        return keys, values


@dataclass(frozen=True, slots=True)
class Graph:
    inputs: Sequence[torch.Tensor]  # the hidden states, then any earlier keys and values
    outputs: Sequence[torch.Tensor]  # the hidden states, then any keys and values up to their end


@dataclass(slots=True)
class TorchRecord:
    hidden: Floats
    output: Floats
    # Both by the first row of a sequence, which has one or the other, or neither.
    graphs: dict[int, Graph] = field(default_factory=dict)
    cached: dict[int, Sequence[torch.Tensor]] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Differentiable:
    """A span's blocks. Grad mode and autograd's other settings never outlast one of these methods."""

    split: SplitModel
    numerics: Numerics
    dtype: torch.dtype
    run_block: RunBlock

    def chunks(self, block: int, first: int, end: int) -> list[tuple[int, int]]:
        starts = range(first, end, CHUNK_TOKENS) if self._only_attends(block) else [first]
        return list(pairwise([*starts, end]))

    def graph(self, block: int, hidden: Floats, position: int, cached: Sequence[torch.Tensor]) -> Graph:
        products = contextlib.nullcontext() if self.numerics.quantize == "none" else FrozenProducts()
        with torch.inference_mode(False), torch.enable_grad(), products:
            inputs = self._tensor(hidden).requires_grad_()
            history = History(block, position, cached)
            # A copy, since a block may change its input in place.
            output = self.run_block(block, inputs.clone(), history if self._only_attends(block) else None)
        return Graph([inputs, *history.past], [output, *history.whole])

    def back(
        self, graph: Graph, gradient: Floats, later: Sequence[torch.Tensor]
    ) -> tuple[Floats, Sequence[torch.Tensor]]:
        """`later` has what later chunks add to the gradients of the keys and values."""
        given = [self._tensor(gradient), *later]
        inputs, *earlier = torch.autograd.grad(graph.outputs[: len(given)], graph.inputs, given)
        return _to_floats(inputs), earlier

    def _only_attends(self, block: int) -> bool:
        kind = self.split.kinds[block]
        return kind.attends and not kind.recurrent_states

    def _tensor(self, rows: Floats) -> torch.Tensor:
        return torch.tensor(rows[None], dtype=self.dtype, device=self.numerics.device)


@dataclass(frozen=True, slots=True)
class TorchTape:
    span: Differentiable
    sequences: Sequence[tuple[int, int]]

    def record(self, block: int, hidden: Floats) -> Sliced[TorchRecord]:
        record = TorchRecord(hidden, np.empty_like(hidden))
        for first, last in self.sequences:
            chunks = self.span.chunks(block, first, last)
            for start, end in chunks:
                graph = self.span.graph(block, hidden[start:end], start - first, record.cached.get(first, ()))
                record.output[start:end] = _to_floats(graph.outputs[0])
                if len(chunks) > 1:
                    record.cached[first] = [each.detach() for each in graph.outputs[1:]]
                elif end - start >= PROBE_TOKENS:
                    record.graphs[first] = Graph(graph.inputs, graph.outputs[:1])
                del graph
                yield
        return record

    def output(self, block: int, record: TorchRecord) -> Sliced[Floats]:
        yield
        return record.output

    def gradient(self, block: int, record: TorchRecord, gradient: Floats) -> Sliced[Floats]:
        result = np.empty_like(gradient)
        for first, last in self.sequences:
            # Small gradients would vanish in float16. Scaling by a power of two changes no digit.
            exponent = np.frexp(np.abs(gradient[first:last]).max())[1]
            later: Sequence[torch.Tensor] = ()
            for start, end in reversed(self.span.chunks(block, first, last)):
                graph = record.graphs.pop(first, None) or self.span.graph(
                    block, record.hidden[start:end], start - first, record.cached.get(first, ())
                )
                scaled, later = self.span.back(graph, np.ldexp(gradient[start:end], -exponent), later)
                with np.errstate(over="ignore"):  # The caller raises.
                    result[start:end] = np.ldexp(scaled, exponent)
                del graph
                yield
        return result


@dataclass(frozen=True, slots=True)
class TorchGradients:
    span: Differentiable
    costs: Costs

    def new_tape(self, lengths: Sequence[int]) -> TorchTape:
        return TorchTape(self.span, list(pairwise(accumulate(lengths, initial=0))))


def try_gradients(span: Differentiable, blocks: Blocks, model: torch.nn.Module) -> TorchGradients | None:
    """Takes a few tokens there and back through each design of block, and measures what that keeps."""
    split = span.split
    designs = {split.designs[block]: block for block in range(blocks.start, blocks.end)}
    noise = np.random.default_rng(0).standard_normal((PROBE_TOKENS, split.width), np.float32)
    most = 0
    try:
        for block in designs.values():
            with _saved_storages(model) as saved:
                span.graph(block, noise, 0, ())
            most = max(most, sum(storage.nbytes() for storage in saved.values()))
            # On a graph of its own, since the hooks turn off autograd's check for changes made in place.
            if not np.isfinite(span.back(span.graph(block, noise, 0, ()), noise, ())[0]).all():
                raise FloatingPointError("its gradients are not finite")
    except Exception as error:  # A family that autograd cannot follow can fail in any way at all.
        if is_out_of_memory(error):
            raise
        log.warning("this model gives no gradients here, so it cannot be tuned", reason=str(error)[:300])
        return None
    scores = 4 * CHUNK_TOKENS * getattr(split.config, "num_attention_heads", 0)
    # Beside the graph: its input and output, as arrays and as tensors.
    record = -(-most // PROBE_TOKENS) + KEPT_SCORES * scores + 4 * 4 * split.width
    return TorchGradients(span, Costs(split.width, record, record + PASSING_SCORES * scores, PROBE_TOKENS))


@contextlib.contextmanager
def _saved_storages(model: torch.nn.Module) -> Iterator[dict[int, Any]]:
    """Collects the memory that graphs keep, apart from the weights."""
    weights = {each.untyped_storage().data_ptr() for each in model.parameters() if _is_plain(each)}
    saved: dict[int, Any] = {}

    def note(tensor: torch.Tensor) -> None:
        if _is_plain(tensor) and (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved[storage.data_ptr()] = storage

    with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
        yield saved


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _to_floats(tensor: torch.Tensor) -> Floats:
    floats: Floats = tensor[0].detach().cpu().float().numpy()
    return floats
