import pytest

from peerd.daemon.settings.decoding import decode_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_reads_as_windows_saves_it(encoding):
    assert decode_text("\ufeffé\r\n你🙂".encode(encoding)) == "é\n你🙂"


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"a\n\xe9", "line 2 is not valid UTF-8"),
        (b"\xef\xbb\xbfa\n\xe9", "line 2 is not valid UTF-8"),
        ("\ufeff上\n".encode("utf-16-le") + b"a", "line 2 is not valid UTF-16"),
        ("ab".encode("utf-16-le"), "NUL"),
    ],
)
def test_other_encodings_are_refused_rather_than_guessed(data, reason):
    with pytest.raises(ValueError, match=reason):
        decode_text(data)
