"""What a peer that is given neither a model nor an invite comes back with."""

import dataclasses
import shutil
import stat

import pytest
import structlog
from structlog.testing import capture_logs

from peerd.daemon.recalling import plan_start
from peerd.daemon.state.folder import Membership, StateFolder
from peerd.protocol.errors import SetupError
from peerd.protocol.membership.contact import Address, Contact
from peerd.protocol.membership.invite import Invite
from peerd.protocol.model import Blocks, Manifest
from tests.compatibility.installations import RECORDED
from tests.compatibility.recording import HUB_NAME

INVITE = Invite(bytes(32), Contact("12D3Koo", (Address("127.0.0.1", 7433),))).encode()
LOG = structlog.get_logger()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "state").mkdir()
    return tmp_path / "state"


def hold(folder, weights):
    swarm = Membership(bytes(32), Manifest("owner/swarms", None, {"weights": weights}))
    StateFolder(folder).save(port=7433, swarm=swarm, addresses=())


@pytest.fixture
def run(folder):
    """A start that works."""

    def start(variables=None, config=None, forget=False, **flags):
        planned = plan_start({"state_dir": str(folder)} | flags, variables or {}, config, forget=forget)
        if not (folder / "state.json").exists():
            hold(folder, "1")
        planned.remember(LOG)
        return planned.settings

    return start


def test_it_comes_back_as_it_ran_from_any_working_directory(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("model", "poet"):
        (tmp_path / name).mkdir()
    flags = {"draft": "owner/small", "http": "127.0.0.1:8000", "alias": ("a", "b"), "blocks": "0:3"}
    first = run({"PEERD_MEMORY": "6GB"}, model="model", adapter=("poet=./poet",), new_swarm=True, **flags)
    monkeypatch.chdir("/")
    paths = {"model": str(tmp_path / "model"), "adapter": (("poet", str(tmp_path / "poet")),)}
    assert run() == run() == dataclasses.replace(first, new_swarm=False, **paths)


def test_what_is_given_wins_and_is_then_remembered_too(run, tmp_path):
    run(model="m", threads="1", max_length="1", memory="1", name="first")
    (config := tmp_path / "peerd.toml").write_text("memory = 4")
    second = run({"PEERD_MAX_LENGTH": "3"}, str(config), threads="2")
    assert (second.name, second.threads, second.max_length, second.memory) == ("first", 2, 3, 4)
    assert run() == second


def test_the_config_file_is_read_again_and_nothing_of_it_lingers(run, tmp_path):
    (config := tmp_path / "peerd.toml").write_text(f'join = "{INVITE}"\nthreads = 1\nmemory = 1\nname = "a"')
    run(config=str(config), threads="2")
    config.write_text(f'join = "{INVITE}"\nthreads = 1\nname = "b"')
    again = run()
    assert (again.join, again.threads, again.memory, again.name) == ((), 2, None, "b")
    config.unlink()
    assert run().name is None


@pytest.mark.parametrize("afresh", [{"model": "m"}, {"join": (INVITE,)}, {"pair": True}, {"forget": True}])
def test_a_model_an_invite_or_forget_starts_afresh(run, afresh):
    run(model="m", threads="1")
    assert run(**afresh).threads is None
    assert (run().threads, run().pair) == (None, False)


def test_a_follower_stays_one_and_keeps_its_blocks_only_for_the_same_model(run, folder):
    run(join=(INVITE,), blocks="0:3")
    assert (run().model, run().join, run().blocks) == ("", (), Blocks(0, 3))
    hold(folder, "2")
    assert run().blocks == "auto"
    with pytest.raises(SetupError, match="no model was given"):
        run(new_swarm=True)


def test_a_folder_of_the_first_release_comes_back_with_its_model_as_its_own(run, folder):
    shutil.copy(RECORDED / "first" / "state.json", folder)
    assert run().model == run().model == HUB_NAME


def test_the_api_key_is_kept_in_private_and_the_log_names_all_else(run, folder):
    run({"PEERD_API_KEY": "sesame"}, join=(INVITE,), http="0.0.0.0:8000")
    start = plan_start({"state_dir": str(folder)}, {})
    with capture_logs() as lines:
        start.log_recalled(structlog.get_logger())
    assert start.settings.api_key == "sesame"
    assert [line["recalled"] for line in lines] == ["--api-key hidden --http 0.0.0.0:8000"]
    assert stat.S_IMODE((folder / "options.json").stat().st_mode) == 0o600
    assert INVITE not in (folder / "options.json").read_text()


@pytest.mark.parametrize("text", ["{", '{"format": 2}', '{"format": 1, "options": {"later": 1}}'])
def test_options_that_cannot_be_read_are_left_alone_and_forget_leads_out(run, folder, text):
    hold(folder, "1")
    (folder / "options.json").write_text(text)
    with pytest.raises(SetupError, match=r"options\.json.*--forget"):
        run()
    assert (folder / "options.json").read_text() == text
    assert run(forget=True).model == ""
