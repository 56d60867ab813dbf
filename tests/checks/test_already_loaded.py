"""The finding `already_loaded`, and the right set-ups that resemble it."""

import pytest

from etlmanage import ControlDb, SourceError, WorkFailed, job_instance
from etlmanage.targets.sql.receipts import receipt
from tests.support import sql
from tests.support.days import follow, problem
from tests.support.history import ok
from tests.support.orders import create_copy, create_source, kinds

pytest_plugins = ["tests.support.orders", "tests.support.release"]
on_sources = pytest.mark.servers("sqlite", "postgresql", "mariadb")


@on_sources
@pytest.mark.parametrize(
    ("renamed", "command"),
    [
        ({"name": "sales"}, "rename job orders sales"),
        ({"source": "sales"}, "rename source orders orders sales"),
        ({"work_item": "north"}, "rename work-item orders '' north"),
    ],
)
def test_a_renamed_job_stops_and_after_rename_goes_on_from_its_mark(orders, renamed, command):
    orders.load()
    orders.add(25)
    for _ in range(2):
        with pytest.raises(SourceError, match=f"already_loaded.*etlmanage {command}"):
            orders.load(**renamed)
    assert (kinds(), orders.copied()) == (["already_loaded"], [1, 11, 21])
    ok(*(word.strip("'") for word in command.split()))
    assert orders.load(**renamed) == [22]
    assert (orders.copied(), ControlDb().check()) == ([1, 11, 21, 25], [])
    with pytest.raises(Exception, match=r"was renamed to .*(sales|north)"):
        orders.load()


def test_each_kind_of_source_knows_its_input_again(orders, tmp_path):
    (tmp_path / "a.csv").write_text("n\n1\n")
    orders.load()
    plans = {
        "files": lambda job: job.files("in", tmp_path / "*.csv", settle=0),
        "items": lambda job: job.items("keys", iter([1])),
        "upstream": lambda job: job.upstream("orders"),
        "cursor": lambda job: job.cursor("changes"),
        "windows": lambda job: job.time_windows("days", start="2024-01-01", end="2024-01-02"),
    }

    def run(name, plan, table="copy"):
        with job_instance(name, target=orders.target, tables=[table]) as job:
            for increment in plan(job):
                with increment:
                    increment.write(table, [{"n": 0}])

    create_copy(orders.target, "other")
    for name, plan in plans.items():
        run(name, plan)
        run(f"{name} elsewhere", plan, "other")
        with pytest.raises(SourceError, match="already_loaded"):
            run(f"{name} renamed", plan)
    sql(orders.target, "DELETE FROM copy WHERE n = 0")
    run("files renamed", plans["files"])  # its rows are gone
    run("items", plans["items"], "other")


@on_sources
def test_tenants_shards_ranges_partitions_and_sources_of_one_run_are_separate_work(
    orders, new_database
):
    def both(job, *names):
        for name in names:
            for window in job.offset_windows(name, db=orders.source, column="orders.n", start=0):
                with window:
                    window.write("shared", window.read())

    orders.load(work_item="north", plan={"end": 20})
    orders.load(work_item="south", plan={"end": 20})
    orders.load("live", plan={"start": 20})
    shard = orders.at(source=create_source(new_database()))
    shard.add(1)
    shard.load("shard")
    assert orders.copied() == [1, 1, 1, 11, 11, 21]
    create_copy(orders.target, "shared")
    for names in (["a", "b"], ["c", "a", "b"], ["c", "a", "b"]):
        with job_instance("several", target=orders.target, tables=["shared"]) as job:
            both(job, *names)
    assert (orders.copied("shared"), kinds()) == (sorted([1, 11, 21] * 3), [])
    sql(orders.target, "DELETE FROM shared")
    for keys in (["x"], ["y", "z"]):
        with job_instance("parts", target=orders.target, tables=["shared"]) as job:
            job.partitions("part", lambda step, key: both(step, "orders"), keys, workers=1)
    assert len(orders.copied("shared")) == 9
    sql(orders.target, "DELETE FROM shared")
    with job_instance("twice", target=orders.target, tables=["shared"]) as job:
        for name in "ab":
            job.partitions(name, lambda step, key: both(step, "orders"), "xy", workers=1)
    assert len(orders.copied("shared")) == 12


@pytest.mark.servers("sqlite")
def test_another_column_whose_name_is_as_long_is_other_input(orders):
    sql(orders.source, "ALTER TABLE orders ADD COLUMN m INT")
    sql(orders.source, "UPDATE orders SET m = n")

    def copy(window):
        window.write("copy", [{"id": row.id, "n": row.n} for row in window.read()])

    orders.load("by n", body=copy)
    orders.load("by m", body=copy, plan={"column": "orders.m"})
    assert (len(orders.copied()), kinds()) == (6, [])


def test_each_partition_stops_at_the_rows_of_a_job_that_the_ledger_does_not_know(orders):
    def load(step, key):
        for window in step.offset_windows("ids", start=0, end=1):
            with window:
                window.write("shared", [{"n": 1}])

    def run(name):
        with job_instance(name, target=orders.target, tables=["shared"]) as job:
            job.partitions("part", load, "xy", workers=1)

    create_copy(orders.target, "shared")
    run("old")
    sql(orders.target, receipt.update().values(family="lost", increment_id=-receipt.c.increment_id))
    sql(orders.target, "UPDATE shared SET increment_id = -increment_id")
    with pytest.raises(WorkFailed, match=r"(?s)2 failed.*etlmanage reconcile lost"):
        run("new")


@pytest.mark.servers("sqlite", "mariadb")
@pytest.mark.parametrize(("old", "new"), [("de", "DE"), ("süd ost", "SÜDOST")])
def test_a_work_item_that_differs_only_in_case_or_spaces_stops(orders, old, new):
    orders.load(work_item=old)
    with pytest.raises(SourceError, match=r"only in case or spaces.*already_loaded"):
        orders.load(work_item=new)
    assert orders.copied() == [1, 11, 21]


def partitioned(orders, *keys):
    def load(step, key):
        for window in step.offset_windows("ids", db=orders.source, column="orders.n", start=0):
            with window:
                window.write("copy", window.read())

    with job_instance("parts", target=orders.target, tables=["copy"]) as job:
        job.partitions("part", load, keys, workers=1)
    return len(orders.copied())


@pytest.mark.servers("sqlite")
@pytest.mark.parametrize("key", ["DE", " de", "de\n"])
def test_a_partition_key_that_differs_only_in_case_or_spaces_stops(orders, key):
    partitioned(orders, "de", "fr")
    with pytest.raises(WorkFailed, match="already_loaded"):
        partitioned(orders, key, "fr")
    follow(problem("already_loaded").move, "rename")
    assert (partitioned(orders, key, "fr"), kinds()) == (6, [])


@pytest.mark.servers("sqlite")
def test_keys_that_one_run_lists_together_are_separate_however_they_are_spelled(orders):
    partitioned(orders, "de")
    assert partitioned(orders, "DE", "de") == 6


@pytest.mark.servers("sqlite")
def test_another_job_with_another_filter_stops_until_one_accept(orders):
    orders.load("low", plan={"where": "n < 10"})
    with pytest.raises(SourceError, match="Their where= differs") as stop:
        orders.load("high", plan={"where": "n >= 10"})
    follow(stop.value, "accept")
    for n in (22, 23):
        orders.add(n)
        orders.load("high", plan={"where": "n >= 10"})
    assert (orders.copied(), kinds()) == ([1, 11, 21, 22, 23], [])
