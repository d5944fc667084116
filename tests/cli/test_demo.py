import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.product.harness import events_of, read_until, started, swarmctl, wait_until

CHECKOUT = Path(__file__).parents[2]


def processes_using(temporary):
    """Finds orphans too, by the variable that they inherited."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TMPDIR") == str(temporary):
                found.append(process)
    return found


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


def install_from_wheel(folder):
    """Into a new environment that borrows this one's packages, but not its editable peerd."""
    source, venv = folder / "source", folder / "venv"
    shutil.copytree(
        CHECKOUT, source, ignore=shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "shared")
    )
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", folder, source], check=True)
    shutil.rmtree(source)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    subprocess.run(
        [*pip, "--python", venv, "install", "--no-deps", "--no-compile", *folder.glob("*.whl")], check=True
    )
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return venv


def test_the_demo_installed_from_a_wheel_answers_through_a_killed_peer(tmp_path):
    venv = install_from_wheel(tmp_path)
    (temporary := tmp_path / "temporary").mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    outside = {"cwd": temporary, "env": environment | {"TMPDIR": str(temporary)}, "text": True}
    command = [venv / "bin/swarmctl", "demo", "--json", "--max-new-tokens=120", "--ignore-eos"]
    route, *_, done = events_of(subprocess.check_output(command, **outside))
    assert "blue" in done["text"] and done["completion_tokens"] == 120
    assert route["legs"][1]["peer"] not in [leg["peer"] for leg in done["closed"]]
    assert (processes_using(temporary), list(temporary.iterdir())) == ([], [])
    # Python leaves bytecode beside what it ran: the demo itself, and its peers' actors.
    assert {"demo", "span"} <= {file.name.split(".")[0] for file in venv.rglob("*.pyc")}
    subprocess.run([venv / "bin/python", "-c", "import peerd.engine.native._kernel"], check=True, **outside)
