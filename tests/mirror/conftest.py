"""`pair` is a source and a target in SQLite. marks.py has the marks for other servers."""

import os
from itertools import count

import pytest

from tests.conftest import _controls
from tests.support.mirrors import Pair


@pytest.fixture
def database(request, sqlite, tmp_path, _databases_to_drop):
    """`database(name)` is the URL of an empty database on that server. The ledger is in SQLite."""
    controls = _controls(sqlite)
    _databases_to_drop.append((controls, control := controls.take()))
    os.environ["ETLMANAGE_URL"] = control
    numbers = count(1)

    def create(name):
        if name == "duckdb":
            return f"duckdb:///{tmp_path}/duck_{next(numbers)}.duckdb"
        server = request.getfixturevalue("postgres" if name == "postgresql" else name)
        _databases_to_drop.append((server, url := server.new_database()))
        return url

    return create


@pytest.fixture
def on():
    """The server of `pair`, or "source>target". Parametrize it for others."""
    return "sqlite"


@pytest.fixture
def pair(database, on):
    source, _, target = on.partition(">")
    return Pair(database(source), database(target or source))


@pytest.fixture
def shop(pair):
    """A pair whose three orders have been mirrored."""
    pair.with_orders().mirror()
    return pair
