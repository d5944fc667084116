"""The command that adds a package to this environment, for messages."""

import importlib.util
import shlex
import sys
from pathlib import Path


def pip_install(arguments: str) -> str:
    """The `pip` on PATH is another environment's where pipx or uv made this one, which may have none."""
    python = shlex.quote(sys.executable)
    if importlib.util.find_spec("pip"):
        return f"{python} -m pip install {arguments}"
    if Path(sys.prefix, "pipx_metadata.json").exists():
        return f"pipx runpip {shlex.quote(Path(sys.prefix).name)} install {arguments}"
    return f"uv pip install --python {python} {arguments}"
