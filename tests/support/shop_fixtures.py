"""Fixtures for tests of windows, which name this module in `pytest_plugins`."""

from contextlib import ExitStack

import pytest

from etlmanage.sources.windows import horizon
from tests.support.shop import Shop


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    """A control database for tests in which only the source's server matters."""
    monkeypatch.setenv("ETLMANAGE_URL", f"sqlite:///{tmp_path}/control.db")


@pytest.fixture
def shop(server, new_database, ledger):
    with ExitStack() as closing:
        yield Shop(server, new_database(), closing)


@pytest.fixture
def short_wait(monkeypatch):
    monkeypatch.setattr(horizon, "WAIT", 0.15)
