"""The native engine: a C++ kernel that runs blocks made of parts. It needs NumPy, but not torch.

Each line may import those above it. Only the first two work if the kernel was not built.

    config_keys, rope, parts, family, models/, architecture   from a config to parts
    precision                                                 the formats of a span's weights and cache
    layout                                                    what the kernel says that the parts take
    lora, backward, backend                                   a loaded span
    loading/                                                  from safetensors, GGUF or kept files to it

`extension` imports the kernel, whose sources are in `src/`.
"""

from peerd.engine.native.architecture import declines
from peerd.engine.native.extension import variants
from peerd.engine.native.loading.loader import (
    declines_gguf,
    declines_weights,
    footprint,
    load,
    load_kept,
    stored_dtype,
)
from peerd.engine.native.lora import adapter_bytes, linear_layers
from peerd.engine.native.precision import Formats

__all__ = [
    "Formats",
    "adapter_bytes",
    "declines",
    "declines_gguf",
    "declines_weights",
    "footprint",
    "linear_layers",
    "load",
    "load_kept",
    "stored_dtype",
    "variants",
]
