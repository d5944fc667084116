"""llama.cpp's process may die at any time. It never takes the peer along, and never outlives it."""

import subprocess
import sys

import psutil
import pytest

from peerd.engine.choice import EngineOptions
from peerd.engine.engines import load_engine
from peerd.protocol import limits
from peerd.protocol.engine import EngineLost
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks
from tests.engine.driving import checkpoint_of, greedy, load, quiet
from tests.engine.llamacpp.driving import child_of
from tests.product.harness import wait_until
from tests.tiny_gguf import BLOCKS, save_tiny_gguf

PROMPT = [3, 4, 5]


@pytest.fixture
def file(tmp_path):
    return save_tiny_gguf(tmp_path / "tiny.gguf")


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_death_is_reported_once_and_another_child_starts_unasked(file, monkeypatch):
    monkeypatch.setattr(limits, "CHILD_SILENT_TICKS", 3)
    engine = load(file, 0, BLOCKS, "llamacpp")
    expected = greedy([engine], PROMPT, 5)
    for harm, words in ("kill", "was killed"), ("suspend", "stopped answering"):
        getattr(child := wait_until(child_of), harm)()
        with pytest.raises(EngineLost, match=words):
            greedy([engine], PROMPT, 5)
        assert is_gone(child)
        wait_until(child_of)
        assert greedy([engine], PROMPT, 5) == expected
    child = child_of()
    engine.close()
    assert is_gone(child) and child_of() is None
    with pytest.raises(EngineLost):
        greedy([engine], PROMPT, 5)
    assert child_of() is None


def test_a_child_that_cannot_start_again_is_an_outage_until_it_can(file):
    engine = load(file, 0, BLOCKS, "llamacpp")
    expected, hidden = greedy([engine], PROMPT, 5), file.parent.rename(f"{file.parent}-unplugged")
    child_of().kill()
    assert "tiny.gguf" in wait_until(lambda: engine.outage)
    for words in "was killed", "tiny.gguf":
        with pytest.raises(EngineLost, match=words):
            greedy([engine], PROMPT, 5)
    hidden.rename(file.parent)
    wait_until(lambda: not engine.outage)
    assert greedy([engine], PROMPT, 5) == expected
    engine.close()


def test_an_abandoned_or_refused_load_leaves_no_process(file):
    def abandon(label, done, total):
        if label == "Loading weights" and done > total / 2:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        load_engine(checkpoint_of(file), Blocks(0, 2), EngineOptions(1, "llamacpp"), abandon)
    assert child_of() is None
    save_tiny_gguf(file, llama__logit_scale="much", llama__rope__scaling__alpha="much")
    with pytest.raises(SetupError, match=r"Blocks 0:2 did not load: .*(logit_scale|alpha)"):
        load_engine(checkpoint_of(file), Blocks(0, 2), EngineOptions(1, "llamacpp"), quiet)
    assert child_of() is None


@pytest.mark.parametrize("frozen", [False, True])
def test_a_child_leaves_with_a_peer_that_is_killed(file, frozen):
    script = f"from tests.engine.driving import load; it = load({str(file)!r}, 0, 2, 'llamacpp'); input('.')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as peer:
        assert peer.stdout.read(1) == b"."
        child = child_of(peer.pid)
        if frozen:
            child.suspend()
            wait_until(lambda: child.status() == psutil.STATUS_STOPPED)
        peer.kill()
    wait_until(lambda: is_gone(child))
