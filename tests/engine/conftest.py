import platformdirs
import pytest

from tests.models import save_tiny_llama


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Shared, so no test may change it."""
    return save_tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def own_facts(tmp_path_factory, monkeypatch):
    """An empty user cache folder."""
    folder = tmp_path_factory.mktemp("facts")
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: folder)
    return folder
