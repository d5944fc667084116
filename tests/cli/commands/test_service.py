"""No unit is ever enabled: each is written under a temporary home, and read back."""

import json
import os
import plistlib
import shlex
import shutil
import stat
import subprocess
import sys

import pytest

from peerd.cli.commands.group import run_command
from peerd.cli.service import launchd, systemd
from peerd.cli.service.job import Job
from peerd.daemon.settings.peer_settings import default_state_dir
from peerd.protocol import limits
from peerd.protocol.errors import InvalidRequest
from tests.product.harness import started

AWKWARD = """a b %h $HOME ${X} $$ "c" 'd' \\n ; <é>&"""
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the command is asked for a systemd unit")


@pytest.fixture(autouse=True)
def _home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    """Of a peer that has run."""
    folder = tmp_path_factory.mktemp("service") / "my peer"
    options = ["--blocks", "none", "--listen", "127.0.0.1:0"]
    with started("peerd", tiny_model, "--state-dir", folder, *options) as peer:
        assert peer.stdout.readline().startswith("ready ")
    return folder


@pytest.fixture
def service(folder, capfd):
    def run(*arguments, state_dir=folder):
        return run_command(["service", "--state-dir", str(state_dir), *arguments]), *capfd.readouterr()

    return run


def test_keys_go_only_into_a_private_file_and_invites_nowhere(service, tmp_path, monkeypatch):
    secrets = {"HF_TOKEN": "s3cret", "https_proxy": "http://me:s3cret@proxy"}
    for name, value in (secrets | {"PEERD_JOIN": "peerd1_x", "OLLAMA_MODELS": "here", "OTHER": "x"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    status, printed, notes = service("--print")
    assert status == 0 and f"Environment=OLLAMA_MODELS={tmp_path}/here\n" in printed
    assert "s3cret" not in printed + notes and all(name in notes for name in secrets)
    assert not (tmp_path / "config").exists()
    status, said, _ = service()
    [file] = (tmp_path / "config/systemd/user").iterdir()
    assert status == 0 and f"systemctl --user enable {file.stem}\n" in said and "s3cret" not in said
    assert stat.S_IMODE(file.stat().st_mode) == 0o600 and file.read_text().count("s3cret") == 2
    assert "PEERD_JOIN" not in file.read_text() and "OTHER" not in file.read_text()


def test_a_unit_is_replaced_only_until_it_is_edited(service, tmp_path, monkeypatch):
    service()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert service()[0] == 0
    [file] = (tmp_path / "config/systemd/user").iterdir()
    written = file.read_bytes()
    assert b"Environment=CUDA_VISIBLE_DEVICES=\n" in written
    for edited in (written.replace(b"=5", b"=9"), written + b"Alias=x\n", b"[Unit]\n\xff", b""):
        file.write_bytes(edited)
        status, _, error = service()
        assert (status, file.read_bytes()) == (2, edited) and "was edited" in error


def test_what_could_not_work_is_refused(service, tmp_path, monkeypatch):
    status, _, error = service(state_dir=tmp_path / "new")
    assert status == 2 and "no peer has run" in error and list(tmp_path.iterdir()) == []
    (tmp_path / "config").touch()
    assert "cannot write" in service()[2]
    monkeypatch.setenv("HF_TOKEN", "s3cret\nExecStartPre=/bin/false")
    status, _, error = service()
    assert status == 2 and "HF_TOKEN" in error and "s3cret" not in error
    with pytest.raises(InvalidRequest, match="another folder"):
        systemd.unit_for(Job("peerd", ("/o'brien/python",), {}))


def test_each_folder_has_a_unit_of_its_own(tmp_path):
    names = [Job.of(path, {}).name for path in (default_state_dir(), tmp_path / "a/x", tmp_path / "b/x")]
    assert names[0] == "peerd" and len(set(names)) == 3


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_reads_awkward_words_back(tmp_path):
    (program := tmp_path / "my %h $HOME python").symlink_to(sys.executable)
    unit = systemd.unit_for(Job("peerd", (str(program), "--state-dir", AWKWARD), {"HF_HOME": AWKWARD}))
    unit.write()
    verify = ["systemd-analyze", "verify", "--man=no", unit.file]
    subprocess.run(verify, check=True)
    dump = subprocess.run(verify, env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}, capture_output=True).stdout
    fields = dict(line.strip().partition(": ")[::2] for line in dump.decode().splitlines())
    assert shlex.split(fields["Command Line"].replace("\\$", "$")) == [str(program), "--state-dir", AWKWARD]
    assert 'ExecStart=":/' in unit.text  # the dump does not show that variables are off
    assert fields["Environment"] == f"HF_HOME={AWKWARD}"
    assert (fields["KillMode"], fields["Restart"], fields["StandardOutput"]) == (
        "mixed",
        "on-failure",
        "null",
    )


def test_the_launchd_agent_reads_back_and_is_unloaded_before_it_is_loaded_again(tmp_path):
    job = Job.of(tmp_path / AWKWARD, {"HF_ENDPOINT": AWKWARD})
    (first := launchd.unit_for(job)).write()
    (second := launchd.unit_for(job)).write()
    agent = plistlib.loads(second.file.read_bytes())
    assert second.file == tmp_path / "Library/LaunchAgents" / f"{agent['Label']}.plist"
    assert agent["ProgramArguments"][-2:] == ["--state-dir", str(tmp_path / AWKWARD)]
    assert agent["EnvironmentVariables"] == {"HF_ENDPOINT": AWKWARD}
    assert agent["ExitTimeOut"] > limits.STOP_SECONDS and agent["StandardOutPath"] == os.devnull
    assert [words[1] for words in first.start + second.start] == ["bootstrap", "bootout", "bootstrap"]


def test_the_units_command_brings_the_peer_back_and_sigterm_ends_it(service, folder):
    text = json.loads(service("--print", "--json")[1])["unit"]
    command = shlex.split(text.partition("ExecStart=")[2].splitlines()[0])
    with subprocess.Popen(command, cwd="/", stdout=subprocess.PIPE, text=True) as peer:
        try:
            assert peer.stdout.readline().startswith("ready ")
            assert json.loads(service("--json")[1])["start"][0] == f"swarmctl drain --state-dir '{folder}'"
        finally:
            peer.terminate()
    assert peer.returncode == 0
