import pytest


@pytest.fixture
def without_fsync(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)  # it takes seconds on a busy disk
