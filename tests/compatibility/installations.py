"""The two installations under test: this checkout, and the release, which is built from git's history."""

import fcntl
import json
import subprocess
import sys
import sysconfig
import tempfile
import venv
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from bench.swarm import PeerProcess, clean_environment

RELEASE_COMMIT = "d96d26a"
HERE = Path(__file__).parent
ROOT = HERE.parents[1]
RECORDED = HERE / "recorded"


def output_of(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@contextmanager
def locked(file):
    with open(file, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


class Installation(NamedTuple):
    programs: Path

    def run(self, program, *arguments):
        return output_of(self.programs / program, *arguments)

    @contextmanager
    def peer(self, model, state_dir, *options, **variables):
        """Does not wait for it to be ready."""
        command = [self.programs / "peerd", model, "--state-dir", state_dir, "--stop-with-stdin", *options]
        command += ["--threads", "1", "--device", "cpu"]
        peer = PeerProcess(list(map(str, command)), state_dir, clean_environment() | variables)
        try:
            yield peer
        finally:
            peer.kill()

    def ask(self, invite, *requests):
        return json.loads(self.run("python", HERE / "asking.py", invite, json.dumps(requests)))

    def status(self, *target):
        return json.loads(self.run("swarmctl", "status", "--json", *target))


CURRENT = Installation(Path(sys.executable).parent)


def install_release():
    """Builds it once, under `build/`. Test processes that come meanwhile wait for that."""
    folder = ROOT / "build" / f"release-{RELEASE_COMMIT}-{sys.implementation.cache_tag}"
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / "lock"):
        if not (folder / "installed").exists():
            _install(folder / "venv")
            (folder / "installed").touch()
    return Installation(folder / "venv" / "bin")


def _install(prefix):
    found = subprocess.run(["git", "cat-file", "-e", f"{RELEASE_COMMIT}^{{commit}}"], cwd=ROOT)
    assert found.returncode == 0, (
        f"The compatibility tests build the release from commit {RELEASE_COMMIT}, which this checkout lacks. "
        "Run them in a full clone; `git fetch --unshallow` completes a shallow one."
    )
    venv.create(prefix, clear=True, symlinks=True)
    # Python runs no .pth file of a folder that is added this way. So the release gets our dependencies, but
    # not the editable install's finder, which leads to this checkout.
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(prefix)}))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    with tempfile.TemporaryDirectory() as source:
        output_of("git", "archive", "--output", f"{source}/release.tar", RELEASE_COMMIT, cwd=ROOT)
        output_of(
            *(prefix / "bin" / "python", "-m", "pip", "install", f"{source}/release.tar"),
            *("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--ignore-installed"),
        )
    variants = Installation(prefix / "bin").run(
        "python", "-c", "from peerd.engine import native; print(*native.variants())"
    )
    assert variants.strip(), "The release's kernel could not be built. It needs a C++17 compiler."
