"""One sequence's cache in the kernel."""

from __future__ import annotations

from collections.abc import Sequence

from peerd.engine.backend import Floats
from peerd.engine.native import extension


class KernelCache:
    """A `Rewindable`."""

    def __init__(self, model: extension.kernel.Model, handle: extension.kernel.Cache) -> None:
        self._model, self.handle = model, handle

    def copy_prefix(self, source: KernelCache, length: int) -> int:
        return extension.kernel.copy_prefix(self._model, source.handle, self.handle, length)

    def truncate(self, length: int) -> int:
        return extension.kernel.truncate(self._model, self.handle, length)

    def keep_snapshots(self, lengths: Sequence[int]) -> None:
        extension.kernel.keep_snapshots(self._model, self.handle, tuple(lengths))

    def replay(self, position: int, inputs: Floats) -> None:
        extension.kernel.forward(self._model, ((self.handle, position, len(inputs)),), inputs.copy())
