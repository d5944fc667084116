import pytest

from peerd.network.lan import board
from tests.network.lan.air import Air


@pytest.fixture
def air(monkeypatch, mock_clock):
    """The clock stands still until a test moves it."""
    air = Air()
    monkeypatch.setattr(board, "_open_station", air.open_station)
    return air
