"""Wheels built from the source package, with another compiler and with none."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pytest

from peerd.engine import native
from tests.engine.native.models import (
    FORMATS,
    QWEN3_WITH_EVERYTHING,
    RandomWeights,
    assert_same_bits,
    load,
    logits_of,
    some_ids,
)
from tests.product.harness import events_of, processes_using

ROOT = Path(__file__).parents[3]

pytestmark = pytest.mark.timeout(900)  # the first test waits for the whole kernel to compile

RUN_EACH_VARIANT = """
import sys
import numpy as np
from tests.engine.native.models import *
weights = RandomWeights("float16", **QWEN3_WITH_EVERYTHING)
logits = {
    name: [logits_of(load(weights, variant=name, formats=each), some_ids(300)) for each in FORMATS.values()]
    for name in native.variants()
}
np.savez("logits.npz", **logits)
assert "torch" not in sys.modules and "transformers" not in sys.modules
"""


def python(*arguments, cwd, **environment):
    result = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def build(kind, source, target, **environment):
    script = f"from setuptools import build_meta; build_meta.build_{kind}({str(target)!r})"
    return python("-c", script, cwd=source, **environment)


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    copy = tmp_path_factory.mktemp("checkout")
    folders = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    for folder in folders.values():
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for file in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / file, copy)
    build("sdist", copy, copy / "dist")
    return next((copy / "dist").iterdir())


def install(sdist, folder, compiler):
    """Unpacks a fresh wheel into `folder`, and returns what its build printed."""
    with tarfile.open(sdist) as archive:
        archive.extractall(folder / "source", filter="data")
    output = build("wheel", next((folder / "source").iterdir()), folder, CC=compiler, CXX=compiler)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder)
    return output


def run_installed(folder, script):
    # -S leaves out the hooks of an editable install, which would lead back to the checkout.
    path = os.pathsep.join([str(folder), sysconfig.get_path("platlib"), str(ROOT)])
    return python("-S", "-c", script, cwd=folder, PYTHONPATH=path)


@pytest.fixture(scope="module")
def built(sdist, tmp_path_factory):
    """A folder with a wheel and its contents, and what the build printed."""
    folder = tmp_path_factory.mktemp("wheel")
    return folder, install(sdist, folder, "clang++" if shutil.which("clang++") else "c++")


def environment_with(wheel, venv):
    """A new environment that borrows this one's packages, but not its editable peerd."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet", "--python", venv]
    subprocess.run([*pip, "install", "--no-deps", "--no-compile", wheel], check=True)
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return venv


def test_the_demo_installed_from_a_wheel_answers_through_a_killed_peer(built, tmp_path):
    venv = environment_with(next(built[0].glob("*.whl")), tmp_path / "venv")
    (temporary := tmp_path / "temporary").mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    outside = {"cwd": temporary, "env": environment | {"TMPDIR": str(temporary)}, "text": True}
    command = [venv / "bin/swarmctl", "demo", "--json", "--max-new-tokens=120", "--ignore-eos"]
    route, *_, done = events_of(subprocess.check_output(command, **outside))
    assert "blue" in done["text"] and done["completion_tokens"] == 120
    assert route["legs"][1]["peer"] not in [leg["peer"] for leg in done["closed"]]
    assert (processes_using(temporary), list(temporary.iterdir())) == ([], [])
    # Python leaves bytecode beside what it ran: the demo itself, and its peers' actors.
    assert {"demo", "leg"} <= {file.name.split(".")[0] for file in venv.rglob("*.pyc")}
    subprocess.run([venv / "bin/python", "-c", "import peerd.engine.native._kernel"], check=True, **outside)


@pytest.mark.skipif(not shutil.which("clang++"), reason="clang is not installed")
def test_clang_builds_a_kernel_that_gives_the_same_bits(built):
    folder, output = built
    assert "clang++" in output
    run_installed(folder, RUN_EACH_VARIANT)
    weights = RandomWeights("float16", **QWEN3_WITH_EVERYTHING)
    expected = np.array([logits_of(load(weights, formats=each), some_ids(300)) for each in FORMATS.values()])
    with np.load(folder / "logits.npz") as results:
        assert list(results) == native.variants()
        for logits in results.values():
            assert_same_bits(logits, expected)


def test_without_a_compiler_the_install_succeeds_and_says_so(sdist, tmp_path):
    assert "installing without it" in install(sdist, tmp_path, str(tmp_path / "no-compiler"))
    script = "from tests.engine.native.models import *; print(native.variants(), native.declines(CONFIG))"
    assert run_installed(tmp_path, script).startswith("[] the native kernel was not built")
    page = Path("daemon", "gateway", "static")
    assert sorted(os.listdir(tmp_path / "peerd" / page)) == sorted(os.listdir(ROOT / page))


def test_a_wheel_for_other_machines_is_not_built_without_the_kernel(sdist, tmp_path, monkeypatch):
    monkeypatch.setenv("PEERD_REQUIRE_KERNEL", "1")
    with pytest.raises(AssertionError, match="no-compiler"):
        install(sdist, tmp_path, str(tmp_path / "no-compiler"))
    assert list(tmp_path.glob("*.whl")) == []
