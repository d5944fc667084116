"""Real installs into fresh environments, for `make installs`. They download about 300 MB."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bench.swarm import local_swarm, program
from tests.product.harness import events_of
from tests.tiny_gguf import save_tiny_gguf

pytestmark = [
    pytest.mark.timeout(1800),
    pytest.mark.skipif(sys.platform != "linux", reason="needs +cpu builds"),
]

ROOT = Path(__file__).parents[2]
# PIP_FIND_LINKS can name a folder with the same wheel, for a machine that cannot reach PyTorch's site.
TORCH_LINKS = os.environ.get("PIP_FIND_LINKS") or "https://download.pytorch.org/whl/cpu/torch/"
PYTHON = os.path.realpath(sys.executable)

DESCRIBE = """
import ctypes, importlib.metadata, importlib.util, json
from peerd.engine import native
from peerd.engine.installer import pip_install
from peerd.engine.llamacpp.installation import HOOKS
ctypes.CDLL(importlib.util.find_spec(HOOKS).origin, 1)
versions = {each.name: each.version for each in importlib.metadata.distributions()}
print(json.dumps([versions, native.variants(), pip_install("--no-deps diskcache")]))
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Where the tools install, and what they may."""
    constraints = tmp_path / "constraints.txt"
    constraints.write_text(re.sub(r"(?m)^torch==.*", r"\g<0>+cpu", (ROOT / "constraints.txt").read_text()))
    variables = {
        **dict.fromkeys(["PIPX_HOME", "UV_TOOL_DIR"], tmp_path / "tools"),
        **dict.fromkeys(["PIPX_BIN_DIR", "UV_TOOL_BIN_DIR", "PIPX_MAN_DIR"], tmp_path / "bin"),
        **dict.fromkeys(["PIP_CONSTRAINT", "UV_CONSTRAINT"], constraints),
        "PIP_COMPILE": 0,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    (tmp_path / "bin").mkdir()
    for tool in ("uv", "pipx"):
        (tmp_path / "bin" / tool).symlink_to(program(tool))
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    shutil.rmtree(tmp_path / "tools", ignore_errors=True)


def output_of(*command):
    return subprocess.check_output(command, text=True)


def assert_works(home):
    from peerd.engine import native

    python = (home / "bin/peerd").resolve().with_name("python")
    versions, variants, advice = json.loads(output_of(python, "-c", DESCRIBE))
    assert versions["fastecdsa"].endswith("+omitted") and versions["torch"].endswith("+cpu")
    assert not [name for name in versions if name.startswith(("nvidia", "cuda", "triton"))]
    assert variants == native.variants() != []
    subprocess.run(advice, shell=True, check=True)
    subprocess.run([python, "-c", "import diskcache"], check=True)
    with local_swarm(save_tiny_gguf(home / "tiny.gguf"), str(home / "bin/peerd")) as swarm:
        swarm.start("0:2", "2:4", options=("--engine", "native"))
        ask = [home / "bin/swarmctl", "generate", "Hello", "--max-new-tokens=8", "--ignore-eos", "--json"]
        assert events_of(output_of(*ask, "--join", swarm.invite))[-1]["completion_tokens"] == 8
    files = [file for file in python.parents[1].rglob("*") if file.is_file() and not file.is_symlink()]
    print(f"{sum(file.stat().st_size for file in files if file.suffix != '.pyc') / 1e6:.0f} MB installed")


@pytest.mark.parametrize("tool", ["uv", "pipx"])
def test_the_wheel_installs_without_a_compiler(tool, home, monkeypatch):
    shutil.copytree(ROOT / "dist", home / "dist")
    [wheel] = Path("dist").glob("peerd-*-cp311-abi3-manylinux_*.whl")
    monkeypatch.setenv("PATH", str(home / "bin"))
    links = ["-f", "dist", "-f", TORCH_LINKS]
    if tool == "uv":
        output_of("uv", "tool", "install", "--python", PYTHON, *links, wheel)
    else:
        output_of(
            "pipx", "install", "--backend=pip", "--python", PYTHON, f"--pip-args={' '.join(links)}", wheel
        )
    assert_works(home)


def test_the_last_commit_installs_from_a_git_url(home, monkeypatch):
    monkeypatch.setenv("PATH", f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}")
    url = f"git+{ROOT.as_uri()}@{output_of('git', '-C', ROOT, 'rev-parse', 'HEAD').strip()}"
    output_of("uv", "tool", "install", "--python", PYTHON, "--find-links", TORCH_LINKS, url)
    assert_works(home)
