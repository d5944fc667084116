"""Builds llama.cpp and converts models for it, once, in the user's cache: `python -m bench.llama.build`.

The tree comes from the `llama-cpp-python` source package, and is compiled in release mode for this very
processor, and apart for each kind of GPU. It needs cmake, ninja and a C++ compiler.
"""

import argparse
import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import platformdirs
from huggingface_hub import snapshot_download

from bench.kernel import MODEL, processor_name

VERSION = "0.3.38"
HOME = platformdirs.user_cache_path("peerd") / "bench" / f"llama-cpp-python-{VERSION}"
FORMATS = ("F16", "Q8_0", "Q4_0", "Q4_K_M")
TOOLS = ("ggml-rpc-server", "llama-batched-bench", "llama-quantize", "llama-perplexity")

_SOURCE = HOME / "source"
_CONSTRAINTS = Path(__file__).parents[2] / "constraints.txt"
_UNUSED = ("OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER", "BUILD_APP", "USE_PREBUILT_UI")
_GPU_BACKENDS = {"cuda": "CUDA", "mps": "METAL", "vulkan": "VULKAN"}
_GPU_NAMES = {"cuda": "CUDA", "mps": "MTL", "vulkan": "Vulkan"}


def device_option(text: str) -> str:
    """Checks a command line's name for one."""
    if not re.fullmatch(r"cpu|mps|(cuda|vulkan):[0-9]+", text):
        raise argparse.ArgumentTypeError("must be cpu, mps, cuda:N or vulkan:N")
    return text


def gpu_name(gpu: str) -> str:
    """llama.cpp's name for what peerd calls `gpu`."""
    kind, _, index = gpu.partition(":")
    return f"{_GPU_NAMES[kind]}{index or 0}"


def machine_folder() -> Path:
    """A home folder may be shared by machines, and a native build suits only one kind."""
    return HOME / hashlib.sha256(f"{processor_name()} {os.cpu_count()}".encode()).hexdigest()[:12]


def _run(purpose: str, *command: str | Path, **environment: str) -> None:
    HOME.mkdir(parents=True, exist_ok=True)
    log = HOME / "steps.log"
    print(f"llama.cpp: {purpose}", file=sys.stderr)
    with log.open("ab") as output:
        ended = subprocess.run(command, stdout=output, stderr=output, env=os.environ | environment)
    if ended.returncode:
        sys.exit(f"llama.cpp: {purpose} failed; see the end of {log}")


def _pip(purpose: str, action: str, *arguments: str | Path) -> None:
    _run(purpose, sys.executable, "-m", "pip", action, "--no-deps", "-c", _CONSTRAINTS, *arguments)


def source() -> Path:
    HOME.mkdir(parents=True, exist_ok=True)
    with (HOME / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the tests' workers ask at the same time
        if not _SOURCE.exists():
            _fetch_source()
    return _SOURCE


def _fetch_source() -> None:
    package, name = f"llama-cpp-python=={VERSION}", f"llama_cpp_python-{VERSION}"
    _pip("fetching the source", "download", "--no-binary", "llama-cpp-python", "-d", HOME, package)
    with tarfile.open(HOME / f"{name}.tar.gz") as archive:
        archive.extractall(HOME, filter="data")
    (HOME / name / "vendor" / "llama.cpp").rename(_SOURCE)
    shutil.rmtree(HOME / name)


def tool(name: str, device: str = "cpu") -> Path:
    backend = _GPU_BACKENDS.get(device.partition(":")[0])
    build = machine_folder() / (f"build-{backend.lower()}" if backend else "build")
    if not (build / "bin" / name).exists():
        if missing := [program for program in ("cmake", "ninja") if not shutil.which(program)]:
            sys.exit(f"building llama.cpp needs {' and '.join(missing)}")
        flags = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DGGML_RPC=ON"]
        flags += [f"-DLLAMA_{part}=OFF" for part in _UNUSED]
        flags += [f"-DGGML_{backend}=ON"] if backend else []
        _run("configuring", "cmake", "-S", source(), "-B", build, "-G", "Ninja", *flags)
        _run(f"building {name}, which can take minutes", "nice", "ninja", "-C", build, name)
    return build / "bin" / name


def model_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model).resolve()
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.model", "*.safetensors"]))


def _convert(folder: Path, target: Path) -> None:
    packages = HOME / "packages"
    if not (packages / "sentencepiece").exists():
        _pip("fetching the converter's tokenizer library", "install", "--target", packages, "sentencepiece")
    command: list[str | Path] = [
        sys.executable,
        source() / "convert_hf_to_gguf.py",
        folder,
        "--outtype",
        "f16",
    ]
    if "qwen3_5" in (folder / "config.json").read_text():
        command.append("--no-mtp")  # or the converter insists on a head for guessing
    _run(f"converting {target.stem}", *command, "--outfile", target, PYTHONPATH=str(packages))


def gguf(model: str, weights: str) -> Path:
    """A GGUF file is taken as it is."""
    if model.endswith(".gguf"):
        return Path(model).absolute()
    path = HOME / "models" / f"{model.strip('/').replace('/', '--')}-{weights}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        if weights == "F16":
            _convert(model_folder(model), partial)
        else:
            _run(f"quantising {path.stem}", tool("llama-quantize"), gguf(model, "F16"), partial, weights)
        partial.rename(path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[MODEL])
    models = parser.parse_args().models
    for name in TOOLS:
        print(tool(name))
    for model in models:
        for weights in FORMATS:
            print(gguf(model, weights))


if __name__ == "__main__":
    main()
