"""The finding `upserted_input`, and that an upgrade from the first release stops no job."""

import pytest

from etlmanage import LedgerMismatch, SourceError
from tests.support import sql
from tests.support.history import ok, refused
from tests.support.loads import consume
from tests.support.orders import by_hand, create_copy, kinds
from tests.support.rows import create_table

pytest_plugins = ["tests.support.orders", "tests.support.release"]
on_sources = pytest.mark.servers("sqlite", "postgresql", "mariadb")


def accept(*which):
    return ok("accept", *which, "--reason", "it is right")


# upserted_input


@on_sources
def test_a_new_consumer_of_a_job_that_upserts_by_hand_stops(orders):
    for name in ("old", "new"):
        create_table(orders.target, name)
    orders.load()
    consume(orders.target, "old", "orders", "copy")
    orders.load(upserts=True)
    with pytest.raises(SourceError, match="would count twice"):
        consume(orders.target, "new", "orders", "copy")
    consume(orders.target, "old", "orders", "copy")  # it is only told
    assert kinds() == ["upserted_input"] * 2
    accept("old")
    assert len(consume(orders.target, "new", "orders", "copy", upserts=True)) == 3
    assert kinds() == []
    assert "No such finding" in refused("accept", "old", "--reason", "again")
    assert "Name a job" in refused("accept", "--reason", "what?")


# The release.

BY_THE_RELEASE = """
    import sys
    from etlmanage import ControlDb, job_instance
    source, target = sys.argv[1:]
    ControlDb().set_mark("marked", 10, source="orders")
    for name in ("orders", "staged", "marked"):
        table = "copy" if name == "orders" else name
        with job_instance(name, target=target, tables=[table], upserts=name == "orders") as job:
            for w in job.offset_windows("orders", db=source, column="orders.n", start=0, size=10):
                with w:
                    w.connection.exec_driver_sql(f"INSERT INTO {table} VALUES (0, 0, {w.id})")
    with job_instance("core", target=target, tables=["core"]) as job:
        job.upstream("orders")
"""


@on_sources
def test_upgrading_stops_no_job_and_its_next_runs_take_the_facts(orders, release):
    for name in ("staged", "marked"):
        create_copy(orders.target, name, is_indexed=False)
    create_table(orders.target, "core")
    release.run(BY_THE_RELEASE, orders.source, orders.target)

    def load(name):
        table = "copy" if name == "orders" else name
        body = {"tables": [table], "body": lambda window: by_hand(window, table)}
        return orders.load(name, upserts=name == "orders", **body)

    for n in (22, 23):
        sql(orders.target, "DELETE FROM staged")
        orders.add(n)
        assert [load(name) for name in ("orders", "staged", "marked")] == [[n]] * 3
    consume(orders.target, "core", "orders", "copy")
    assert kinds() == ["upserted_input"]
    assert "under no id" in refused("replay", "marked", "--from", 0, "--to", 10)
    orders.add(2, first_id=100)
    assert (load("orders"), sorted(kinds())) == ([], ["late_rows", "upserted_input"])
    for name, table in (("orders", "copy"), ("marked", "marked")):
        sql(orders.target, f"DELETE FROM {table}")
        with pytest.raises(LedgerMismatch, match="emptied"):
            load(name)
