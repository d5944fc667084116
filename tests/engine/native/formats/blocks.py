"""Random matrices in GGUF's types, and models of them that the kernel is given directly."""

import gguf
import numpy as np

from peerd.engine.native.architecture import Architecture
from peerd.engine.native.backend import NativeBackend
from peerd.engine.native.extension import kernel
from peerd.engine.native.layout import Layout
from peerd.protocol.model import Blocks

# Where a block's 16-bit steps lie.
STEPS = {
    **dict.fromkeys(["Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"], (0,)),
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "MXFP4": (),
}
TYPES = sorted(STEPS)


def block_columns(name):
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][0]


def values_of(name, rows):
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[name])


def random_rows(random, name, shape, fill=None):
    """Any codes and scales, or only the byte `fill`, with steps that keep a product near its inputs' size."""
    columns, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    blocks = random.integers(256, size=(shape[0] * shape[1] // columns, size), dtype=np.uint8)
    if fill is not None:
        blocks[:] = fill

    def set_steps(step):
        if name == "MXFP4":
            blocks[:, 0] = round(128 + np.log2(step)) + random.integers(-1, 2, len(blocks))
        for at in STEPS[name]:
            steps = step * random.uniform(0.5, 1.5, len(blocks)) * random.choice([-1, 1], len(blocks))
            blocks[:, at : at + 2] = steps.astype(np.float16)[:, None].view(np.uint8)

    set_steps(1)
    set_steps(shape[1] ** -0.5 / (np.sqrt(np.mean(values_of(name, blocks) ** 2)) or 1))
    return blocks.reshape(shape[0], -1)


def random_tensors(config, type_of, fill=None):
    """The layout, and each of its tensors' dtype and values. `type_of` takes a matrix's slot."""
    layout, random = Layout(Architecture.of(config)), np.random.default_rng(0)
    slots = [layout.embedding, layout.head, layout.final_norm]
    slots += [slot for part in layout.parts(Blocks(0, len(layout.model.blocks))) for slot in part.slots]
    tensors = {}
    for slot in slots:
        name = "float32" if len(slot.shape) == 1 or slot.exact else type_of(slot)
        if name == "float32":
            values = random.normal(len(slot.shape) == 1, slot.shape[-1] ** -0.5, slot.shape)
            tensors[slot.name] = name, values.astype(np.float32)
        else:
            tensors[slot.name] = name, random_rows(random, name, slot.shape, fill)
    return layout, tensors


def widened(tensors):
    return {
        name: ("float32", rows if dtype == "float32" else values_of(dtype, rows))
        for name, (dtype, rows) in tensors.items()
    }


def shape_of(dtype, rows):
    if dtype == "float32":
        return rows.shape
    return gguf.quant_shape_from_byte_shape(rows.shape, gguf.GGMLQuantizationType[dtype])


def packed(dtype, rows, variant):
    if rows.ndim == 1:
        return rows
    matrix = kernel.new_matrix(dtype, *shape_of(dtype, rows))
    for first in range(0, len(rows), 23):  # slices that cut through tiles
        kernel.pack(matrix, first, dtype, rows[first : first + 23], variant)
    return matrix


def kernel_model(layout, tensors, variant=None, threads=2):
    variant, whole = variant or kernel.variants()[0], Blocks(0, len(layout.model.blocks))
    ends, *parts = layout.recipes(whole, {name: packed(*each, variant) for name, each in tensors.items()})
    return kernel.new_model(ends, tuple(parts), variant, threads)


def backend(layout, tensors, variant=None, threads=2):
    whole = Blocks(0, len(layout.model.blocks))
    return NativeBackend(kernel_model(layout, tensors, variant, threads), layout, whole)
