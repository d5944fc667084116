import pytest

from peerd.network.p2p import handshake
from peerd.protocol import limits


@pytest.fixture
def short_silence(monkeypatch):
    monkeypatch.setattr(limits, "DIAL_SECONDS", 1.0)


@pytest.fixture
def declining(monkeypatch):
    """Listeners know only yamux, as those of older releases do."""
    choose = handshake.choose
    monkeypatch.setattr(
        handshake,
        "choose",
        lambda channel, names: choose(channel, [n for n in names if n != handshake.SEALED]),
    )


@pytest.fixture(params=["sealed", "yamux"])
def either_pipe(request):
    if request.param == "yamux":
        request.getfixturevalue("declining")
