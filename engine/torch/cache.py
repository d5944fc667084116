"""Shows a batch of legs' states to a family as the one transformers `Cache` that it expects.

Shorter sessions are padded on the left. Every block has a layer, also the blocks that do not run, since
families read the past length and the masks' sizes from whichever layer they like.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import cache_utils

from peerd.engine.torch.ragged import Ragged
from peerd.engine.torch.state import KeysValues, Recurrent, TorchState


class LayerKind(NamedTuple):
    attends: bool
    recurrent_states: int
    window: int | None  # positions before it need not be read


def layer_kinds(config: Any) -> list[LayerKind] | None:
    """None if some block keeps a kind of state that is not known here."""
    known = {
        cache_utils.DummyLayer,
        cache_utils.DynamicLayer,
        cache_utils.DynamicSlidingWindowLayer,
        cache_utils.LinearAttentionLayer,
        cache_utils.LinearAttentionAndFullAttentionLayer,
        cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    }
    layers: list[Any] = cache_utils.DynamicCache(config=config).layers
    if any(type(layer) not in known for layer in layers):
        return None
    # Without `layer_types`, a config's window may be a stray setting that the family's masks ignore.
    types = getattr(config, "layer_types", None) or [None] * len(layers)
    return [
        LayerKind(
            isinstance(layer, cache_utils.DynamicLayer),
            getattr(layer, "number_of_states", 0),
            layer.sliding_window if name == "sliding_attention" else None,
        )
        for layer, name in zip(layers, types, strict=False)
    ]


class AttentionLayer(cache_utils.DynamicLayer):
    is_compileable = False

    def __init__(self, block: int, kind: LayerKind, states: Sequence[TorchState], past: int) -> None:
        cache_utils.DynamicLayer.__init__(self)
        self.is_sliding = kind.window is not None
        self._block = block
        self._states = states
        self._past = past
        self._unread = max(0, past - kind.window + 1) if kind.window else 0

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any) -> KeysValues:
        read = self.get_mask_sizes(key_states.shape[2])[0]
        rows = [
            state.write(self._block, key_states[index : index + 1], value_states[index : index + 1])
            for index, state in enumerate(self._states)
        ]
        if self._unread:
            rows = [(keys[:, :, -read:], values[:, :, -read:]) for keys, values in rows]
        return Ragged.of([row[0] for row in rows]), Ragged.of([row[1] for row in rows])

    def get_seq_length(self) -> int:
        return self._past

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._past + query_length - self._unread, self._unread


class RecurrentLayer(cache_utils.LinearAttentionLayer):
    """Works on a copy of the legs' states, so that a call that fails leaves them as they were."""

    is_compileable = False

    def __init__(self, block: int, kind: LayerKind, states: Sequence[TorchState], past: int) -> None:
        cache_utils.LinearAttentionLayer.__init__(self, kind.recurrent_states)
        self._past = past
        self.cumulative_length_linear += past
        for name, number in states[0].recurrent.get(block, ()):
            joined = torch.cat([state.recurrent[block][name, number] for state in states])
            getattr(self, f"{name}_states")[number] = joined
            getattr(self, f"is_{name}_states_initialized")[number] = True
            self.has_previous_state[number] = True
            if name == "conv":
                self.conv_kernel_size[number] = joined.shape[-1]

    def get_seq_length(self) -> int:
        return self._past

    def row(self, index: int) -> dict[tuple[str, int], torch.Tensor]:
        # Cloned, since a view would keep the whole batch's memory.
        return {
            (name, number): tensor if len(tensor) == 1 else tensor[index : index + 1].clone()
            for name in ("conv", "recurrent")
            for number, tensor in getattr(self, f"{name}_states").items()
            if tensor is not None
        }


class HybridLayer(RecurrentLayer, AttentionLayer):  # type: ignore[misc]
    def __init__(self, block: int, kind: LayerKind, states: Sequence[TorchState], past: int) -> None:
        AttentionLayer.__init__(self, block, kind, states, past)
        RecurrentLayer.__init__(self, block, kind, states, past)


class StatelessLayer(cache_utils.DummyLayer):
    def __init__(self, block: int, kind: LayerKind, states: Sequence[TorchState], past: int) -> None:
        cache_utils.DummyLayer.__init__(self)
        self._past = past

    def get_seq_length(self) -> int:
        return self._past


_LAYERS: dict[tuple[bool, bool], Any] = {
    (True, False): AttentionLayer,
    (False, True): RecurrentLayer,
    (True, True): HybridLayer,
    (False, False): StatelessLayer,
}


class BatchCache(cache_utils.Cache):
    """Lives for one call. Recurrent legs of one batch must be all empty, or none."""

    def __init__(self, kinds: Sequence[LayerKind], states: Sequence[TorchState]) -> None:
        past = max(state.length for state in states)
        classes = [_LAYERS[kind.attends, bool(kind.recurrent_states)] for kind in kinds]
        super().__init__(layers=[new(block, kinds[block], states, past) for block, new in enumerate(classes)])
        self._blocks = states[0].blocks
        self.length_reads = 0

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        self.length_reads += 1
        return super().get_seq_length(layer_idx)

    def recurrent(self, row: int) -> Recurrent:
        """What the call has made of one leg's recurrent states."""
        return {
            block: layer.row(row)
            for block in range(self._blocks.start, self._blocks.end)
            if isinstance(layer := self.layers[block], RecurrentLayer)
        }
