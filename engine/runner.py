"""The engine over any backend: checks inputs, batches them, keeps outputs and samples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

import msgspec
import numpy as np

from peerd.engine.backend import Backend, Floats, Segment, SequenceState
from peerd.engine.files.weights import STORAGE, from_float32, to_float32
from peerd.engine.finite import all_finite
from peerd.engine.gradients import Gradients, Sliced, in_slices, through_blocks
from peerd.engine.outputs import Outputs
from peerd.engine.sampler import Ids, sample, score
from peerd.engine.tally import Tallies
from peerd.protocol import limits
from peerd.protocol.engine import Check, Outcome, Work
from peerd.protocol.model import Adapters, Blocks, ModelInfo, Scores, Tensor

if TYPE_CHECKING:
    from peerd.engine.chat.grammar import Follower


@dataclass(slots=True)
class LegCache:
    blocks: Blocks
    state: SequenceState
    outputs: Outputs
    adapter: str | None
    follower: "Follower | None" = None
    tallies: Tallies = field(default_factory=Tallies)

    def rewind(self, position: int) -> None:
        """Forgets all that it learnt from the tokens from `position` on."""
        self.outputs.truncate(position)
        self.tallies.rewind(position)
        if self.follower is not None:
            self.follower.rewind(position)


class Runner:
    """Raises ValueError for a malformed work, before any cache changes, and FloatingPointError for
    results that are not finite. After any error, each cache still holds what came before its work.
    """

    def __init__(
        self,
        backend: Backend,
        model: ModelInfo,
        follow: Callable[[str, Check], "Follower"],
        adapters: Adapters = (),
    ) -> None:
        self.info = msgspec.structs.replace(backend.info, adapters=adapters)
        self._backend = backend
        self._width = backend.width
        self._model = model
        self._follow = follow

    @property
    def outage(self) -> str | None:
        return self._backend.outage

    def new_cache(self, blocks: Blocks, adapter: str | None = None) -> LegCache:
        if not self.info.blocks.covers(blocks):
            raise ValueError(f"blocks {blocks} are not within this span, {self.info.blocks}")
        if adapter and all(each.digest != adapter for each in self.info.adapters):
            raise ValueError(f"this span has no adapter {adapter}")
        outputs = Outputs(self._width, self.info.cache.page)
        return LegCache(blocks, self._backend.new_state(blocks, adapter), outputs, adapter)

    def copy_prefix(self, source: LegCache, target: LegCache, length: int) -> None:
        if (source.blocks, source.adapter) != (target.blocks, target.adapter) or target.outputs.length:
            raise ValueError("a prefix can be copied only into an empty cache of the same blocks and adapter")
        if not 0 <= length <= source.outputs.length:
            raise ValueError(f"cannot copy {length} positions from a cache of {source.outputs.length}")
        self._backend.copy_prefix(source.state, target.state, length)
        target.outputs.copy_prefix(source.outputs, length)

    def truncate(self, cache: LegCache, length: int) -> None:
        if length < 0:
            raise ValueError(f"cannot keep {length} positions")
        length = min(length, cache.outputs.length)
        self._backend.truncate(cache.state, length)
        cache.outputs.truncate(length)
        cache.follower, cache.tallies = None, Tallies()

    def prepare(self, grammar: str, check: Check) -> "Follower":
        return self._follow(grammar, check)

    def run(self, batch: Sequence[Work]) -> list[Outcome]:
        if len(batch) > 1 and len({id(work.cache) for work in batch}) < len(batch):
            raise ValueError("two works of one batch share a cache")
        for work in batch:
            self._check(work)
        waiting = self._compute([work for work in batch if work.position < len(work.tokens)])
        ready = [work for work in batch if id(work) not in waiting]
        prompt_scores = {id(work): self._prompt_scores(work) for work in ready}
        logits: Iterator[Floats] = iter(self._logits(ready))
        outcomes = []
        for work in batch:
            if id(work) in waiting:
                outcomes.append(Outcome(catching_up=True))
                continue
            end = len(work.tokens)
            hidden = None
            if work.outputs:
                rows = from_float32(work.cache.outputs.read(end - work.outputs, end), self.info.dtype)
                hidden = Tensor(self.info.dtype, rows.shape, rows.tobytes())
            positions = range(end - work.samples + 1, end + 1)
            sampled: list[int] = []
            scores, wanted = [], True
            for position, row in zip(positions, logits, strict=False):
                # Nobody uses what follows a wrong guess, which may well have broken the grammar.
                wanted = wanted and (not sampled or sampled[-1] == work.tokens[position - 1])
                allowed = self._allowed(work, position) if wanted else None
                sampled.append(sample(row, work.sampling, work.tokens, position, allowed, work.cache.tallies))
                if work.sampling.logprobs is not None:
                    scores.append(score(row, sampled[-1], work.sampling.logprobs))
            outcomes.append(Outcome(hidden, sampled, scores, prompt_scores=prompt_scores[id(work)]))
        return outcomes

    def ample_backward_bytes(self, blocks: Blocks, tokens: int) -> int:
        return self._gradients().costs.ample(blocks.count, tokens)

    def backward(
        self, blocks: Blocks, lengths: Sequence[int], hidden: Tensor, gradient: Tensor, budget: int
    ) -> Sliced[Tensor]:
        gradients, count = self._gradients(), sum(lengths)
        if not (blocks.count > 0 and self.info.blocks.covers(blocks)):
            raise ValueError(f"blocks {blocks} are not within this span, {self.info.blocks}")
        if not lengths or min(lengths) < 1 or max(lengths) > self._model.context:
            raise ValueError(f"lengths must lie between 1 and the model's context of {self._model.context}")
        records = gradients.costs.records_within(budget, blocks.count, count)
        rows = []
        for name, tensor in ("hidden states", hidden), ("gradients", gradient):
            rows.append(self._floats(name, tensor, slice(None)))
            if len(rows[-1]) != count:
                raise ValueError(f"{name} have {len(rows[-1])} rows, but the lengths add up to {count}")
        result = yield from in_slices(through_blocks(gradients.new_tape(lengths), blocks, records, *rows))
        return Tensor("float32", result.shape, result.tobytes())

    def close(self) -> None:
        self._backend.close()

    def _gradients(self) -> Gradients:
        if self._backend.gradients is None:
            raise ValueError("these blocks cannot be differentiated")
        return self._backend.gradients

    def _allowed(self, work: Work, position: int) -> Ids | None:
        cache: LegCache = work.cache
        if (grammar := work.sampling.grammar) is None:
            return None
        if cache.follower is None or cache.follower.grammar != grammar:
            cache.follower = cast("Follower", work.compiled).fresh()
        return cache.follower.allowed(work.tokens, work.sampling.answer_start, position)

    def _check(self, work: Work) -> None:
        cache: LegCache = work.cache
        end = len(work.tokens)
        if not 0 <= min(work.position, end) <= cache.outputs.length:
            raise ValueError(f"position {work.position} leaves a gap: the cache holds {cache.outputs.length}")
        if end > self._model.context:
            raise ValueError(f"{end} tokens are beyond the model's context of {self._model.context}")
        if not (0 <= work.outputs <= end and 0 <= work.samples <= end):
            raise ValueError(f"{end} tokens cannot give {work.outputs} outputs and {work.samples} samples")
        if work.scored and not 0 < work.scored.start < work.scored.stop <= end:
            raise ValueError(f"{end} tokens cannot give the scores of {work.scored}")
        if (work.samples or work.scored) and cache.blocks.end != self._model.blocks:
            raise ValueError(f"blocks {cache.blocks} do not end the model, so they cannot sample")

    def _compute(self, batch: list[Work]) -> set[int]:
        """Returns the `id` of each work that is left waiting, so that no replay makes a call long."""
        segments = [self._segment(work) for work in batch]
        waiting, allowance = set(), limits.STEP_TOKENS
        for work in batch:
            work.cache.rewind(work.position)
            if work.may_wait and (
                lacked := self._backend.catch_up(work.cache.state, work.position, allowance)
            ):
                waiting.add(id(work))
                allowance = max(0, allowance - lacked)
        segments = [segment for work, segment in zip(batch, segments, strict=True) if id(work) not in waiting]
        ready = [work for work in batch if id(work) not in waiting]
        for work, hidden in zip(ready, self._backend.forward(segments) if ready else (), strict=True):
            if not all_finite(hidden):
                raise FloatingPointError(f"blocks {work.cache.blocks} gave values that are not finite")
            work.cache.outputs.append(hidden)
        return waiting

    def _segment(self, work: Work) -> Segment:
        ids = work.tokens[work.position :]
        if max(ids) < 0 and work.hidden is not None:
            return Segment(
                work.cache.state, work.position, [0] * len(ids), self._inputs(work, len(ids)), work.room
            )
        if min(ids) < 0 or max(ids) >= self._model.vocabulary:
            raise ValueError(f"a token id is outside the vocabulary of {self._model.vocabulary}")
        hidden = self._inputs(work, len(ids)) if work.cache.blocks.start else None
        return Segment(work.cache.state, work.position, ids, hidden, work.room, work.sampling.answer_start)

    def _inputs(self, work: Work, count: int) -> Floats:
        tensor = work.hidden
        if tensor is None:
            raise ValueError(f"blocks {work.cache.blocks} need hidden states")
        first = work.position - work.hidden_position
        hidden = self._floats("hidden states", tensor, slice(first, first + count))
        if first < 0 or len(hidden) < count:
            raise ValueError(f"hidden states do not cover positions {work.position}:{work.position + count}")
        return hidden

    def _floats(self, name: str, tensor: Tensor, rows: slice) -> Floats:
        storage = STORAGE.get(tensor.dtype)
        if storage is None:
            raise ValueError(f"{name} cannot have the dtype {tensor.dtype!r}")
        if len(tensor.shape) != 2 or tensor.shape[1] != self._width:
            raise ValueError(f"{name} have the shape {tensor.shape}, not (rows, {self._width})")
        if len(tensor.data) != tensor.shape[0] * self._width * storage.itemsize:
            raise ValueError(f"{len(tensor.data)} bytes do not fill the shape {tensor.shape}")
        floats = to_float32(np.frombuffer(tensor.data, storage).reshape(tensor.shape)[rows])
        if not all_finite(floats):
            raise ValueError(f"{name} hold values that are not finite")
        return floats

    def _logits(self, batch: Sequence[Work]) -> Floats | tuple[()]:
        rows = [
            work.cache.outputs.read(len(work.tokens) - work.samples, len(work.tokens))
            for work in batch
            if work.samples
        ]
        if not rows:
            return ()
        return self._head(rows[0] if len(rows) == 1 else np.concatenate(rows))

    def _prompt_scores(self, work: Work) -> list[Scores]:
        if not (scored := work.scored):
            return []
        logits = self._head(work.cache.outputs.read(scored.start - 1, scored.stop - 1))
        return [score(row, work.tokens[at], work.rivals) for at, row in zip(scored, logits, strict=True)]

    def _head(self, outputs: Floats) -> Floats:
        logits = self._backend.logits(outputs)
        if not all_finite(logits):
            raise FloatingPointError("the output head gave values that are not finite")
        return logits
