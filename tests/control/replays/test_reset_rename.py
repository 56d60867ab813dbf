"""Starting over, renaming, a start that moves back, and what a mark has passed."""

import os

import pytest
import sqlalchemy as sa

from etlmanage import (
    AlreadyRunning,
    ControlDb,
    LedgerMismatch,
    ReplayRefused,
    SourceError,
    UsageError,
    job_instance,
)
from tests.support import cli, sql
from tests.support.history import ok, refused
from tests.support.loads import Boom, consume, ledger
from tests.support.orders import by_hand
from tests.support.rows import create_table

pytest_plugins = ["tests.support.orders"]
on_controls = pytest.mark.servers("sqlite", "postgresql", "mariadb")


def follow(orders, of="orders", **options):
    with job_instance("core", target=orders.target, tables=["core"]) as job:
        for taken in job.upstream(of, **options):
            with taken:
                rows = sa.select(sa.column("n")).select_from(sa.table("copy")).where(taken.where())
                taken.write("core", taken.connection.execute(rows))
    return orders.copied("core")


def lose_the_ledger(orders, new_database, *names):
    os.environ["ETLMANAGE_URL"] = new_database()
    for name in names:
        ControlDb().reconcile(name, orders.target)


def test_reset_asks_and_the_next_run_starts_over_with_another_column(orders, server):
    create_table(orders.target, "core")
    orders.load()
    follow(orders, source="orders")
    shown = cli("reset", "orders", input="n\n")
    assert shown.exit_code == 1 and "It gives up 3 increments (3 rows)" in shown.stdout
    assert "core follows with 3 increments" in ok("reset", "orders", "--dry-run")
    assert orders.load() == []
    assert cli("reset", "orders", input="y\n").exit_code == 0
    sql(orders.source, "UPDATE orders SET n = n + 1")
    by_id = {"plan": {"column": "orders.id", "size": 100}}
    assert orders.load(**by_id) == [0]
    assert orders.copied() == follow(orders, source="orders") == [2, 12, 22]
    assert ControlDb().mark("orders") == 22
    assert (ControlDb().check(), ControlDb().report("gaps")) == ([], [])
    lose_the_ledger(orders, server.new_database, "orders", "core")
    assert orders.load(**by_id) == []
    assert (follow(orders, source="orders"), ControlDb().mark("orders")) == ([2, 12, 22], 22)


def test_a_source_that_is_only_named_like_a_retired_one_stays_in_use(orders, server):
    name = "orders (until reset 7)"
    orders.load(source=name)
    lose_the_ledger(orders, server.new_database, "orders")
    assert (orders.load(source=name), orders.copied()) == ([], [1, 11, 21])
    assert ControlDb().mark("orders", source=name) == 22


def test_a_retired_source_follows_a_rename_through_a_lost_ledger(orders, server):
    orders.load()
    ControlDb().reset("orders")
    orders.load()
    ControlDb().rename("source", "orders", "orders", "shop")
    orders.load(source="shop")
    lose_the_ledger(orders, server.new_database, "orders")
    names = sql(os.environ["ETLMANAGE_URL"], "SELECT was_named FROM etl_source")
    assert {was_named for (was_named,) in names} == {None, "shop"}
    assert (orders.load(source="shop"), orders.copied()) == ([], [1, 11, 21])


@on_controls
def test_reset_refuses_a_later_start_before_it_clears(orders):
    orders.load()
    ControlDb().reset("orders")
    with pytest.raises(ReplayRefused, match="the script starts at 10"):
        orders.load(plan={"start": 10})
    assert orders.copied() == [1, 11, 21]
    ok("reset", "orders", "--cancel")
    assert orders.load(plan={"start": 10}) == []
    ok("reset", "orders", "--yes", "--allow-shrink")
    orders.load(plan={"start": 10})
    assert orders.copied() == [11, 21]


@on_controls
def test_reset_starts_a_cursor_and_a_half_loaded_increment_over(orders):
    def run(fail=False):
        with job_instance("sync", target=orders.target, tables=["copy"]) as job:
            for read in job.cursor("changes", start=0):
                with read:
                    read.write("copy", [{"n": read.position}])
                    read.checkpoint(read.position + 1)
                    if fail:
                        raise Boom

    run()
    with pytest.raises(Boom):
        run(fail=True)
    assert "reset" in refused("replay", "sync", "--all")
    ControlDb().reset("sync")
    run()
    assert orders.copied() == [0]


@on_controls
def test_reset_is_refused_where_the_rows_would_stay(orders):
    orders.load(tables=[], body=by_hand)
    assert "--keep-rows" in refused("reset", "orders", "--yes")
    with job_instance("drain", target=orders.target) as job:
        job.unmarked_rows("inbox", column="copy.id", size=1)
        with pytest.raises(AlreadyRunning):
            ControlDb().reset("drain")
    assert "keep their stamps" in refused("reset", "drain", "--yes")
    ok("reset", "orders", "--yes", "--keep-rows")
    orders.load(tables=[], body=by_hand)
    assert orders.copied() == [1, 1, 11, 11, 21, 21]


