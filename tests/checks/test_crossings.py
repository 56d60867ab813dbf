"""Where the checks meet renames, resets, restores, steps and keys."""

import os
import re
import shlex

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, LedgerMismatch, SourceError, job_instance
from tests.support import cli, sql
from tests.support.history import ok
from tests.support.orders import create_copy, kinds

pytest_plugins = ["tests.support.orders"]
on_sqlite = pytest.mark.servers("sqlite")
pytestmark = pytest.mark.servers("sqlite", "postgresql", "mariadb")
KEYS = {"keys": {"copy": "id"}}


def keyed(orders):
    sql(orders.target, "DROP TABLE copy")
    create_copy(orders.target, key="PRIMARY KEY")


def windows(job, orders, name="orders", **more):
    tracked = {"db": orders.source, "column": "orders.n", "start": 0, "size": 10, "lag": 0}
    return job.offset_windows(name, **tracked | more)


def copy(job, orders, *name, **more):
    for window in windows(job, orders, *name, **more):
        with window:
            window.write("copy", window.read())


def paste(text, verb, *more):
    """Run the first such command that the message names."""
    words = shlex.split(re.search(rf"etlmanage ({verb} .*?)(?:[.,] |$)", str(text))[1])
    result = cli(*words, *more)
    assert result.exit_code == 0, f"{words}: {result.output}"


def lose_the_ledger(orders, new_database, *names):
    os.environ["ETLMANAGE_URL"] = new_database()
    for name in names:
        ControlDb().reconcile(name, orders.target)


def follow(orders, of="orders", **options):
    with job_instance("core", target=orders.target, tables=["core"]) as job:
        for taken in job.upstream(of, **options):
            with taken:
                rows = sa.select(sa.column("n")).select_from(sa.table("copy")).where(taken.where())
                taken.write("core", taken.connection.execute(rows))
    return orders.copied("core")


def verified(run, name="orders", **which):
    since = ControlDb().verify(name, **which)
    run()
    return ControlDb().verified(name, since)


def test_a_row_that_moves_out_of_the_first_window_is_not_doubled(orders):
    orders.add(2, 3)
    orders.load()
    sql(orders.source, "UPDATE orders SET n = 12 WHERE id = 3")  # the oldest row is still there
    orders.load()
    assert sql(orders.target, "SELECT count(*) FROM copy WHERE id = 3") == [(1,)]


def test_a_keyed_row_that_is_dated_back_is_loaded_or_reported(orders):
    keyed(orders)
    orders.load(**KEYS)
    sql(orders.source, "UPDATE orders SET n = 5 WHERE id = 11")
    orders.load(**KEYS), orders.load(**KEYS)
    found = verified(lambda: orders.load(**KEYS))
    assert orders.copied() == [1, 5, 21] and not found.findings


def test_the_move_for_a_row_that_has_moved_does_not_double_it(orders):
    orders.add(0)
    orders.load()
    sql(orders.source, "UPDATE orders SET n = 20 WHERE id = 11")
    orders.load()
    paste(ControlDb().findings()[0]["move"], "replay")
    orders.load()
    assert orders.copied() == [0, 1, 20, 21] and not kinds()


def test_a_ledger_lost_between_rename_and_the_next_run_doubles_nothing(orders, new_database):
    orders.load()
    ok("rename", "job", "orders", "sales")
    os.environ["ETLMANAGE_URL"] = new_database()
    with pytest.raises(LedgerMismatch) as stop:
        orders.load("sales")
    assert "etlmanage reconcile sales" in str(stop.value)
    ok("reconcile", "sales", "--target", orders.target)
    with pytest.raises(LedgerMismatch) as stop:
        orders.load("sales")
    assert "etlmanage reconcile orders" in str(stop.value)
    ok("reconcile", "orders", "--target", orders.target)
    with pytest.raises(SourceError) as twin:
        orders.load("sales")
    paste(twin.value, "rename")
    orders.load("sales")
    assert orders.copied() == [1, 11, 21]


def test_a_reset_and_a_script_with_a_new_column_and_source_name_double_nothing(orders):
    orders.load()
    ok("reset", "orders", "--yes")
    anew = {"source": "by_id", "plan": {"column": "orders.id"}}
    with pytest.raises(SourceError) as stop:
        orders.load(**anew)
    paste(stop.value, "rename")
    assert orders.load(**anew) and orders.copied() == [1, 11, 21]


def in_step(orders, name="orders"):
    with job_instance(name, target=orders.target, tables=["copy"]) as job:
        job.step("load", copy, orders)


def test_the_rename_that_a_step_names_works(orders):
    in_step(orders)
    with pytest.raises(SourceError) as stop:
        in_step(orders, "sales")
    paste(stop.value, "rename")
    in_step(orders, "sales")
    assert orders.copied() == [1, 11, 21]


def test_verify_finds_retracted_rows_that_a_restored_table_brings_back(orders):
    orders.load()
    sql(orders.target, "CREATE TABLE saved AS SELECT * FROM copy")
    ok("reset", "orders", "--yes")
    orders.load()
    sql(orders.target, "INSERT INTO copy SELECT * FROM saved")
    assert verified(orders.load).findings


def test_a_dimension_keyed_by_id_is_no_late_row(orders):
    create_copy(orders.target, "customers", key="PRIMARY KEY")

    def both(window):
        window.write("copy", window.read()), window.write("customers", [{"id": 7, "n": 0}])

    how = {"keys": {"customers": "id"}, "tables": ["copy"], "body": both}
    assert (orders.load(**how), orders.load(**how), kinds()) == ([0, 10, 20], [], [])


