"""Revision 0003 drops the check on `etl_source.kind`, and keeps all else that 0.2.0 has stored."""

import signal

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, job_instance
from tests.support import engine, sql

pytest_plugins = ["tests.support.release"]
pytestmark = pytest.mark.empty_control

LOAD_TWO_SOURCES = """
    from etlmanage import job_instance

    with job_instance("load") as job:
        for window in job.offset_windows("ids", start=0, end=20, size=10):
            with window:
                pass
        for window in job.time_windows("days", start="2024-03-01", end="2024-03-03", size="1d"):
            with window:
                pass
"""
UPGRADE_AND_DIE = """
    import os, signal, sys
    from sqlalchemy import Engine, event
    from etlmanage import ControlDb

    @event.listens_for(Engine, "after_cursor_execute")
    def die(connection, cursor, statement, *_):
        if any(text in statement for text in sys.argv[1:]):
            os.kill(os.getpid(), signal.SIGKILL)

    ControlDb().upgrade()
"""
KEPT_TABLES = ("etl_job", "etl_source", "etl_increment", "etl_sighting")
DELETED_ID = 3


def add_source(url, name, kind, job_id=1):
    sql(
        url,
        "INSERT INTO etl_source (job_id, name, kind, created_at) "
        "VALUES (:job_id, :name, :kind, '2024-03-01 00:00:00')",
        job_id=job_id,
        name=name,
        kind=kind,
    )


@pytest.fixture
def old_url(second_release, control_url):
    """A control database of 0.2.0 with two sources, and a third that was deleted."""
    second_release.run(LOAD_TWO_SOURCES)
    sql(control_url, "INSERT INTO etl_sighting VALUES (2, 'path', 'stamp', '2024-03-01 00:00:00')")
    add_source(control_url, "deleted", "items")
    assert sql(control_url, "SELECT max(id) FROM etl_source") == [(DELETED_ID,)]
    sql(control_url, "DELETE FROM etl_source WHERE name = 'deleted'")
    return control_url


def stored_rows(url):
    return {
        table: [row._asdict() for row in sql(url, f"SELECT * FROM {table} ORDER BY 1")]
        for table in KEPT_TABLES
    }


def assert_is_upgraded(url, before):
    after = stored_rows(url)
    for table, old_rows in before.items():
        assert old_rows, table
        assert [{name: row[name] for name in old_rows[0]} for row in after[table]] == old_rows

    add_source(url, "topic", "kafka")
    [(new_id,)] = sql(url, "SELECT source_id FROM etl_sources WHERE kind = 'kafka'")
    assert new_id > DELETED_ID


@pytest.mark.each_server
def test_an_old_database_takes_a_source_of_an_unknown_kind(old_url):
    with pytest.raises(sa.exc.DBAPIError, match="etl_source_kind_ck"):
        add_source(old_url, "topic", "kafka")
    before = stored_rows(old_url)
    ControlDb().upgrade()
    assert_is_upgraded(old_url, before)

    breaches = [
        "UPDATE etl_source SET name = 'ids' WHERE name = 'topic'",
        "UPDATE etl_source SET job_id = 99 WHERE name = 'topic'",
        "UPDATE etl_increment SET source_id = 99",
        "UPDATE etl_sighting SET source_id = 99",
        "DELETE FROM etl_source WHERE name = 'ids'",
    ]
    for statement in breaches:
        with engine(old_url).connect() as connection:
            if old_url.startswith("sqlite"):
                connection.exec_driver_sql("PRAGMA foreign_keys = ON")
            with pytest.raises(sa.exc.IntegrityError):
                connection.exec_driver_sql(statement)


def test_the_next_start_finishes_a_migration_killed_after_the_drop(old_url, script):
    before = stored_rows(old_url)
    drops = ("DROP TABLE etl_source", "DROP CONSTRAINT etl_source_kind_ck")
    killed = script.run(UPGRADE_AND_DIE, *drops, check=False)
    assert killed.returncode == -signal.SIGKILL

    assert len(list(ControlDb().increments("load"))) == 4
    assert_is_upgraded(old_url, before)


@pytest.mark.servers("sqlite")
def test_the_rebuilt_table_keeps_what_a_user_has_added_and_goes_on(old_url):
    sql(old_url, "CREATE VIEW my_view AS SELECT source FROM etl_sources")
    sql(old_url, "CREATE INDEX my_index ON etl_source (kind)")
    sql(old_url, "CREATE TRIGGER my_trigger AFTER INSERT ON ETL_SOURCE BEGIN SELECT 1; END")

    with job_instance("load") as job:
        windows = job.offset_windows("ids", start=0, end=30, size=10)
        assert [window.start for window in windows if not window.skip("seen")] == [20]

    names = {name for (name,) in sql(old_url, "SELECT name FROM sqlite_master")}
    assert names >= {"my_view", "my_index", "my_trigger"}
    assert sql(old_url, "SELECT source FROM my_view ORDER BY 1") == [("days",), ("ids",)]
    assert sql(old_url, "PRAGMA foreign_key_check") == []
    sequences = sql(old_url, "SELECT * FROM sqlite_sequence WHERE name LIKE 'etl_source%'")
    assert sequences == [("etl_source", DELETED_ID)]


@pytest.mark.servers("sqlite")
def test_the_rebuilt_table_keeps_a_users_columns(old_url):
    sql(old_url, """ALTER TABLE etl_source ADD "my owner" TEXT CHECK ("my owner" <> 'nobody')""")
    sql(old_url, """ALTER TABLE etl_source ADD my_initial AS (substr("my owner", 1, 1))""")
    sql(old_url, "CREATE INDEX my_index ON etl_source (my_initial)")
    sql(old_url, """UPDATE etl_source SET "my owner" = 'sales' WHERE name = 'ids'""")
    before = stored_rows(old_url)
    assert before["etl_source"][0]["my_initial"] == "s"

    ControlDb().upgrade()

    assert_is_upgraded(old_url, before)
    with pytest.raises(sa.exc.IntegrityError):
        sql(old_url, """UPDATE etl_source SET "my owner" = 'nobody'""")


@pytest.mark.servers("sqlite")
@pytest.mark.parametrize("action", ["CASCADE", "SET NULL", "RESTRICT"])
def test_a_users_rows_that_refer_to_a_source_stay(old_url, action):
    sql(old_url, f"CREATE TABLE my_note (source_id REFERENCES etl_source ON DELETE {action})")
    sql(old_url, "INSERT INTO my_note VALUES (1), (2)")
    users_engine = sa.create_engine(old_url)

    with job_instance("another", url=users_engine):
        pass

    assert sql(old_url, "SELECT source_id FROM my_note") == [(1,), (2,)]
    with users_engine.connect() as connection:
        assert connection.exec_driver_sql("PRAGMA foreign_keys").scalar() == 1
    users_engine.dispose()
