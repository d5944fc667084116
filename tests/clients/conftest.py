import json

import pytest

from tests.clients.running import serving
from tests.scripted import save_scripted_model


@pytest.fixture(scope="session")
def url(tmp_path_factory):
    """Its model recites, so clients can run as they are, and it has room for Codex's prompt."""
    config = save_scripted_model(tmp_path_factory.mktemp("models") / "tiny") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 2**16}))
    with serving(config.parent, "0:1", "1:2", "--alias", "gpt-5.5") as url:
        yield url
