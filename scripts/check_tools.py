"""Says in one command what to install, if this machine lacks what peerd's installation compiles with.

With `cuda` or `vulkan` as its argument, it also checks what llama.cpp needs to be built for that.
`--without-gmp` checks only what peerd's own wheel needs.
"""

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
_VULKAN_HEADERS = (1, 3, 272)  # the first with VK_EXT_layer_settings
_BACKEND_ADVICE = {
    "cuda": "Install NVIDIA's CUDA Toolkit and put its bin folder on PATH, or use Vulkan instead.",
    "vulkan": (
        "Install the Vulkan SDK, or on Ubuntu 24.04, Debian 13 and later run:\n\n"
        "    sudo apt-get install -y glslc libvulkan-dev spirv-headers\n\n"
        "Headers that are kept elsewhere are found through CPATH."
    ),
}


def compiles(compiler: str, language: str, header: str, condition: str = "1") -> bool:
    folders = [sysconfig.get_path("include"), "/opt/homebrew/include", "/usr/local/include"]
    command = [*shlex.split(compiler), "-x", language, "-E", *(f"-I{folder}" for folder in folders), "-"]
    source = f"#include <{header}>\n#if !({condition})\n#error\n#endif\n"
    try:
        return subprocess.run(command, input=source.encode(), capture_output=True).returncode == 0
    except OSError:
        return False


def find_missing(with_gmp: bool) -> list[str]:
    c, cpp = os.environ.get("CC", "cc"), os.environ.get("CXX", "c++")
    missing = [] if importlib.util.find_spec("ensurepip") else ["Python's venv module"]
    if not (compiles(c, "c", "stdio.h") and compiles(cpp, "c++", "thread")):
        return [*missing, "a C and C++ compiler"]
    if not compiles(c, "c", "Python.h"):
        missing.append("Python's headers")
    # libp2p needs fastecdsa, which has wheels only for Apple Silicon up to Python 3.12.
    has_wheel = sysconfig.get_platform().startswith("macosx") and os.uname().machine == "arm64"
    if with_gmp and not (has_wheel and sys.version_info < (3, 13)) and not compiles(c, "c", "gmp.h"):
        missing.append("the GMP headers")
    return missing


def find_missing_for(backend: str) -> list[str]:
    if backend == "cuda":
        return [] if shutil.which(os.environ.get("CUDACXX", "nvcc")) else ["nvcc"]
    if backend != "vulkan":
        return []
    cpp = os.environ.get("CXX", "c++")
    if sdk := os.environ.get("VULKAN_SDK"):
        cpp += " " + shlex.quote(f"-I{sdk}/include")
    major, minor, patch = _VULKAN_HEADERS
    is_recent = f"VK_HEADER_VERSION >= {patch}"  # which counts on across minor versions
    present = {
        "glslc": shutil.which("glslc"),
        f"Vulkan's headers, {major}.{minor}.{patch} or later": compiles(
            cpp, "c++", "vulkan/vulkan.h", is_recent
        ),
        "the SPIR-V headers": compiles(cpp, "c++", "spirv/unified1/spirv.hpp"),
    }
    return [name for name, found in present.items() if not found]


if __name__ == "__main__":
    if missing := find_missing(with_gmp="--without-gmp" not in sys.argv):
        command = next((line for tool, line in _INSTALLERS.items() if shutil.which(tool)), None)
        way_out = (
            f"Run this, then try again:\n\n    {command}\n" if command else "Install them and try again."
        )
        sys.exit(f"This machine lacks {' and '.join(missing)}. {way_out}")
    for backend in sys.argv[1:]:
        if missing := find_missing_for(backend):
            sys.exit(f"llama.cpp for {backend} needs {' and '.join(missing)}. {_BACKEND_ADVICE[backend]}")