def test_reset_warns_of_a_consumer_that_does_not_follow(orders):
    create_copy(orders.target, "core")
    orders.load(), follow(orders, follow_replays=False)
    assert "core has follow_replays=False" in ok("reset", "orders", "--dry-run")


def test_a_start_that_moves_back_over_a_history_job_doubles_nothing(orders):
    orders.load(plan={"start": 20})
    orders.load("history", plan={"end": 20})
    with pytest.raises(SourceError) as stop:
        orders.load()
    paste(stop.value, "replay")
    orders.load()
    assert orders.copied() == [1, 11, 21]


def test_rename_does_not_clear_a_rewound_source(orders):
    orders.load()
    sql(orders.source, "DELETE FROM orders WHERE n > 1")
    with pytest.raises(SourceError):
        orders.load()
    orders.add(12, 20, 30)
    ok("rename", "job", "orders", "sales")
    with pytest.raises(SourceError):
        orders.load("sales")


@pytest.mark.servers("postgresql")
def test_verify_does_not_pass_a_table_that_it_may_not_read(orders, server):
    orders.load()
    role = server.new_role(orders.target, "SELECT, INSERT, UPDATE, DELETE")
    sql(orders.target, f"REVOKE SELECT ON copy FROM {sa.make_url(role).username}")
    sql(orders.target, "DELETE FROM copy WHERE n = 11")
    found = verified(orders.at(target=role).load)
    assert (found.waiting, found.increments) == (["orders"], [])


def test_verify_does_not_pass_late_rows_that_the_script_did_not_load(orders):
    def run():
        with job_instance("orders", target=orders.target, tables=["copy"]) as job:
            plan = windows(job, orders)
            if plan.pending:
                for window in plan:
                    with window:
                        window.write("copy", window.read())

    run()
    orders.add(2)
    found = verified(run)
    assert "late rows" in found.waiting[0]


@on_sqlite
def test_a_job_that_writes_before_its_source_notices_an_emptied_table(orders):
    def run():
        with job_instance("orders", target=orders.target, tables=["copy"]) as job:
            job.connection.exec_driver_sql("INSERT INTO log VALUES (1)")
            plan = windows(job, orders)
            job.checkpoint()
            for window in plan:
                with window:
                    window.write("copy", window.read())

    sql(orders.target, "CREATE TABLE log (n INT)")
    run()
    sql(orders.target, "DELETE FROM copy")
    with pytest.raises(LedgerMismatch):
        run()


def test_a_target_restored_to_before_a_reset_doubles_nothing(orders, backups):
    orders.load()
    restore = backups.take(orders.target)
    ok("reset", "orders", "--yes")
    orders.load()
    restore()
    with pytest.raises(LedgerMismatch):
        orders.load()
    ControlDb().reconcile("orders", orders.target)
    orders.load()
    assert orders.copied() == [1, 11, 21]


def test_a_ledger_restored_to_before_a_reset_can_be_reconciled(orders, backups, control_url):
    orders.load()
    restore = backups.take(control_url)
    ok("reset", "orders", "--yes")
    orders.load()
    restore()
    ControlDb().reconcile("orders", orders.target)
    orders.add(2, 25)
    orders.load()
    assert orders.copied() == [1, 2, 11, 21, 25]


def test_verify_finds_a_deleted_row_that_is_back(orders):
    keyed(orders)
    orders.load(**KEYS)
    sql(orders.target, "CREATE TABLE saved AS SELECT * FROM copy")
    sql(orders.source, "DELETE FROM orders WHERE id = 11")
    with job_instance("orders", target=orders.target, **KEYS) as job:
        copy(job, orders)
        job.delete_missing("copy", [1, 21])
    sql(orders.target, "DELETE FROM copy")
    sql(orders.target, "INSERT INTO copy SELECT * FROM saved")
    assert verified(lambda: orders.load(**KEYS)).findings


def test_a_source_that_moves_into_a_step_doubles_nothing(orders):
    orders.load()
    with pytest.raises(SourceError):
        in_step(orders)
    assert orders.copied() == [1, 11, 21]


def test_a_second_reset_works_after_a_lost_ledger(orders, new_database):
    orders.load()
    ok("reset", "orders", "--yes")
    orders.load()
    lose_the_ledger(orders, new_database, "orders")
    orders.load()
    ok("reset", "orders", "--yes")
    orders.load()
    assert orders.copied() == [1, 11, 21]


def test_a_ledger_restored_to_before_a_source_was_renamed_names_the_rename(
    orders, backups, control_url
):
    orders.load()
    restore = backups.take(control_url)
    ok("rename", "source", "orders", "orders", "shop")
    orders.load(source="shop")
    restore()
    result = cli("reconcile", "orders", "--target", orders.target)
    assert result.exit_code == 0, result.output
    assert (orders.load(source="shop"), orders.copied()) == ([], [1, 11, 21])


@on_sqlite
def test_a_renamed_job_that_writes_before_its_source_doubles_nothing(orders):
    def run(name):
        with job_instance(name, target=orders.target, tables=["copy"]) as job:
            job.connection.exec_driver_sql("INSERT INTO log VALUES (1)")
            plan = windows(job, orders)
            job.checkpoint()
            for window in plan:
                with window:
                    window.write("copy", window.read())

    sql(orders.target, "CREATE TABLE log (n INT)")
    run("orders")
    with pytest.raises(SourceError):
        run("sales")
    assert orders.copied() == [1, 11, 21]


def test_verify_allows_for_what_its_own_run_deletes(orders):
    def run():
        with job_instance("orders", target=orders.target, **KEYS) as job:
            copy(job, orders)
            job.delete_missing("copy", [1, 21])

    keyed(orders)
    orders.load(**KEYS)
    assert (verified(run).findings, orders.copied()) == ([], [1, 21])
