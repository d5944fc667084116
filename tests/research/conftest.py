import pytest

from bench.swarm import local_swarm
from peerd.research import swarm_model
from tests.engine.torch.checkpoints import save_family, whole_model
from tests.product.harness import start_rigged
from tests.research.support import peers_here


@pytest.fixture(scope="session")
def tiny_pair(tiny_model):
    """Shared by all modules here."""
    with local_swarm(tiny_model) as swarm:
        start_rigged(swarm, "0:3", "3:6")
        yield swarm


@pytest.fixture(scope="module")
def model(tiny_pair):
    with swarm_model(tiny_pair.invite) as model:
        yield model


@pytest.fixture(scope="module")
def local(tiny_model):
    return whole_model(tiny_model)


@pytest.fixture(scope="module", params=["gpt2", "gemma2", "bloom"])
def family(request, tmp_path_factory):
    """A swarm's model and the same model run locally."""
    folder = save_family(tmp_path_factory.mktemp(request.param), request.param)
    with peers_here(folder, "0:1", "1:4") as invite, swarm_model(invite) as model:
        yield model, whole_model(folder)
