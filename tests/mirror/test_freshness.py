"""The as-of time of a mirror, of another database or of its own target."""

from contextlib import suppress

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, WorkFailed, job_instance
from tests.mirror.marks import each, on
from tests.support.history import day

SUM = {"total": "SELECT sum(v) AS v FROM orders"}


def as_of(name="shop"):
    [status] = ControlDb().status(name)
    return status["as_of"]


def last_start(name="shop"):
    return max(run["started_at"] for run in ControlDb().instances() if run["job"] == name)


def mirror_target(pair, tables, name="marts", **options):
    with job_instance(name, target=pair.target) as job:
        job.mirror(pair.target, tables, **options)
    return as_of(name)


@pytest.mark.parametrize("workers", [None, 2])
def test_a_run_that_finds_no_change_moves_the_time_on(shop, workers):
    assert as_of() == last_start()
    shop.mirror(workers=workers)
    assert as_of() == last_start()


def test_a_failed_table_keeps_its_time_and_blocks_only_its_own_consumers(shop):
    shop.change("CREATE TABLE items (v INTEGER)")
    shop.mirror()
    before = last_start()
    shop.in_target("CREATE TRIGGER no BEFORE INSERT ON items BEGIN SELECT raise(ABORT, 'no'); END")
    shop.change("INSERT INTO items VALUES (1)")
    with pytest.raises(WorkFailed):
        shop.mirror()
    for table in ("orders", "items"):
        with job_instance(table, cleanup=print) as job:
            for taken in job.upstream("shop", source=table):
                with taken:
                    pass
    assert {row["job"]: (row["as_of"], row["blocked_by"]) for row in ControlDb().status()} == {
        "shop": (before, None),
        "orders": (last_start(), None),
        "items": (before, "shop"),
    }


def test_a_table_that_is_gone_does_not_hold_the_time_back(shop):
    shop.change("CREATE TABLE items (v INTEGER)")
    shop.mirror()
    shop.change("DROP TABLE items")
    shop.mirror()
    assert as_of() == last_start()


def test_an_atomic_job_that_fails_keeps_its_time(shop):
    before = as_of()
    with suppress(ZeroDivisionError), job_instance("shop", target=shop.target, atomic=True) as job:
        job.mirror(shop.source)
        raise ZeroDivisionError
    assert as_of() == before


@each
def test_a_mirror_of_the_target_is_no_later_than_what_it_reads(shop):
    shop.mirror({"later": "orders"}, job={"name": "later"})
    commented = "SELECT sum(v) AS v, 'x later' AS note FROM orders -- not later"
    assert mirror_target(shop, {"total": commented}) == as_of()
    joined = {"both_of": "SELECT o.v FROM later l JOIN orders o ON o.id = l.id"}
    assert mirror_target(shop, joined, "joined") == as_of()
    query = sa.select(sa.table("later", sa.column("v")))
    assert mirror_target(shop, {"built": query, "plain": "later"}, "built") == as_of("later")
    assert mirror_target(shop, {"third": "total"}, "third") == as_of()


@on("postgresql")
def test_a_table_of_another_schema_is_another_table(shop):
    shop.mirror(job={"name": "raw"}, target_schema="raw")
    assert mirror_target(shop, {"a": "raw.orders"}, "a") == as_of("raw")
    assert mirror_target(shop, {"b": "public.orders"}, "b") == as_of()
    assert mirror_target(shop, {"c": "SELECT v FROM raw.orders"}, "c") <= as_of("raw")


@pytest.mark.parametrize(
    "read", ["by_hand", "a_view", "SELECT v FROM orders, by_hand", "SELECT 1 AS v"]
)
def test_the_time_is_unknown_if_a_writer_is(shop, read):
    shop.in_target("CREATE TABLE by_hand (w INTEGER)", "CREATE VIEW a_view AS SELECT v FROM orders")
    assert mirror_target(shop, SUM) is not None
    assert mirror_target(shop, {"total": read}) is None


def test_a_table_that_a_script_writes_has_that_jobs_time(pair):
    pair.in_target("CREATE TABLE orders (v INTEGER, increment_id BIGINT)")
    for name, target, until in (("days", pair.target, 3), ("elsewhere", pair.source, 2)):
        pair.change("CREATE TABLE IF NOT EXISTS orders (v INTEGER, increment_id BIGINT)")
        with job_instance(name, target=target, tables=["ORDERS"]) as job:
            for window in job.time_windows("d", start=day(1), end=day(until), size="1d"):
                with window:
                    window.write("orders", [{"v": 1}])
    assert mirror_target(pair, SUM) == day(3)


@pytest.mark.parametrize("atomic", [False, True])
def test_what_the_same_run_has_loaded_is_as_of_its_start(pair, atomic):
    pair.with_orders().in_target("CREATE TABLE rates (r INTEGER, increment_id BIGINT)")
    for _ in range(2):
        with job_instance("shop", target=pair.target, tables=["rates"], atomic=atomic) as job:
            for item in job.items("keys", [1]):
                with item:
                    item.write("rates", [{"r": 2}])
            job.mirror(pair.source)
            job.mirror(pair.target, {"total": "SELECT sum(v * r) AS v FROM orders, rates"})
        assert as_of() == last_start()
