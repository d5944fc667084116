import pytest

from peerd.daemon.state.folder import open_state_folder
from peerd.protocol.errors import SetupError


@pytest.mark.parametrize(
    ("content", "advice"),
    [('{"format": 99}', "format 99.*Upgrade"), ('{"format": 1, "sec', "damaged"), ("", "damaged")],
)
def test_a_state_that_cannot_be_read_is_refused_and_left_alone(tmp_path, content, advice):
    (tmp_path / "state.json").write_text(content)
    with pytest.raises(SetupError, match=advice), open_state_folder(tmp_path):
        pytest.fail("it was opened")
    assert (tmp_path / "state.json").read_text() == content


def test_a_file_in_place_of_the_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match="--state-dir"), open_state_folder(tmp_path / "file"):
        pytest.fail("it was opened")
