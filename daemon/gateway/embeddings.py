"""Embeds a request's inputs, for every dialect. Requests take turns at one thread, a batch at a time."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import trio
from numpy.typing import NDArray

from peerd.actors.world import Offload
from peerd.daemon.gateway.error_bodies import ApiError, busy, invalid
from peerd.engine.embedding.inputs import Row, batches
from peerd.protocol import limits
from peerd.protocol.errors import SwarmError
from peerd.protocol.lifetime import ungrouped

if TYPE_CHECKING:  # it imports torch
    from peerd.engine.embedding.encoder import Encoder

Result = TypeVar("Result")

_TOKENIZED_AT_ONCE = 2**16  # characters or ids


class Embedded(NamedTuple):
    vectors: NDArray[np.float32]  # one row for each input
    tokens: int  # in all


class Embeddings:
    def __init__(self, name: str, encoder: "Encoder", thread: Offload, draining: trio.Event) -> None:
        self.name = name  # as the owner gave it
        self.width = encoder.width
        self.max_tokens = encoder.inputs.max_tokens
        self._encoder = encoder
        self._thread = thread
        self._turn = trio.StrictFIFOLock()
        self._requests = 0
        self._draining = draining
        self._stopped = False

    async def embed(
        self, inputs: Sequence[str] | Sequence[list[int]], *, truncate: bool, dimensions: int | None
    ) -> Embedded:
        """Raises ApiError, with "input" or "dimensions" as its param."""
        if len(inputs) > limits.EMBEDDING_INPUTS:
            most = f"{limits.EMBEDDING_INPUTS:,}"
            raise invalid("input", f"input has {len(inputs):,} items; send at most {most} in a request")
        if dimensions is not None and not 1 <= dimensions <= self.width:
            raise invalid("dimensions", f"dimensions must be from 1 to {self.width} for {self.name}")
        if self._draining.is_set():
            raise _stopping()
        if self._requests >= limits.EMBEDDING_REQUESTS:
            raise busy(f"this gateway is embedding for {limits.EMBEDDING_REQUESTS} requests")
        self._requests += 1
        try:
            rows = await self._tokenize(inputs, truncate)
            vectors = np.empty((len(rows), dimensions or self.width), np.float32)
            for batch in batches(rows):
                whole = await self._in_turn(partial(self._encoder.encode, [rows[index] for index in batch]))
                vectors[batch] = whole if dimensions is None else _unit(whole[:, :dimensions])
        finally:
            self._requests -= 1
        if not np.isfinite(vectors).all():
            raise ApiError(500, "internal", f"{self.name} gave values that are not finite; check its weights")
        return Embedded(vectors, sum(len(row.tokens) for row in rows))

    async def stop(self) -> None:
        """Ends every request with a 503, and returns once the thread is idle for good."""
        self._stopped = True
        with trio.CancelScope(shield=True):
            async with self._turn:
                pass

    async def _tokenize(self, inputs: Sequence[str] | Sequence[list[int]], truncate: bool) -> list[Row]:
        rows: list[Row] = []

        def tokenize_some(_: object) -> None:
            size = 0
            while (index := len(rows)) < len(inputs) and size < _TOKENIZED_AT_ONCE:
                name = f"input[{index}]" if len(inputs) > 1 else "input"
                rows.append(self._encoder.inputs.row(inputs[index], name, truncate=truncate))
                size += len(inputs[index])

        tokens = 0
        while (done := len(rows)) < len(inputs):
            try:
                await self._in_turn(tokenize_some)
            except SwarmError as error:
                refusal = ApiError.of(error)
                raise ApiError(refusal.status, refusal.code, refusal.message, "input") from None
            if (tokens := tokens + sum(len(row.tokens) for row in rows[done:])) > limits.EMBEDDING_TOKENS:
                most = f"{limits.EMBEDDING_TOKENS:,}"
                raise invalid(
                    "input", f"input has more than {most} tokens in all; send it in several requests"
                )
        return rows

    async def _in_turn(self, work: Callable[[Callable[[], bool]], Result]) -> Result:
        """`work` is given a way to ask whether its request is abandoned, and may then give up."""
        cancelled = threading.Event()

        def is_abandoned() -> bool:
            return self._stopped or cancelled.is_set()

        async def watch() -> None:
            try:
                await trio.sleep_forever()
            finally:
                cancelled.set()

        with ungrouped():
            async with self._turn, trio.open_nursery() as nursery:
                nursery.start_soon(watch)
                with suppress(InterruptedError):
                    if not self._stopped:
                        result = await self._thread(partial(work, is_abandoned))
                nursery.cancel_scope.cancel()
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._stopped:
            raise _stopping()
        return result


def _stopping() -> ApiError:
    return ApiError(503, "unreachable", "this peer is stopping")


def _unit(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    unit: NDArray[np.float32] = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    return unit
