"""What is computed with is what was checked, whatever happens to a model's folder meanwhile."""

import os
import shutil

import pytest

from peerd.engine.chat.model_text import load_text
from peerd.engine.choice import EngineOptions
from peerd.engine.engines import load_engine
from peerd.engine.files.checkpoint import open_checkpoint
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks
from tests.engine.driving import checkpoint_of, quiet
from tests.models import save_tiny_llama

pytestmark = pytest.mark.usefixtures("own_cache")

WEIGHTS = "model.safetensors"
CHANGED = r"model\.safetensors has changed"


@pytest.fixture
def folder(tmp_path):
    return save_tiny_llama(tmp_path / "model", blocks=2)


@pytest.fixture
def other(tmp_path):
    return save_tiny_llama(tmp_path / "other", blocks=2, seed=1) / WEIGHTS


def overwrite(source, target):
    """In place, and keeping the date."""
    before = target.stat()
    shutil.copyfile(source, target)
    os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))


def once_at(stage, change):
    pending = [change]
    return lambda label, *_: label.startswith(stage) and pending and pending.pop()()


@pytest.mark.parametrize("change", [overwrite, os.replace, lambda _, target: target.unlink()])
@pytest.mark.parametrize(
    ("path", "quantize"), [("native", "none"), ("native", "int8"), ("transformers", "none")]
)
def test_weights_that_change_while_they_load_are_refused(folder, other, own_cache, path, quantize, change):
    checkpoint, progress = checkpoint_of(folder), once_at("Loading", lambda: change(other, folder / WEIGHTS))
    with pytest.raises(SetupError, match=rf"{CHANGED}|Cannot read .*model\.safetensors"):
        load_engine(checkpoint, Blocks(0, 2), EngineOptions(1, path, quantize), progress)
    assert not [file for file in own_cache.glob("quantized/**/*") if file.is_file()]


def test_weights_that_change_while_they_are_hashed_are_refused(folder, other):
    with pytest.raises(SetupError, match=CHANGED):
        open_checkpoint(str(folder), progress=once_at("Checking", lambda: overwrite(other, folder / WEIGHTS)))


def test_the_ends_that_research_keeps_are_checked_too(folder, other):
    import torch

    from peerd.engine.torch import SplitModel
    from peerd.engine.torch.ends import load_ends

    weights = checkpoint_of(folder).weights(quiet)
    overwrite(other, folder / WEIGHTS)
    with pytest.raises(SetupError, match=CHANGED):
        load_ends(SplitModel(weights.config), weights, torch.float32)


def test_a_tokenizer_is_read_only_as_it_was_hashed(folder):
    checkpoint, path = checkpoint_of(folder), folder / "tokenizer.json"
    path.write_bytes(path.read_bytes())
    assert load_text(checkpoint).encode("Paris", first=True)
    path.write_bytes(path.read_bytes().replace(b"im_end", b"im_fin"))
    with pytest.raises(SetupError, match=r"tokenizer\.json has changed"):
        load_text(checkpoint)
