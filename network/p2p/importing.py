"""Makes libp2p quick to import, and quiet."""

import importlib.util
import logging
import sys
from typing import Any

# Their `__init__` files re-export HTTP clients, mDNS, metrics and more, which take most of a second to load.
_HEAVY_PACKAGES = (
    "libp2p",
    "libp2p.bitswap",
    "libp2p.network",
    "libp2p.protocol_muxer",
    "libp2p.security",
    "libp2p.transport",
)


def prepare_libp2p() -> None:
    if "libp2p" not in sys.modules:
        for package in _HEAVY_PACKAGES:
            _defer_init(package)
    logger = logging.getLogger("libp2p")
    logger.addHandler(logging.NullHandler())
    logger.propagate = False


def _defer_init(package: str) -> None:
    """Submodules import as usual. The package's own `__init__` runs when one of its names is first used."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    loader = spec.loader
    module = importlib.util.module_from_spec(spec)

    def finish_import(name: str) -> Any:
        # Tools that scan `sys.modules` probe for private names.
        if name.startswith("_") and name not in ("__all__", "__version__"):
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        vars(module).pop("__getattr__", None)
        loader.exec_module(module)
        return getattr(module, name)

    vars(module)["__getattr__"] = finish_import
    sys.modules[package] = module
    parent, _, child = package.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
