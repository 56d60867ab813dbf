"""The findings that stop a run, and the right set-ups that resemble them."""

import os
import shutil

import pandas as pd
import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, LedgerMismatch, SourceError, WorkFailed, job_instance, subscribe
from etlmanage.db import close_all
from etlmanage.targets.sql.receipts import receipt
from tests.support import cli, engine, sql
from tests.support.history import ok, refused
from tests.support.loads import consume
from tests.support.orders import by_hand, create_copy, create_source, kinds
from tests.support.rows import create_table

pytest_plugins = ["tests.support.orders", "tests.support.release"]
on_sources = pytest.mark.servers("sqlite", "postgresql", "mariadb")


def accept(*which):
    return ok("accept", *which, "--reason", "it is right")


# other_database


@on_sources
def test_a_run_on_another_source_stops_until_it_is_pointed_back_or_accepted(orders, new_database):
    other, heard = orders.at(source=create_source(new_database())), []
    other.add(35)
    orders.load()
    unsubscribe = subscribe(heard.append)
    for _ in range(2):
        with pytest.raises(SourceError, match="is another database"):
            other.load()
    unsubscribe()
    assert [one.status for one in heard if one.kind == "finding"] == kinds() == ["other_database"]
    assert (orders.load(), kinds()) == ([], [])
    other.load(work_item="shard 2")
    os.environ["ETLMANAGE_URL"] = new_database()
    ControlDb().reconcile("orders", orders.target)
    with pytest.raises(SourceError, match="is another database"):
        other.load()
    assert "Accepted other_database" in accept("--all")
    assert other.load() == [22]
    with pytest.raises(SourceError, match="is another database"):
        orders.load()
    assert orders.load(plan={"recount": False, "db": other.source}) == []


def clone(server, url, new_database, tmp_path):
    close_all()
    url = sa.make_url(url)
    if url.get_backend_name() in ("sqlite", "duckdb"):
        return str(url.set(database=str(shutil.copy(url.database, tmp_path / "clone.db"))))
    copy, tables = new_database(), sa.MetaData()
    tables.reflect(engine(url))
    tables.create_all(engine(copy))
    for table in tables.sorted_tables:
        if rows := [row._asdict() for row in sql(url, table.select())]:
            sql(copy, table.insert().values(rows))
    return copy


@pytest.mark.servers("sqlite", "postgresql", "mariadb", "duckdb")
def test_a_run_on_a_copy_of_the_warehouse_stops_and_the_real_job_goes_on(
    orders, server, new_database, tmp_path
):
    orders.load()
    copy = orders.at(target=clone(server, orders.target, new_database, tmp_path))
    orders.add(25)
    with pytest.raises(LedgerMismatch, match="such as a copy"):
        copy.load()
    assert kinds() == ["other_database"]
    assert (orders.load(), kinds()) == ([22], [])
    ControlDb().reconcile("orders", copy.target)  # it has moved there after all
    assert copy.load() == [22]


@pytest.mark.servers("postgresql")
def test_a_pooler_another_role_and_a_failover_in_place_raise_nothing(
    orders, server, pgbouncer, backups
):
    orders.load()
    restore = backups.take(orders.source)
    pooled = orders.at(
        source=pgbouncer.through(orders.source), target=pgbouncer.through(orders.target)
    )
    reader = orders.at(source=server.new_role(orders.source, "SELECT"))
    for number, one in enumerate((pooled, reader), 22):
        orders.add(number)
        assert one.load() == [number]
    restore()
    orders.add(22, 23)
    forget_how_they_described_themselves()
    assert (orders.load(), pooled.load(), kinds()) == ([], [], [])


def forget_how_they_described_themselves():
    """As if another server now answered at each address."""
    for table in ("etl_job", "etl_source"):
        sql(
            os.environ["ETLMANAGE_URL"],
            f"UPDATE {table} SET places = replace(places, '], \"', '], \"old')",
        )