def test_rename_keeps_ledger_history_and_consumers_also_in_the_receipts(orders, server, backups):
    create_table(orders.target, "core")
    orders.load()
    follow(orders)
    restore = backups.take(orders.target)
    ControlDb().rename("job", "orders", "sales")
    ControlDb().rename("source", "sales", "orders", "shop")
    with pytest.raises(SourceError, match="renamed to sales"):
        follow(orders)
    ControlDb().replay("sales", start=0, end=10)
    orders.add(25)
    assert follow(orders, "sales") == [1, 11, 21]
    assert orders.load("sales", "shop") == [0, 22]
    assert follow(orders, "sales") == [1, 11, 21, 25]
    assert len(list(ControlDb().instances("sales"))) == 2
    restore()  # to the old names
    with pytest.raises(LedgerMismatch):
        orders.load("sales", "shop")
    for name in ("sales", "core"):
        ControlDb().reconcile(name, orders.target)
    orders.load("sales", "shop")
    assert follow(orders, "sales") == [1, 11, 21, 25]
    lose_the_ledger(orders, server.new_database, "sales", "core")
    assert orders.load("sales", "shop") == []
    assert follow(orders, "sales") == orders.copied() == [1, 11, 21, 25]


@on_controls
def test_rename_takes_steps_and_an_unfinished_run_along(orders):
    def run(name, fail, **options):
        def part(step, key):
            if key == fail:
                raise Boom
            step.write("copy", [{"n": key}])

        with job_instance(
            name, target=orders.target, tables=["copy"], params={"day": 1}, **options
        ) as job:
            job.partitions("part", part, [1, 2], workers=1)

    with pytest.raises(Exception, match="Boom"):
        run("old", 2)
    ok("rename", "job", "old", "new")
    ok("rename", "work-item", "new", "", "north")
    run("new", None, work_item="north")
    assert orders.copied() == [1, 2]
    with pytest.raises(UsageError, match="renamed to new"):
        run("old", None)
    ok("rename", "job", "new", "old")
    run("old", None, work_item="north")


@on_controls
def test_rename_refuses_a_running_job_and_a_name_that_has_loaded(orders):
    orders.load(plan={"end": 10})
    orders.load("other", plan={"start": 10})
    assert "a ledger of its own" in refused("rename", "job", "orders", "other")
    assert "Did you mean 'orders'" in refused("rename", "source", "orders", "order", "x")
    with job_instance("orders"):
        assert "is running" in refused("rename", "job", "orders", "sales")


def test_a_source_that_has_loaded_nothing_cannot_take_its_own_name(control_url, tmp_path):
    with job_instance("load") as job:
        assert not list(job.files("drop", tmp_path / "*.csv"))
    assert "has that name already" in refused("rename", "source", "load", "drop", "drop")
    assert "Source 'drop' starts over" in ok("reset", "load", "--dry-run")


def test_a_start_that_moves_back_is_a_backfill(orders, server):
    assert orders.load(plan={"start": 20}) == [20]
    assert orders.load(plan={"start": 30}) == []
    assert orders.load(plan={"start": 10}) == [10]
    lose_the_ledger(orders, server.new_database, "orders")
    assert orders.load(plan={"start": 10}) == []
    assert orders.load(plan={"start": 0}) == [0]
    assert (orders.copied(), ControlDb().report("gaps")) == ([1, 11, 21], [])


@on_controls
def test_what_a_mark_has_passed_is_not_loaded_again_unasked(orders, new_database):
    sql(orders.target, "INSERT INTO copy VALUES (11, 11, NULL)")
    ok("mark", "orders", "--source", "orders", "--set", 20)
    assert orders.load(plan={"start": 10}) == [20]
    lose_the_ledger(orders, new_database, "orders")
    assert "under no id" in refused("replay", "orders", "--from", 10, "--to", 30)
    assert "under no id" in refused("reset", "orders", "--yes")
    assert orders.load(plan={"start": 10}) == []
    with pytest.raises(SourceError, match="start has moved back"):
        orders.load()
    ok("replay", "orders", "--all")
    ok("replay", "orders", "--from", 0, "--to", 10, "--keep-rows")
    assert orders.load(plan={"start": 10}) == [0, 20]
    assert (orders.copied(), len(ledger("orders"))) == ([1, 11, 21], 3)


@on_controls
def test_allow_shrink_lists_the_consumers_that_may_shrink(orders):
    create_table(orders.target, "core")
    orders.load()
    consume(orders.target, "core", "orders", "copy")
    assert "It may shrink too" in ok("replay", "orders", "--all", "--allow-shrink", "--dry-run")
