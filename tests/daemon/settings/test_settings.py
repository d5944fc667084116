import pytest

from peerd.daemon.settings.peer_settings import load_settings
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "peerd.toml").write_bytes(text.encode(encoding))
        return str(tmp_path / "peerd.toml")

    return write


def test_flags_beat_variables_which_beat_the_file(config):
    file = config('model = "m"\nthreads = 1\nmax-length = 1\nmemory = 1')
    variables = {"PEERD_CONFIG": file, "PEERD_THREADS": "2", "PEERD_MAX_LENGTH": "2"}
    settings = load_settings({"threads": "3"}, variables)
    assert (settings.threads, settings.max_length, settings.memory) == (3, 2, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_saved_by_windows_works(config, tmp_path, encoding):
    file = config('model = "m"\r\nblocks = "0:15"\r\nstate_dir = "café"\r\n', encoding)
    settings = load_settings({}, {}, file)
    assert (settings.model, settings.blocks, settings.state_dir) == ("m", Blocks(0, 15), tmp_path / "café")


def test_an_unknown_key_is_named_with_the_nearest(config):
    with pytest.raises(SetupError, match=r"atn_cache.*nearest is attn_cache_size"):
        load_settings({"model": "m"}, {}, config('atn_cache = "1GB"'))


@pytest.mark.parametrize(
    ("written", "size"),
    [("300MB", 300 * 10**6), ("1.5GiB", 3 * 2**29), ("2 gb", 2 * 10**9), ("314572800", 314572800)],
)
def test_sizes_are_read_as_people_write_them(written, size):
    assert load_settings({"model": "m", "memory": written}, {}).memory == size


def test_a_bad_variable_is_named():
    with pytest.raises(SetupError, match="PEERD_THREADS"):
        load_settings({"model": "m"}, {"PEERD_THREADS": "many"})


@pytest.mark.parametrize(
    ("line", "cause"),
    [('model =\xa0"m"', "no-break"), ("model = “m”", "curly"), ('model = "C:\\Users"', "backslashes")],
)
def test_a_syntax_error_that_is_hard_to_see_is_explained(config, line, cause):
    with pytest.raises(SetupError, match=f"line 1.*{cause}"):
        load_settings({}, {}, config(line))


def test_adapters_come_from_flags_a_variable_or_a_table(config):
    sources = [
        ({"adapter": ("poet=/srv/a,b", "sql=owner/name")}, {}),
        ({}, {"PEERD_ADAPTER": "poet=/srv/a,b, sql=owner/name"}),
        ({}, {"PEERD_CONFIG": config('[adapter]\npoet = "/srv/a,b"\nsql = "owner/name"')}),
    ]
    for flags, variables in sources:
        settings = load_settings({"model": "m"} | flags, variables)
        assert settings.adapter == (("poet", "/srv/a,b"), ("sql", "owner/name"))


@pytest.mark.parametrize("given", ["./poet", "poet=", "a b=c", "a=b,a=c", [f"a{n}=b" for n in range(17)], 3])
def test_a_bad_adapter_option_is_refused(given):
    with pytest.raises(SetupError, match="--adapter cannot be"):
        load_settings({"model": "m", "adapter": given}, {})


def test_folders_in_the_config_file_start_at_the_file(config, tmp_path):
    file = config('model = "./big"\ndraft = "../small"\nadapter = {poet = "./poet", sql = "owner/name"}')
    settings = load_settings({}, {}, file)
    assert (settings.model, settings.draft) == (str(tmp_path / "big"), str(tmp_path / "../small"))
    assert settings.adapter == (("poet", str(tmp_path / "poet")), ("sql", "owner/name"))
    assert load_settings({"model": "./big"}, {}, file).model == "./big"
    settings = load_settings({}, {}, config('model = "models/big.gguf"\ndraft = "owner/small:small.gguf"'))
    assert (settings.model, settings.draft) == (str(tmp_path / "models/big.gguf"), "owner/small:small.gguf")


def test_a_config_path_with_a_mistyped_home_is_named():
    with pytest.raises(SetupError, match=r"cannot read the config file ~\.config/peerd\.toml"):
        load_settings({}, {}, "~.config/peerd.toml")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"model": "o/m@main", "revision": "v2"}, "two revisions"),
        ({"model": "o/m@"}, "'' is not a revision"),
        ({"model": "o/m", "revision": "a b"}, "'a b' is not a revision"),
        ({"model": "o/m", "draft": "o/d@"}, "not a revision for o/d"),
    ],
)
def test_a_malformed_revision_is_a_bad_setting(flags, message):
    with pytest.raises(SetupError, match=message):
        load_settings(flags, {})


def test_a_folders_name_holds_no_revision(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine@").mkdir()
    assert load_settings({"model": "mine@"}, {}).model == "mine@"


def test_an_invite_in_place_of_the_model_is_refused_and_not_repeated():
    with pytest.raises(SetupError, match=r"^that is an invite, not a model; put --join before it.$"):
        load_settings({"model": "peerd1_" + "a" * 150}, {})


def test_a_port_alone_is_refused_with_an_example_on_loopback():
    with pytest.raises(SetupError, match=r"like 127.0.0.1:8000"):
        load_settings({"model": "a/b", "http": "8000"}, {})
