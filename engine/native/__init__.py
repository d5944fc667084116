"""The C++ kernel for Llama-shaped blocks. It needs only NumPy, and imports even if it was not built."""

from peerd.engine.native.adapters import adapter_bytes, linear_layers
from peerd.engine.native.architecture import declines
from peerd.engine.native.extension import variants
from peerd.engine.native.formats import CacheDtype, Formats, Quantization
from peerd.engine.native.layout import footprint
from peerd.engine.native.loader import declines_weights, load, load_kept

__all__ = [
    "CacheDtype",
    "Formats",
    "Quantization",
    "adapter_bytes",
    "declines",
    "declines_weights",
    "footprint",
    "linear_layers",
    "load",
    "load_kept",
    "variants",
]
