import os

import pytest

from bench.swarm import local_swarm
from tests.models import save_tiny_llama


@pytest.fixture(scope="session", autouse=True)
def _away_from_the_users_own_peer(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        for name in [name for name in os.environ if name.startswith("PEERD_")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="module")
def tiny_pair(tiny_model):
    """Two rigged peers that a module's tests share, and leave running."""
    from tests.product.harness import start_rigged

    with local_swarm(tiny_model) as swarm:
        start_rigged(swarm, "0:3", "3:6")
        yield swarm
