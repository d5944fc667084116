import os
import shutil
from pathlib import Path

import pytest
import structlog

from bench.swarm import local_swarm
from tests.models import save_tiny_llama

# Tests run side by side, and torch's idle threads would spin on the cores that the others need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(scope="session", autouse=True)
def _away_from_the_users_own_peer(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        for name in [name for name in os.environ if name.startswith("PEERD_")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session", autouse=True)
def _away_from_the_users_own_cache(tmp_path_factory):
    """Only peerd's folder starts empty. Those of the Hub, pip and the rest are links to the real ones."""
    real = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    (real / "huggingface").mkdir(parents=True, exist_ok=True)
    folder = tmp_path_factory.mktemp("cache")
    for entry in real.iterdir():
        if entry.name != "peerd":
            (folder / entry.name).symlink_to(entry)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        yield
    shutil.rmtree(folder / "peerd" / "quantized", ignore_errors=True)


@pytest.fixture(autouse=True)
def _with_structlog_as_at_first():
    """`capture_logs` leaves it configured, which sends later tests' notices to stdout."""
    yield
    structlog.reset_defaults()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture
def swarm(tiny_model):
    """With no peers yet."""
    with local_swarm(tiny_model) as swarm:
        yield swarm


@pytest.fixture(scope="module")
def tiny_pair(tiny_model):
    """Two rigged peers that a module's tests share, and leave running."""
    from tests.product.harness import start_rigged

    with local_swarm(tiny_model) as swarm:
        start_rigged(swarm, "0:3", "3:6")
        yield swarm
