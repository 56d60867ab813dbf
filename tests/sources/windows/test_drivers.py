"""A source is read alike through each driver."""

from contextlib import ExitStack

import pytest
import sqlalchemy as sa

from etlmanage import SourceError
from tests.support import engine, sql
from tests.support.shop import Shop

pytest_plugins = ["tests.support.shop_fixtures"]
pytestmark = pytest.mark.usefixtures("short_wait")

DRIVERS = {
    "postgresql+psycopg": ("postgres", "psycopg"),
    "postgresql+psycopg2": ("postgres", "psycopg2"),
    "mysql+pymysql": ("mariadb", "pymysql"),
    "mysql+mysqlconnector": ("mariadb", "mysql.connector"),
    "mysql+mysqldb": ("mariadb", "MySQLdb"),
}


@pytest.fixture(params=DRIVERS)
def driven(request, ledger, _databases_to_drop):
    """A shop whose `db` names the driver."""
    fixture, module = DRIVERS[request.param]
    pytest.importorskip(module)
    server = request.getfixturevalue(fixture)
    url = server.new_database()
    _databases_to_drop.append((server, url))
    with ExitStack() as closing:
        shop = Shop(server, url, closing)
        shop.db = sa.make_url(shop.db).set(drivername=request.param)
        yield shop


def autocommit(driver, _):
    if callable(driver.autocommit):
        driver.autocommit(True)
    else:
        driver.autocommit = True


def test_a_row_that_commits_after_a_later_one_is_loaded_once(driven):
    def load():
        own = engine(driven.db)
        sa.event.listen(own, "connect", autocommit)
        return driven.load(), driven.load("id", name="ids", db=own)

    driven.create()
    slow = driven.begin(7)
    driven.insert(8)
    assert load() == ([], [])
    slow.commit()
    assert load() == ([7, 8], [7, 8])


def test_a_window_ends_on_a_finished_unit_of_the_column(driven):
    types = {"timestamptz(0)": 0, "timestamp(2)": 2, "stamp": 0}
    if driven.kind == "mariadb":
        types = {"TIMESTAMP NULL": 0, "DATETIME(2)": 2}
    else:
        sql(driven.url, "CREATE DOMAIN stamp AS timestamptz(0)")
    at = sa.table("events", sa.column("at")).c.at
    for type, digits in types.items():
        driven.create(type, {1: "2024-01-01 10:00:00"})
        for n, column in enumerate([at, sa.func.coalesce(at, at)]):
            assert driven.load(name=f"{type} {n}", column=column, bare=True) == [1]
            [(_, end)] = driven.bounds
            assert end.microsecond % 10 ** (6 - digits) == 0
        sql(driven.url, "DROP TABLE events")


def test_a_decimal_is_an_id_unless_it_has_a_fraction(driven):
    sql(driven.url, "CREATE TABLE events (id DECIMAL, at DECIMAL(10, 2))")
    driven.add({1: 1.5})
    assert driven.load("id") == [1]
    with pytest.raises(SourceError, match="need whole numbers"):
        driven.load("id", name="prices", column="events.at")


def test_what_cannot_be_tracked_is_named(driven):
    driven.create("naive", {1: "0000-00-00" if driven.kind == "mariadb" else "infinity"})
    with pytest.raises(SourceError, match="no window would ever hold"):
        driven.load()
    with pytest.raises(SourceError, match="no table called 'evnts'"):
        driven.load(column="evnts.at")
    if driven.kind == "mariadb":
        weak = sa.make_url(driven.server.new_role(driven.url)).set(drivername=driven.db.drivername)
        with pytest.raises(SourceError, match="GRANT PROCESS"):
            driven.load("id", db=weak)
