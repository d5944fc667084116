"""Where a span's weights live and in what format. This is all that differs between the CPU and a GPU."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from peerd.protocol.weight_formats import weight_format

NARROW_DTYPES = ("bfloat16", "float16")

CPU_PAGE = 32
GPU_PAGE = 256

INT8_GROUP_BYTES = 5  # a scale and a zero point
INT4_GROUP = 32
INT4_ROW_PADDING = 1024  # the CUDA kernel's tiles
INT4_TILE_ROWS = 8


@dataclass(frozen=True, slots=True)
class Numerics:
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    quantize: str = "none"
    narrow: bool = False  # matrices stay in their 16 bits, though `dtype` is float32

    @classmethod
    def choose(cls, device: str, quantize: str, config: Mapping[str, Any]) -> "Numerics":
        settings = {**(config.get("text_config") or {}), **config}
        stored = settings.get("dtype") or settings.get("torch_dtype")
        if device == "cpu":
            # MXFP4 unpacks exactly into bfloat16, but FP8 times its scale does not.
            packing = (config.get("quantization_config") or {}).get("quant_method")
            narrow = packing == "mxfp4" or (packing is None and stored in NARROW_DTYPES)
            return cls(device, torch.float32, quantize, narrow)
        # bfloat16 has the range that most models were trained with, and the int4 kernel takes nothing else.
        half = (stored == "float16" and not weight_format(quantize).gpu_needs_bfloat16) or not has_bfloat16(
            device
        )
        return cls(device, torch.float16 if half else torch.bfloat16, quantize)

    @property
    def page(self) -> int:
        """How many positions a cache allocates ahead."""
        return CPU_PAGE if self.device == "cpu" else GPU_PAGE

    @property
    def precision(self) -> str:
        weights = [] if self.quantize == "none" else [self.quantize]
        return "-".join(["transformers", *weights, dtype_name(self.dtype)])

    def plain_bytes(self, parameters: Iterable[torch.Tensor]) -> int:
        return sum(
            each.numel() * (2 if self.narrow and each.ndim > 1 else self.dtype.itemsize)
            for each in parameters
        )

    def block_bytes(self, block: nn.Module) -> int:
        packed = [module.get_parameter("weight") for module in filter(self._quantises, block.modules())]
        return self.plain_bytes(set(block.parameters()) - set(packed)) + sum(map(self._packed_bytes, packed))

    def place_block(self, block: nn.Module) -> None:
        # cuDNN's attention plans anew for each length, and every step of a session has a new one.
        torch.backends.cuda.enable_cudnn_sdp(False)
        if self.quantize != "none":
            from torchao.quantization import quantize_

            # One matrix at a time, so that the device never holds a whole block unquantised.
            for module in filter(self._quantises, block.modules()):
                quantize_(
                    module.to(self.device), self._torchao_config(module.get_parameter("weight").shape[1])
                )
        block.to(self.device)

    def _quantises(self, module: nn.Module) -> bool:
        # A subclass may multiply in a way that torchao's tensors lack. Narrow matrices are gates and routers.
        if self.quantize == "none" or type(module) is not nn.Linear:
            return False
        return module.in_features % INT4_GROUP == 0 and module.out_features >= INT4_GROUP

    def _packed_bytes(self, weight: torch.Tensor) -> int:
        rows, columns = weight.shape
        if weight_format(self.quantize).gpu_bits == 8:
            return rows * (columns + self._int8_groups * INT8_GROUP_BYTES)
        count = (rows + -rows % INT4_TILE_ROWS) * (columns + -columns % INT4_ROW_PADDING)
        return count // 2 + count // INT4_GROUP * 2 * self.dtype.itemsize

    @property
    def _int8_groups(self) -> int:
        """In each row. With one, torchao scales only after the product, which by then overflows float16."""
        return 2 if self.dtype == torch.float16 else 1

    def _torchao_config(self, columns: int) -> Any:
        from torchao.quantization import Int4WeightOnlyConfig, Int8WeightOnlyConfig, PerGroup
        from torchao.quantization.quantize_.workflows import Int4PackingFormat

        # Its inductor settings would lower the precision of float32 products for the whole process.
        if weight_format(self.quantize).gpu_bits == 8:
            groups = PerGroup(columns // self._int8_groups)
            return Int8WeightOnlyConfig(granularity=groups, set_inductor_config=False)
        packing = Int4PackingFormat.TILE_PACKED_TO_4D
        return Int4WeightOnlyConfig(INT4_GROUP, set_inductor_config=False, int4_packing_format=packing)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def has_bfloat16(device: str) -> bool:
    """An absent GPU, which is only being planned for, counts as a recent one."""
    if device == "mps":
        return not torch.backends.mps.is_available() or torch.backends.mps.is_macos_or_newer(14, 0)
    return not torch.cuda.is_available() or torch.cuda.get_device_capability(device) >= (8, 0)


def is_out_of_memory(error: Exception) -> bool:
    """MPS has no exception of its own for it."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "backend out of memory" in str(error)
