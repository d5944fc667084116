"""Padded torch batches, checked, and turned into the unpadded sequences that the peers take."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from peerd.engine.files.weights import STORAGE, to_float32
from peerd.protocol.errors import InvalidRequest
from peerd.protocol.model import Tensor

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int64, torch.int32)


def check_form(name: str, value: Any, shape: Sequence[int | str], dtypes: Sequence[torch.dtype] = ()) -> None:
    """A word in `shape` stands for any size but 0."""
    if not isinstance(value, torch.Tensor):
        raise InvalidRequest(f"{name} is a {type(value).__name__}; give a torch tensor")
    sizes = zip(value.shape, shape, strict=False)
    if value.ndim != len(shape) or any(not n or (isinstance(want, int) and n != want) for n, want in sizes):
        raise InvalidRequest(f"{name} has the shape {tuple(value.shape)}, not ({', '.join(map(str, shape))})")
    if dtypes and value.dtype not in dtypes:
        raise InvalidRequest(f"{name} has the dtype {value.dtype}; use {' or '.join(map(str, dtypes))}")


def check_finite(name: str, batch: torch.Tensor, mask: torch.Tensor) -> None:
    if wrong := (mask & ~batch.isfinite().all(-1).cpu()).nonzero()[:1].tolist():
        raise InvalidRequest(
            f"{name} holds values that are not finite, first in sequence {wrong[0][0]} at position "
            f"{wrong[0][1]}; look for a NaN or an overflow in what made it"
        )


def checked_mask(attention_mask: Any, batch: int, columns: int) -> torch.Tensor:
    """True at the positions that are not padding."""
    if attention_mask is None:
        return torch.ones((batch, columns), dtype=torch.bool)
    check_form("attention_mask", attention_mask, (batch, columns))
    if not ((attention_mask == 0) | (attention_mask == 1)).all():
        raise InvalidRequest("attention_mask may hold only 0 for padding and 1; the peers attend causally")
    mask: torch.Tensor = attention_mask.bool().cpu()
    return mask


def check_positions(position_ids: Any, mask: torch.Tensor, past: int) -> None:
    """The peers count each sequence's positions themselves. `mask` includes `past` earlier columns."""
    new = mask[:, past:]
    rows = 1 if getattr(position_ids, "shape", ())[:1] == (1,) else len(mask)
    check_form("position_ids", position_ids, (rows, new.shape[1]), INTEGERS)
    usual = (mask.cumsum(1)[:, past:] - 1, torch.arange(past, mask.shape[1]))
    if not any(((position_ids.cpu() == positions) | ~new).all() for positions in usual):
        raise InvalidRequest(
            "position_ids must count each sequence's tokens from 0, as the peers do; "
            "leave them out, and give packed sequences a row each"
        )


def check_gaps(mask: torch.Tensor, position_ids: torch.Tensor | None, reach: float) -> None:
    """The peers never see padding, while local transformers may count what lies between a row's tokens.

    It does not if `position_ids` skip it, and the batch has at most `reach` columns.
    """
    counts = mask.cumsum(1)
    gaps = ~mask & (counts > 0) & (counts < counts[:, -1:])
    if not gaps.any():
        return
    within_reach = mask.shape[1] <= reach
    if within_reach and position_ids is not None:
        new = slice(-position_ids.shape[1], None)
        if ((position_ids.cpu() == counts[:, new] - 1) | ~mask[:, new]).all():
            return
    other_way = ", or give position_ids that skip the padding" if within_reach else ""
    raise InvalidRequest(
        f"attention_mask has padding between the tokens of sequence {int(gaps.nonzero()[0, 0])}, which the "
        "peers skip and local transformers may count. Pad only at the ends (after a tuned prompt, on the "
        f"right), or run the sequences one by one{other_way}"
    )


def unpadded(batch: torch.Tensor, mask: torch.Tensor) -> list[torch.Tensor]:
    """Each sequence that has any rows."""
    values = batch.detach().cpu().float()
    return [sequence[real] for sequence, real in zip(values, mask, strict=True) if real.any()]


def padded(sequences: Sequence[torch.Tensor], mask: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Undoes `unpadded`, with zeros for padding."""
    batch = torch.zeros(like.shape, dtype=torch.float32)
    if sequences:
        batch[mask] = torch.cat(list(sequences))
    return batch.to(like)


def to_wire(rows: torch.Tensor) -> Tensor:
    return Tensor("float32", tuple(rows.shape), rows.numpy().tobytes())


def from_wire(tensor: Tensor) -> torch.Tensor:
    return torch.tensor(to_float32(np.frombuffer(tensor.data, STORAGE[tensor.dtype]))).reshape(tensor.shape)
