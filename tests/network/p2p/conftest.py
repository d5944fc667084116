import pytest

from peerd.protocol import limits


@pytest.fixture
def short_silence(monkeypatch):
    monkeypatch.setattr(limits, "DIAL_SECONDS", 1.0)
