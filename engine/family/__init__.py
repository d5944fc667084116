"""The transformers path: any family's own layers, with no code for any one of them."""

from peerd.engine.family.adapters import adapter_bytes, linear_layers
from peerd.engine.family.backend import FamilyBackend
from peerd.engine.family.loader import load
from peerd.engine.family.numerics import Numerics
from peerd.engine.family.structure import Family

__all__ = ["Family", "FamilyBackend", "Numerics", "adapter_bytes", "linear_layers", "load"]
