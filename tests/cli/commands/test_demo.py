import os
import signal
from contextlib import contextmanager

import pytest

from tests.product.harness import events_of, processes_using, read_until, started, swarmctl, wait_until


@contextmanager
def endless_demo(model, temporary):
    arguments = ["demo", "--model", model, "--json", "--ignore-eos", "--max-new-tokens=1000"]
    environment = os.environ | {"TMPDIR": str(temporary)}
    # The pipe is too small for the whole answer, so the demo cannot end while nobody reads.
    with started("swarmctl", *arguments, env=environment, start_new_session=True, pipesize=4096) as demo:
        yield demo


def wait_for_moment(moment, demo, temporary):
    if moment == "answering":
        read_until(demo, "token")
    else:
        peers = {"first peer starting": 1, "others starting": 3}[moment]
        wait_until(lambda: len(list(temporary.glob("*/*.log"))) >= peers)


@pytest.mark.parametrize("moment", ["first peer starting", "others starting", "answering"])
def test_ctrl_c_leaves_no_process_or_folder(tiny_model, tmp_path, moment):
    with endless_demo(tiny_model, tmp_path) as demo:
        wait_for_moment(moment, demo, tmp_path)
        assert processes_using(tmp_path)
        os.killpg(demo.pid, signal.SIGINT)
        assert events_of(demo.stdout.read())[-1]["code"] == "cancelled"
        assert demo.wait() == 130
        assert (processes_using(tmp_path), list(tmp_path.iterdir())) == ([], [])
        assert "Traceback" not in demo.stderr.read()


@pytest.mark.parametrize("moment", ["first peer starting", "answering"])
def test_sigkill_leaves_no_process_or_folder(tiny_model, tmp_path, moment):
    with endless_demo(tiny_model, tmp_path) as demo:
        wait_for_moment(moment, demo, tmp_path)
        os.killpg(demo.pid, signal.SIGKILL)
        wait_until(lambda: not processes_using(tmp_path))
    assert list(tmp_path.iterdir()) == []


def test_a_model_that_is_not_there_is_named_in_one_line(tmp_path):
    result = swarmctl("demo", "--model", tmp_path / "absent")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "absent" in result.stderr
