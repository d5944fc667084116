"""The optional package that holds llama.cpp."""

import importlib.metadata
import importlib.util
from typing import Literal

from peerd.engine.installer import pip_install

PACKAGE = "llama-cpp-python"
VERSION = "0.3.38"  # exact, since `inside/` and `src/` repeat the layout of its structures
HOOKS = "peerd.engine.llamacpp.inside._hooks"

BackEnd = Literal["cpu", "cuda", "metal", "vulkan"]
BACK_ENDS: dict[str, BackEnd] = {"cuda": "cuda", "mps": "metal", "vulkan": "vulkan"}  # by kind of device


def unavailable() -> str | None:
    """Why llama.cpp cannot be used, if it cannot."""
    try:
        installed = importlib.metadata.version(PACKAGE)
    except importlib.metadata.PackageNotFoundError:
        return "the llamacpp extra is not installed"
    if installed != VERSION:
        return f"{PACKAGE} is at {installed}, where peerd needs {VERSION}"
    if importlib.util.find_spec(HOOKS) is None:
        return "peerd was installed without a C++ compiler, so install it again with one"
    return None


def install_line(back_end: BackEnd) -> str:
    """pip would otherwise keep, or take from its cache, a build for another back end."""
    flags = "" if back_end == "cpu" else f"CMAKE_ARGS=-DGGML_{back_end.upper()}=on "
    return flags + pip_install(f"--force-reinstall --no-deps --no-cache-dir {PACKAGE}=={VERSION} diskcache")


def install_line_for(device: str) -> str:
    return install_line(BACK_ENDS.get(device.partition(":")[0], "cpu"))
