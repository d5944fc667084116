"""The compiled module, which an install without a compiler lacks."""

import sys

_WAY_OUT = (
    "run `xcode-select --install`"
    if sys.platform == "darwin"
    else "install a C++ compiler and Python's headers (on Debian or Ubuntu: `apt install g++ python3-dev`)"
)

# Why `kernel` cannot be used, if it cannot.
unavailable: str | None = None

try:
    import peerd.engine.native._kernel as kernel
except ModuleNotFoundError:
    unavailable = (
        f"the native kernel was not built; {_WAY_OUT}, "
        "then uninstall peerd, and install it again with `--no-cache-dir` (for pipx, in `--pip-args`)"
    )
except ImportError as error:
    unavailable = f"the native kernel does not load ({error}); reinstall peerd on this machine"

__all__ = ["kernel", "unavailable", "variants"]


def variants() -> list[str]:
    """The instruction sets that the kernel can use on this machine, best first."""
    return [] if unavailable else kernel.variants()
