"""What the three ways to run blocks have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from peerd.engine.gradients import Gradients
from peerd.protocol.engine import EngineInfo
from peerd.protocol.model import Blocks

Floats = NDArray[np.float32]

# One leg's attention cache. Only its backend looks inside; dropping it frees it.
SequenceState = Any


class Weights(Protocol):
    """A checkpoint's tensors, read one at a time so that loading needs little spare memory."""

    @property
    def config(self) -> Mapping[str, Any]:
        """`config.json`, or the part of it that describes the text model."""

    def __contains__(self, name: str) -> bool: ...

    def describe(self, name: str) -> tuple[str, tuple[int, ...]]:
        """The dtype (float32, float16, bfloat16, or a block type such as Q4_K) and the shape."""

    def read(self, name: str, start: int = 0, end: int | None = None) -> NDArray[Any]:
        """Rows `start:end` as stored. NumPy has no bfloat16, so those come as uint16. Blocks are bytes."""

    def read_bytes(self, name: str, start: int = 0, end: int | None = None) -> NDArray[np.uint8]:
        """The same, of a tensor whose values take one byte each."""


@dataclass(frozen=True, slots=True)
class Segment:
    """Consecutive positions of one sequence. They replace all that `state` held from `position` on."""

    state: SequenceState
    position: int
    ids: Sequence[int]
    hidden: Floats | None  # [len(ids), width]; None if block 0 is to embed the ids
    room: int = 0  # the state may take memory for this many positions, until it is truncated
    prompt: int = 0  # where the prompt ends, which a later request is likely to go back to


class Factors(NamedTuple):
    """An adapter's share of a linear layer, whose result gains `up @ down @ input`."""

    down: Floats
    up: Floats


class Backend(Protocol):
    @property
    def info(self) -> EngineInfo:
        """Its `cache.output_bytes` is `4 * width`: the caller keeps the outputs, in float32."""

    @property
    def width(self) -> int: ...

    @property
    def gradients(self) -> Gradients | None:
        """None if the blocks cannot be differentiated."""

    @property
    def outage(self) -> str | None:
        """See `Engine.outage`."""

    def add_adapter(self, digest: str, factors: Mapping[str, Factors]) -> None:
        """`factors` are by the layer's full name."""

    def new_state(self, blocks: Blocks, adapter: str | None = None) -> SequenceState:
        """An empty cache for any contiguous part of the span. It takes memory only as it fills."""

    def copy_prefix(self, source: SequenceState, target: SequenceState, length: int) -> None: ...

    def truncate(self, state: SequenceState, length: int) -> None: ...

    def catch_up(self, state: SequenceState, position: int, most: int) -> int:
        """Does ahead what `forward` would begin with, if the state goes back only to a snapshot.

        Returns how many positions had to be computed again to reach `position`. It computes `most` of them.
        """

    def forward(self, batch: Sequence[Segment]) -> list[Floats]:
        """Each sequence's hidden states after its state's last block, before the final norm."""

    def logits(self, hidden: Floats) -> Floats:
        """The final norm and the output head: [rows, width] to [rows, vocabulary]."""

    def close(self) -> None:
        """Ends what would outlast the object, such as a process. Any thread may call it."""
