"""The finding `source_rewound`, and the right set-ups that resemble it."""

import os

import pytest

from etlmanage import ControlDb, SourceError, job_instance
from tests.support import cli, sql
from tests.support.days import commands, follow
from tests.support.history import ok
from tests.support.loads import consume
from tests.support.orders import kinds
from tests.support.rows import create_table

pytest_plugins = ["tests.support.orders", "tests.support.release"]
on_sources = pytest.mark.servers("sqlite", "postgresql", "mariadb")


def accept(*which):
    return ok("accept", *which, "--reason", "it is right")


@on_sources
def test_a_restored_source_stays_stopped_when_its_ids_pass_the_mark(orders):
    orders.load()
    sql(orders.source, "DELETE FROM orders WHERE n > 1")
    for new in (15, 25, 35):
        with pytest.raises(SourceError, match="went back to 2, below the mark 22"):
            orders.load()
        orders.add(new)
    assert kinds() == ["source_rewound"]
    assert "add --allow-shrink" in cli("reset", "orders", "--yes").stderr
    ok("reset", "orders", "--yes", "--allow-shrink")
    orders.load()
    assert (orders.copied(), kinds()) == ([1, 15, 25, 35], [])
    sql(orders.source, "DELETE FROM orders WHERE n = 35")
    with pytest.raises(SourceError):
        orders.load()
    accept("orders", "--source", "orders")
    assert orders.load() == []
    sql(orders.source, "DELETE FROM orders WHERE n = 25")
    with pytest.raises(SourceError, match="went back to 16"):
        orders.load()


@pytest.mark.each_server
@on_sources
def test_an_outbox_that_is_drained_is_no_rewind(orders, server):
    key = {
        "sqlite": "INTEGER PRIMARY KEY AUTOINCREMENT",
        "postgresql": "serial",
        "mariadb": "serial",
    }
    sql(orders.source, f"CREATE TABLE outbox (id {key[server.name]}, n INT)")
    for n in range(2):
        sql(orders.source, f"INSERT INTO outbox (n) VALUES ({n})")
        orders.load(plan={"column": "outbox.id"})
        sql(orders.source, "DELETE FROM outbox")
        orders.load(plan={"column": "outbox.id"})
    assert (orders.copied(), kinds()) == ([0, 1], [])


@pytest.mark.servers("mariadb")
def test_a_standby_that_was_behind_goes_on_once_its_rows_are_all_there(orders, server, tmp_path):
    admin = server.admin_url(orders.source)
    os.environ["ETLMANAGE_URL"] = f"sqlite:///{tmp_path}/control.db"  # which stays writable
    orders = orders.at(target=None)
    how = {"tables": [], "body": str}
    orders.load(**how)
    sql(admin, "SET GLOBAL read_only = 1")
    try:
        sql(admin, "DELETE FROM orders WHERE n > 1")
        for row in ("(21, 21)", "(11, 11)"):
            with pytest.raises(SourceError, match="went back"):
                orders.load(**how)
            sql(admin, f"INSERT INTO orders VALUES {row}")
        assert (orders.load(**how), kinds()) == ([], [])
    finally:
        sql(admin, "SET GLOBAL read_only = 0")


@pytest.fixture
def restored(orders):
    """The stop of a job that has loaded 1, 11 and 21, from a source that has only 1 again."""
    orders.load()
    sql(orders.source, "DELETE FROM orders WHERE n > 1")
    with pytest.raises(SourceError) as stop:
        orders.load()
    return stop.value


@pytest.mark.servers("sqlite")
def test_ids_that_pass_the_mark_without_using_an_old_one_end_the_stop(orders, restored):
    orders.add(25)
    assert (orders.load(), orders.copied(), kinds()) == ([22], [1, 11, 21, 25], [])


@pytest.mark.servers("sqlite")
def test_starting_over_beside_the_old_rows_names_its_price_for_consumers(orders):
    create_table(orders.target, "core")
    orders.load()
    consume(orders.target, "core", "orders", "copy")
    sql(orders.source, "DELETE FROM orders")
    orders.add(2)
    with pytest.raises(SourceError, match="Consumers then drop") as stop:
        orders.load()
    follow(stop.value, "reset")
    orders.load()
    assert orders.copied() == [1, 2, 11, 21]


@pytest.mark.servers("sqlite")
@pytest.mark.parametrize("told", [{}, {"earliest": 0}])
def test_a_job_that_cannot_clear_is_advised_only_a_reset_that_keeps_rows(control_url, told):
    def load(end):
        with job_instance("topic") as job:
            for window in job.offset_windows("offsets", start=0, end=end, **told):
                with window:
                    yield window.start, window.end

    list(load(5))
    with pytest.raises(SourceError, match="below the mark 5") as stop:
        list(load(2))
    assert [words[-1] for words in commands(stop.value)] == ["--keep-rows"]
    follow(stop.value, "reset")
    assert list(load(2)) == [(0, 2)]


@pytest.mark.servers("postgresql")
@pytest.mark.parametrize("accepts", [True, False])
def test_a_role_that_cannot_read_the_sequence_goes_on_after_a_deletion(orders, server, accepts):
    sql(orders.source, "CREATE TABLE events (id INT GENERATED ALWAYS AS IDENTITY, n INT)")
    sql(orders.source, "INSERT INTO events (n) VALUES (1), (2), (3)")
    reader = orders.at(source=server.new_role(orders.source, "SELECT"))
    plan = {"column": "events.id"}
    reader.load(plan=plan)
    sql(orders.source, "DELETE FROM events WHERE n = 3")
    with pytest.raises(SourceError, match="went back") as stop:
        reader.load(plan=plan)
    assert commands(stop.value)[0][0] == "accept"
    if accepts:
        follow(stop.value, "accept")
        assert (reader.load(plan=plan), kinds()) == ([], [])
    sql(orders.source, "INSERT INTO events (n) VALUES (4)")
    reader.load(plan=plan)
    assert (orders.copied(), ControlDb().check()) == ([1, 2, 3, 4], [])
