"""Says in one command what to install, if this machine lacks what peerd's installation compiles with."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig

_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
_INSTALLERS = {
    "apt-get": f"sudo apt-get install -y build-essential libgmp-dev {_PYTHON}-dev {_PYTHON}-venv",
    "dnf": "sudo dnf install -y gcc gcc-c++ gmp-devel python3-devel",
    "pacman": "sudo pacman -S --needed base-devel gmp",
    "zypper": "sudo zypper install gcc gcc-c++ gmp-devel python3-devel",
    "apk": "sudo apk add build-base gmp-dev python3-dev",
    "brew": "xcode-select --install; brew install gmp",
}


def compiles(compiler: str, language: str, header: str) -> bool:
    folders = [sysconfig.get_path("include"), "/opt/homebrew/include", "/usr/local/include"]
    command = [*shlex.split(compiler), "-x", language, "-E", *(f"-I{folder}" for folder in folders), "-"]
    try:
        return (
            subprocess.run(command, input=f"#include <{header}>\n".encode(), capture_output=True).returncode
            == 0
        )
    except OSError:
        return False


def find_missing() -> list[str]:
    c, cpp = os.environ.get("CC", "cc"), os.environ.get("CXX", "c++")
    missing = [] if importlib.util.find_spec("ensurepip") else ["Python's venv module"]
    if not (compiles(c, "c", "stdio.h") and compiles(cpp, "c++", "thread")):
        return [*missing, "a C and C++ compiler"]
    if not compiles(c, "c", "Python.h"):
        missing.append("Python's headers")
    # libp2p needs fastecdsa, which has wheels only for Apple Silicon up to Python 3.12.
    has_wheel = sysconfig.get_platform().startswith("macosx") and os.uname().machine == "arm64"
    if not (has_wheel and sys.version_info < (3, 13)) and not compiles(c, "c", "gmp.h"):
        missing.append("the GMP headers")
    return missing


if __name__ == "__main__":
    if missing := find_missing():
        command = next((line for tool, line in _INSTALLERS.items() if shutil.which(tool)), None)
        way_out = (
            f"Run this, then try again:\n\n    {command}\n" if command else "Install them and try again."
        )
        sys.exit(f"This machine lacks {' and '.join(missing)}. {way_out}")
