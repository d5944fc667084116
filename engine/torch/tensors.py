"""A checkpoint's tensors as a text model expects them: unpacked from FP8 or MXFP4."""

import math
from collections.abc import Callable, Iterator

import torch

from peerd.engine.files.weights import STORAGE, Safetensors
from peerd.protocol.errors import SetupError

READ_VALUES = 4 << 20

# The sixteen numbers of four bits: a sign, two bits of exponent and one of mantissa.
FP4_VALUES = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
MXFP4_EXPONENT_BIAS = 127


class Tensors:
    """Listing them opens no shard."""

    def __init__(self, weights: Safetensors) -> None:
        self._weights = weights
        packing = weights.config.get("quantization_config") or {}
        self._tile = packing.get("weight_block_size")
        self._stored = {name: name for name in weights}
        if packing.get("quant_method") == "mxfp4":
            self._stored = {name.removesuffix("_blocks"): stored for name, stored in self._stored.items()}

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def size(self, name: str) -> int:
        """The number of values once unpacked."""
        return math.prod(self._shape(self._stored[name]))

    def dtype(self, name: str) -> str:
        """Of the values once unpacked, or the checkpoint's own name for it."""
        return (
            "bfloat16"
            if self._is_mxfp4(self._stored[name])
            else self._weights.describe(self._stored[name])[0]
        )

    def is_matrix(self, name: str) -> bool:
        return len(self._shape(self._stored[name])) > 1

    def read(self, name: str, dtype: torch.dtype, advance: Callable[[int], None]) -> torch.Tensor:
        """Converted a few rows at a time, and `advance` is told of each part's size."""
        stored = self._stored[name]
        shape = self._shape(stored)
        if self._weights.describe(stored)[0] == "float32" and len(shape) < 2:
            dtype = torch.float32  # Some families keep such tensors in float32, as routers' biases.
        tensor = torch.empty(shape, dtype=dtype)
        rows = tensor if shape else tensor[None]
        step = max(1, READ_VALUES // max(1, rows[:1].numel()))
        for start in range(0, len(rows), step):
            part = rows[start : start + step]
            part[:] = self._unpacked(stored, start, start + len(part))
            advance(part.numel())
        return tensor

    def _shape(self, stored: str) -> tuple[int, ...]:
        shape = self._weights.describe(stored)[1]
        if self._is_mxfp4(stored):
            experts, outputs, groups, pairs = shape
            return experts, groups * pairs * 2, outputs
        return shape

    def _is_mxfp4(self, stored: str) -> bool:
        dtype, shape = self._weights.describe(stored)
        return dtype == "U8" and len(shape) == 4 and stored.endswith("_blocks")

    def _unpacked(self, stored: str, start: int, end: int) -> torch.Tensor:
        if self._is_mxfp4(stored):
            pairs = torch.from_numpy(self._weights.read_bytes(stored, start, end))
            powers = torch.from_numpy(
                self._weights.read_bytes(stored[: -len("blocks")] + "scales", start, end)
            )
            codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)
            scales = torch.exp2(powers.float() - MXFP4_EXPONENT_BIAS)[..., None]
            return (torch.tensor(FP4_VALUES)[codes.int()] * scales).flatten(-2).mT
        if self._weights.describe(stored)[0] == "F8_E4M3":
            values = torch.from_numpy(self._weights.read_bytes(stored, start, end)).view(torch.float8_e4m3fn)
            return values.float() * self._fp8_scales(stored, start, end)
        return self._floats(stored, start, end)

    def _fp8_scales(self, stored: str, start: int, end: int) -> torch.Tensor:
        """The factor of each value in rows `start:end`."""
        name = next(filter(self._weights.__contains__, (f"{stored}_scale_inv", f"{stored}_scale")), None)
        if name is None or self._weights.describe(name)[0] not in STORAGE:
            raise SetupError(
                f"{stored} is FP8 with no scales that peerd knows. Use the model's 16-bit weights."
            )
        scales, shape = self._floats(name).float(), self._shape(stored)
        if scales.numel() == 1:
            return scales.reshape(())
        # Tiles at the edges may be cut short, so their size comes from the config.
        tile = [*[1] * (len(shape) - 2), *(self._tile or shape[-2:])]
        if scales.shape != tuple(-(-size // side) for size, side in zip(shape, tile, strict=True)):
            raise SetupError(f"The scales of {stored} do not fit its shape. Use the model's 16-bit weights.")
        for axis, side in enumerate(tile):
            scales = scales.index_select(
                axis, torch.arange(*((shape[axis],) if axis else (start, end))) // side
            )
        return scales

    def _floats(self, stored: str, start: int = 0, end: int | None = None) -> torch.Tensor:
        values = torch.from_numpy(self._weights.read(stored, start, end))
        return values.view(torch.bfloat16) if values.dtype == torch.uint16 else values
