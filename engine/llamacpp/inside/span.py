"""A span in llama.cpp, with its sequences."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby

import llama_cpp
import numpy as np

from peerd.engine.backend import Floats
from peerd.engine.finite import all_finite
from peerd.engine.llamacpp import messages
from peerd.engine.llamacpp.inside.context import Context, Rows, Stretch
from peerd.engine.llamacpp.inside.library import LlamaError
from peerd.engine.llamacpp.inside.model import Embedding, ReadChunk, load_model
from peerd.engine.llamacpp.inside.sequences import SequenceCache
from peerd.engine.llamacpp.inside.survey import Survey, survey
from peerd.engine.llamacpp.messages import BATCH_ROWS, HEAD_ROWS, Done, Failed, Load, Loaded, Shared, Step
from peerd.engine.llamacpp.sizes import MASK_BYTES, CacheCosts, paging
from peerd.engine.outputs import Outputs
from peerd.engine.rewinding.snapshots import LONGEST_WINDOW, RECURRENT_SNAPSHOTS, WINDOW_SNAPSHOTS, Snapshots
from peerd.engine.rewinding.state import ReplayingState, State
from peerd.protocol.model import Blocks

_INPUT_PAGE = 64


class Span:
    def __init__(self, load: Load, shared: Shared, read: ReadChunk) -> None:
        self._load, self._shared, self._width = load, shared, shared.rows.shape[1]
        self._model = load_model(load, read)
        self._survey = found = survey(self._model, load.threads)
        self._snapshots, costs = _keeping(found, self._width)
        pages, page = paging(load.cache_bytes, costs)
        self.loaded = Loaded(pages, page)
        self._context = Context(
            self._model,
            load.threads,
            cells=pages * page + BATCH_ROWS,
            sequences=pages + 1,
            full_windows=found.window > LONGEST_WINDOW,
        )
        self._scratch = pages  # the slot for what belongs to no sequence
        self._states: dict[int, State[SequenceCache]] = {}
        if load.table and not load.whole_only:
            self._embedding = Embedding(load.table, self._width, found.table, read)
            self._embedding_scale = self._measure_scale()

    def answer(self, request: messages.Request) -> Done | Failed:
        try:
            for number in request.dropped:
                if state := self._states.pop(number, None):
                    state.cache.truncate(0)
            return self._answer(request)
        except LlamaError as error:
            self._empty()
            return Failed(str(error))

    def close(self) -> None:
        self._context.close()
        llama_cpp.llama_model_free(self._model)

    def _answer(self, request: messages.Request) -> Done:
        match request:
            case messages.Forward():
                return self._forward(request.steps)
            case messages.Head(rows=count):
                entry = b"result_norm" if self._load.whole_only else self._load.outputs[-1]
                self._apart(Stretch(entry), self._shared.rows[:count])
                self._context.copy_logits(self._shared.logits[:count])
            case messages.Truncate():
                self._state(request.sequence, request.length).truncate(request.length)
            case messages.CopyPrefix():
                source = self._state(request.source, request.length)
                self._state(request.target, 0).copy_prefix(source, request.length)
            case messages.CatchUp():
                state = self._state(request.sequence, request.position)
                state.truncate(request.position)
                return Done(lacked=state.catch_up(request.position, request.most))
        return Done()

    def _state(self, sequence: messages.Sequence, length: int) -> State[SequenceCache]:
        """`length` is how many positions it must hold."""
        if sequence.number not in self._states:
            taken = {state.cache.slot for state in self._states.values()}
            slot = next((slot for slot in range(self._scratch) if slot not in taken), None)
            if length or slot is None:
                raise LlamaError("a cache was lost" if length else "llama.cpp ran out of sequences")
            cache = SequenceCache(self._context, self._survey, slot, partial(self._replay, sequence.blocks))
            state: State[SequenceCache] = State(sequence.blocks, cache)
            if self._snapshots is not None:
                inputs = Outputs(1 if self._load.whole_only else self._width, _INPUT_PAGE)
                state = ReplayingState(sequence.blocks, cache, inputs, Snapshots(self._snapshots))
            self._states[sequence.number] = state
        return self._states[sequence.number]

    def _forward(self, steps: list[Step]) -> Done:
        def batch_of(step: Step) -> tuple[Blocks, int]:
            keys = {"any": 0, "of one length": step.count, "none": step.sequence.number}
            return step.sequence.blocks, keys[self._survey.batches]

        end = logits = 0
        for _, group in groupby(steps, batch_of):
            alike = list(group)
            start, end = end, end + sum(step.count for step in alike)
            logits = self._run(alike, self._shared.rows[start:end], is_last=alike[-1] is steps[-1])
        if all_finite(self._shared.rows[:end]):
            return Done(logits=logits)
        self._empty()  # attention multiplies the cells that it masks by zero, which does not remove a NaN
        return Done(emptied="llama.cpp's cache was emptied after values that were not finite")

    def _run(self, steps: list[Step], rows: Floats, *, is_last: bool) -> int:
        """Returns for how many rows it made logits too. For few rows that is cheaper than another pass."""
        states = [self._state(step.sequence, step.position) for step in steps]
        end = 0
        for step, state in zip(steps, states, strict=True):
            inputs = self._inputs(step, rows[end : (end := end + step.count)])
            state.truncate(step.position)
            state.begin(step.position, inputs, step.prompt)
        blocks, load = steps[0].sequence.blocks, self._load
        with_head = is_last and load.has_head and blocks.end == load.blocks.end and len(rows) <= HEAD_ROWS
        with_head &= len(load.outputs) == load.blocks.count  # padding would come between
        batch = [Rows(s.cache.slot, step.position, step.count) for step, s in zip(steps, states, strict=True)]
        ids = [token for step in steps for token in step.ids or ()] if load.whole_only else ()
        self._context.run(batch, self._stretch(blocks, stops=not with_head), rows, ids)
        for step, state in zip(steps, states, strict=True):
            state.cache.length = step.position + step.count
            state.end()
        if with_head:
            self._context.copy_logits(self._shared.logits[: len(rows)])
        return len(rows) * with_head

    def _inputs(self, step: Step, rows: Floats) -> Floats:
        """What a replay would need. If the model takes only tokens, that is their ids, as one column."""
        if self._load.whole_only:
            return np.array(step.ids, np.float32)[:, None]
        if step.ids is not None:
            self._embedding.look_up(step.ids, rows)
            rows *= self._embedding_scale
        return rows

    def _replay(self, blocks: Blocks, batch: Rows, inputs: Floats) -> None:
        ids: Sequence[int] = ()
        if self._load.whole_only:
            ids, inputs = inputs[:, 0].astype(int).tolist(), np.empty((len(inputs), self._width), np.float32)
        self._context.run([batch], self._stretch(blocks), inputs, ids)

    def _stretch(self, blocks: Blocks, *, stops: bool = True) -> Stretch:
        if self._load.whole_only:
            return Stretch(b"", b"result_norm", stops)
        start, end = blocks.start - self._load.blocks.start, blocks.end - self._load.blocks.start
        entry = self._load.outputs[start - 1] if start else self._survey.first_input
        return Stretch(entry, self._load.outputs[end - 1], stops)

    def _apart(self, stretch: Stretch, rows: Floats) -> None:
        """For a stretch that has no cache."""
        self._context.run([Rows(self._scratch, 0, len(rows))], stretch, rows)
        self._context.remove(self._scratch)

    def _measure_scale(self) -> np.float32:
        """By which the model multiplies its embedding's rows."""
        rows = np.ones((2, self._width), np.float32)
        if self._survey.lookup != self._survey.first_input:
            rows[1, 1::2] = -2
            given = rows.copy()
            self._apart(Stretch(self._survey.lookup, self._survey.first_input), rows)
            if not np.array_equal(rows, given * rows[0, 0]):
                raise LlamaError("the model does more to its embedding than scale it")
        return np.float32(rows[0, 0])

    def _empty(self) -> None:
        self._states.clear()
        llama_cpp.llama_memory_clear(self._context.memory, True)


def _keeping(found: Survey, width: int) -> tuple[int | None, CacheCosts]:
    """How many snapshots a sequence keeps, or None if it forgets nothing; and what it all costs."""
    window = found.window if found.window <= LONGEST_WINDOW else 0
    cell = found.cell_bytes + (0 if window else found.window_cell_bytes) + MASK_BYTES + 4 * width
    if not (found.recurrent or found.window):
        return None, CacheCosts(cell, 0)
    snapshots = RECURRENT_SNAPSHOTS if found.recurrent else WINDOW_SNAPSHOTS if window else 0
    partial_bytes = found.state_bytes + window * found.window_cell_bytes
    return snapshots, CacheCosts(cell + 4 * width, partial_bytes * (1 + snapshots))
