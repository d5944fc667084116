import threading
import time
from types import SimpleNamespace

import platformdirs
import pytest
from huggingface_hub import close_session, constants, file_download
from huggingface_hub.utils import _http

from peerd.engine.files.gguf.sources import ranges
from tests.engine.mock_hub import serve_hub
from tests.models import save_tiny_llama


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Shared, so no test may change it."""
    return save_tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def one_torch_thread():
    """Torch's threads wait for each other at every small step, which takes seconds on a busy machine."""
    import torch

    torch.set_num_threads(1)


@pytest.fixture
def own_cache(tmp_path_factory, monkeypatch):
    """An empty user cache folder."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: folder)
    return folder


@pytest.fixture
def hub_folder(tmp_path):
    return save_tiny_llama(tmp_path / "model", blocks=4, sharded=True)


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that would have been slept between tries at the Hub."""
    asked = []
    for module in (_http, file_download, ranges):
        monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": asked.append}))
    return asked


@pytest.fixture
def hub(hub_folder, tmp_path, monkeypatch, own_cache, pauses):
    """Serves `hub_folder` to this process, which has an empty cache and no token."""
    with serve_hub(hub_folder) as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setenv("HF_TOKEN", "")
        close_session()  # A session keeps the proxies that it began with.
        yield server
        # An abandoned call would retry into a later test, and close the session that all calls share.
        server.resume.set()
        for thread in threading.enumerate():
            if thread.name in ("hub", "files"):
                thread.join()
        close_session()