@pytest.mark.servers("sqlite", "mariadb")
def test_a_tunnel_and_a_file_that_was_moved_raise_nothing(orders, server, tmp_path):
    def elsewhere(url):
        if server.name == "mariadb":
            return url.replace("127.0.0.1", "localhost")
        path = sa.make_url(url).database
        os.link(path, f"{path}.moved")
        return f"{url}.moved"

    orders.load()
    close_all()
    assert orders.at(source=elsewhere(orders.source), target=elsewhere(orders.target)).load() == []


# source_rewound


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


# already_loaded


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


# emptied


@pytest.mark.parametrize("table", ["copy", "bare"])
@pytest.mark.parametrize("way", ["write", "by hand"])
def test_a_truncated_table_stops_the_job_and_one_command_loads_it_again(orders, table, way):
    create_copy(orders.target, "bare", is_indexed=False)
    body = (lambda w: w.write(table, w.read())) if way == "write" else lambda w: by_hand(w, table)
    how = {"tables": [table], "body": body}
    orders.load(**how)
    sql(orders.target, f"DELETE FROM {table}")
    orders.add(25)
    for _ in range(2):
        with pytest.raises(LedgerMismatch, match=r"None of the rows .* replay orders --all"):
            orders.load(**how)
    assert kinds() == ["emptied"]
    ok("replay", "orders", "--all")
    orders.load(**how)
    assert (orders.copied(table), ControlDb().check()) == ([1, 11, 21, 25], [])


@pytest.mark.servers("sqlite", "postgresql")
def test_a_table_that_pandas_makes_anew_is_noticed_and_reset(orders):
    def to_sql(window):
        frame = pd.DataFrame(window.read()).assign(increment_id=window.id)
        frame.to_sql("made", window.connection, if_exists="append", index=False)

    how = {"tables": ["made"], "body": to_sql}
    orders.load(**how)
    sql(orders.target, "DROP TABLE made")
    with pytest.raises(LedgerMismatch, match="emptied"):
        orders.load(**how)
    ControlDb().reset("orders")
    orders.load(**how)
    assert orders.copied("made") == [1, 11, 21]


def test_retention_staging_tenants_and_the_jobs_own_deletions_are_no_emptying(orders):
    for tenant in ("north", "south"):
        orders.load(work_item=tenant)
    for n in (1, 11):
        sql(orders.target, f"DELETE FROM copy WHERE n = {n}")
        orders.load(work_item="north")
    ControlDb().retract("orders", work_item="north", all=True)
    for _ in range(2):
        orders.load(work_item="north")
    orders.add(25)
    orders.load(work_item="north")
    sql(orders.target, "DELETE FROM copy WHERE n = 21")
    with pytest.raises(LedgerMismatch, match=r"orders \[south\]"):  # though the table has rows
        orders.load(work_item="south")
    accept("orders", "--work-item", "south")
    assert orders.load(work_item="south") == [22]
    sql(orders.target, "DELETE FROM copy")
    with pytest.raises(LedgerMismatch):
        orders.load(work_item="south")
    assert (orders.load(work_item="south", transient="copy"), kinds()) == ([], [])


@pytest.mark.servers("postgresql", "mariadb")
def test_a_role_that_may_not_read_the_table_loads_as_before(orders, server):
    orders.load(body=by_hand)
    role = sa.make_url(writer := server.new_role(orders.target, "INSERT, UPDATE"))
    to = role.username if server.name == "postgresql" else f"'{role.username}'@'%'"
    for table in ("etl_receipt", "etl_receipt_owner"):
        sql(server.admin_url(orders.target), f"GRANT SELECT ON {table} TO {to}")
    for n in (25, 26):
        orders.add(n)
        orders.at(target=writer).load(body=by_hand)
    assert (orders.copied(), kinds()) == ([1, 11, 21, 25, 26], [])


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
    assert load("orders")[0] == 0
    for name, table in (("orders", "copy"), ("marked", "marked")):
        sql(orders.target, f"DELETE FROM {table}")
        with pytest.raises(LedgerMismatch, match="emptied"):
            load(name)
