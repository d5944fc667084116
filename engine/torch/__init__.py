"""The transformers path: any family's own layers, with no code for any one of them.

Of the other rooms, it may import `files`, `chat` and `adapters`.
"""

from peerd.engine.torch.adapters import adapter_bytes, linear_layers
from peerd.engine.torch.backend import TorchBackend
from peerd.engine.torch.loader import load, stored_dtype
from peerd.engine.torch.numerics import Numerics
from peerd.engine.torch.structure import SplitModel

__all__ = ["Numerics", "SplitModel", "TorchBackend", "adapter_bytes", "linear_layers", "load", "stored_dtype"]
