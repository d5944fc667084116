"""LoRA adapters in peft's format, read without peft or torch.

Of the other rooms, it imports only `files`.
"""

from peerd.engine.adapters.adapter import Adapter, Layer
from peerd.engine.adapters.opening import open_adapter

__all__ = ["Adapter", "Layer", "open_adapter"]
