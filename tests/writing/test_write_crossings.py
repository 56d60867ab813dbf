"""Copies between kinds of server, and keys, types and roles as real systems have them."""

import enum
import json
import uuid

import pytest
import sqlalchemy as sa

from etlmanage import DatabaseError, EtlManageError, RowsRefused, job_instance
from tests.support import engine, sql

on = pytest.mark.servers
DAYS = {"timezone": "UTC", "start": "2025-01-01", "size": "1d"}
AT = "'2025-01-01 23:30:00'"


@pytest.fixture
def dwh(control_url, target_url):
    return target_url


@pytest.fixture
def source_on(_databases_to_drop):
    def create(server, columns, *rows):
        url = server.new_database()
        _databases_to_drop.append((server, url))
        sql(url, f"CREATE TABLE t ({columns})")
        for row in rows:
            sql(url, f"INSERT INTO t VALUES ({row})")
        return url

    return create


def create(dwh, columns, name="t"):
    sql(dwh, f"CREATE TABLE {name} ({columns}, increment_id BIGINT)")


def copy(source, dwh, column="t.ts", key="id", end="2025-01-02", zone=None, **options):
    with job_instance("copy", target=dwh, keys={"t": key}) as job:
        for window in job.time_windows("t", db=source, column=column, end=end, **DAYS | options):
            with window:
                window.write("t", window.read(), timezone=zone)


def write(dwh, rows, table="t"):
    with job_instance("write", target=dwh, keys={"t": "id"}) as job:
        job.write(table, rows)


def pass_a_day(name):
    with job_instance(name) as job:
        for window in job.time_windows("days", end="2025-01-02", **DAYS):
            with window:
                pass


def column(dwh, query):
    return [one for (one,) in sql(dwh, query)]


# Rows that are lost, stale or doubled.


def test_a_jobs_write_after_its_windows_is_stored(dwh):
    create(dwh, "id INT PRIMARY KEY, n INT")
    with job_instance("copy", target=dwh, keys={"t": "id"}) as job:
        for window in job.offset_windows("ids", start=0, end=1, size=1):
            with window:
                window.write("t", [{"id": 1, "n": 1}])
        job.write("t", [{"id": 1, "n": 2}])
    assert column(dwh, "SELECT n FROM t") == [2]


@on("sqlite")
def test_increments_of_two_upstreams_rank_by_their_own_ids(dwh):
    create(dwh, "id INT PRIMARY KEY, a INT, b INT")
    pass_a_day("a")
    pass_a_day("b")
    with job_instance("wide", target=dwh, keys={"t": "id"}) as job:
        for name in "ba":
            for taken in job.upstream(name):
                with taken:
                    taken.write("t", [{"id": 1, name: 1}])
    assert sql(dwh, "SELECT a, b FROM t") == [(1, 1)]


@on("postgresql")
def test_a_timeout_does_not_skip_a_good_row(dwh):
    def store(step, rows):
        step.connection.execute(sa.text("SET LOCAL statement_timeout = 300"))
        step.write("t", rows)

    def run():
        rows = [{"id": 1, "n": 1}, {"id": 2, "n": 1}]
        with job_instance("copy", target=dwh, keys={"t": "id"}, params={"day": 1}) as job:
            return job.chunked("rows", read=lambda _: rows, write=store, skip=RowsRefused)

    create(dwh, "id INT PRIMARY KEY, n INT")
    sql(dwh, "INSERT INTO t VALUES (1, 0, NULL)")
    with engine(dwh).connect() as other, pytest.raises(DatabaseError, match="timeout"):
        other.execute(sa.text("UPDATE t SET n = 0"))
        run()


@on("mariadb")
def test_keys_that_only_the_target_takes_for_equal_are_refused(dwh, postgres, source_on):
    rows = (f"'aB3', {AT}", f"'Ab3', {AT}")
    source = source_on(postgres, "id TEXT PRIMARY KEY, ts TIMESTAMP", *rows)
    create(dwh, "id VARCHAR(9) PRIMARY KEY, ts DATETIME")
    with pytest.raises(RowsRefused, match="binary collation"):
        copy(source, dwh)
    sql(source, "UPDATE t SET ts = '2025-01-02' WHERE id = 'Ab3'")  # also in another window
    with pytest.raises(RowsRefused, match="binary collation"):
        copy(source, dwh, end="2025-01-03")


@on("mariadb", "sqlite")
def test_two_instants_do_not_become_one_key_when_the_clocks_go_back(dwh, postgres, source_on):
    rows = ("'2025-10-26 00:30+00'", "'2025-10-26 01:30+00'")
    source = source_on(postgres, "ts TIMESTAMPTZ PRIMARY KEY", *rows)
    sql(source, f"ALTER DATABASE {sa.make_url(source).database} SET timezone = 'Europe/Berlin'")
    create(
        dwh, f"ts {'DATETIME' if dwh.startswith(('mysql', 'mariadb')) else 'TIMESTAMP'} PRIMARY KEY"
    )
    with pytest.raises(RowsRefused, match="would be one in t"):
        copy(source, dwh, key="ts", start="2025-10-26", end="2025-10-27", zone="Europe/Berlin")


@on("sqlite")
def test_delete_missing_spells_keys_as_the_scripts_table_does(dwh):
    key = sa.Column("id", sa.Uuid, primary_key=True)
    table = sa.Table("t", sa.MetaData(), key, sa.Column("increment_id", sa.BigInteger))
    table.create(engine(dwh))
    ids = [uuid.uuid4() for _ in range(4)]
    write(dwh, [{"id": one} for one in ids], table)
    with job_instance("write", target=dwh, keys={"t": "id"}) as job:
        assert job.delete_missing(table, ids, max_share=1) == 0


@on("sqlite")
def test_a_join_is_done_again_for_a_rate_that_lookback_finds(dwh, server, source_on):
    source = source_on(server, "ts DATE PRIMARY KEY, rate INT")
    create(dwh, "ts DATE PRIMARY KEY, rate INT")
    create(dwh, "rate INT", "revenue")
    pass_a_day("orders")
    for end in ("2025-01-02", "2025-01-03"):
        copy(source, dwh, key="ts", end=end, lookback="3d")
        with job_instance("revenue", target=dwh, tables=["revenue"]) as job:
            for taken in job.upstream("orders", wait_for=["copy"]):
                with taken:
                    rate = sa.text("SELECT rate FROM t WHERE ts = '2025-01-01'")
                    taken.write("revenue", taken.connection.execute(rate))
        sql(source, "REPLACE INTO t VALUES ('2025-01-01', 7)")  # published a day late
    assert column(dwh, "SELECT rate FROM t") == [7]
    assert column(dwh, "SELECT rate FROM revenue") == [7]


# Values that change.


@on("sqlite", "postgresql", "duckdb")
def test_json_scalars_from_mariadb_arrive_as_they_are(dwh, mariadb, source_on):
    documents = ["null", "true", '"a"']
    rows = (f"{id}, '{one}', {AT}" for id, one in enumerate(documents))
    source = source_on(mariadb, "id INT PRIMARY KEY, j JSON, ts DATETIME", *rows)
    create(dwh, "id INT PRIMARY KEY, j JSON, ts TIMESTAMP")
    copy(source, dwh)
    assert column(dwh, "SELECT CAST(j AS TEXT) FROM t ORDER BY id") == documents


@on("postgresql")
@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("jsonb", "[12345678901234567.89]"),
        ("jsonb", "null"),
        ("jsonb", json.dumps("[1]")),
        ("interval", "1 mon"),
        ("timestamp", "infinity"),
    ],
)
def test_an_enum_column_does_not_change_the_columns_beside_it(dwh, server, source_on, kind, value):
    columns = f"id INT PRIMARY KEY, v {kind}, ts TIMESTAMP"
    source = source_on(server, columns, f"1, '{value}', {AT}")
    create(dwh, columns)
    for url in (source, dwh):
        sql(url, "CREATE TYPE state AS ENUM ('paid')")
        sql(url, "ALTER TABLE t ADD COLUMN state state")
    copy(source, dwh)
    assert column(dwh, "SELECT CAST(v AS TEXT) FROM t") == [value]


@on("mariadb")
def test_a_double_of_a_reflected_table_keeps_its_digits(dwh, server, source_on):
    columns = "id INT PRIMARY KEY, x DOUBLE, ts DATETIME"
    source = source_on(server, columns, f"1, 1.23456789e-9, {AT}")
    create(dwh, columns)
    copy(source, dwh, sa.Table("t", sa.MetaData(), autoload_with=engine(source)).c.ts)
    assert column(dwh, "SELECT x FROM t") == [1.23456789e-9]


class State(enum.Enum):
    PAID = 1


@on("sqlite", "postgresql")
def test_an_enum_of_the_sources_model_arrives_as_the_source_stores_it(dwh, server, source_on):
    columns = "id INT PRIMARY KEY, state VARCHAR(9), ts TIMESTAMP"
    source = source_on(server, columns, f"1, 'PAID', {AT}")
    create(dwh, columns)
    state = sa.Column("state", sa.Enum(State, native_enum=False))
    model = sa.Table("t", sa.MetaData(), sa.Column("id"), state, sa.Column("ts", sa.DateTime))
    copy(source, dwh, model.c.ts)
    assert column(dwh, "SELECT state FROM t") == ["PAID"]


@pytest.mark.each_server
@on("mariadb", "sqlite")
def test_a_key_that_is_spelled_anew_is_updated(_run, dwh):
    kind = "VARCHAR(9)" if _run == "mariadb" else "TEXT COLLATE NOCASE"
    create(dwh, f"id {kind} PRIMARY KEY")
    write(dwh, [{"id": "mcdonald"}])
    write(dwh, [{"id": "McDonald"}])
    assert column(dwh, "SELECT id FROM t") == ["McDonald"]


# Right set-ups that are stopped.


@on("sqlite")
def test_keys_read_through_the_jobs_connection_do_not_stop_a_waiting_consumer(dwh):
    create(dwh, "id INT PRIMARY KEY")
    pass_a_day("rates")
    with job_instance("copy", target=dwh, keys={"t": "id"}) as job:
        for window in job.time_windows("t", end="2025-01-02", **DAYS):
            with window:
                window.write("t", [{"id": 1}])
        job.delete_missing("t", job.connection.execute(sa.text("SELECT 1 AS id")))
    with job_instance("revenue") as job:
        for taken in job.upstream("copy", wait_for=["rates"]):
            with taken:
                assert taken.upstream.source == "t"


@on("sqlite")
def test_the_last_of_keys_that_are_equal_without_case_wins(dwh):
    create(dwh, "id TEXT COLLATE NOCASE PRIMARY KEY, n INT")
    write(dwh, [{"id": "al", "n": 1}, {"id": "Al", "n": 2}])
    assert column(dwh, "SELECT n FROM t") == [2]


@on("duckdb")
def test_a_computed_column_is_left_to_duckdb(dwh):
    create(dwh, "id INT PRIMARY KEY, n INT GENERATED ALWAYS AS (id * 2)")
    write(dwh, [{"id": 1, "n": 5}])
    assert column(dwh, "SELECT n FROM t") == [2]


@on("postgresql")
def test_an_identity_column_takes_the_sources_ids_with_keys_as_it_does_without(dwh):
    create(dwh, "id INT GENERATED ALWAYS AS IDENTITY PRIMARY KEY")
    write(dwh, [{"id": 7}])
    assert column(dwh, "SELECT id FROM t") == [7]


@on("sqlite", "duckdb")
def test_a_time_of_mariadb_goes_into_a_time_column(dwh, mariadb, source_on):
    source = source_on(mariadb, "id INT PRIMARY KEY, v TIME, ts DATETIME", f"1, '09:30', {AT}")
    create(dwh, "id INT PRIMARY KEY, v TIME, ts TIMESTAMP")
    copy(source, dwh)
    assert str(column(dwh, "SELECT v FROM t")[0]).startswith("09:30:00")


@pytest.mark.each_server
@on("sqlite", "duckdb")
@pytest.mark.parametrize("kind", ["inet", "uuid[]"])
def test_common_types_of_postgresql_can_be_copied(_run, dwh, postgres, source_on, kind):
    value = "10.0.0.1" if kind == "inet" else f"{{{uuid.uuid4()}}}"
    columns = f"id INT PRIMARY KEY, v {kind}, ts TIMESTAMP"
    source = source_on(postgres, columns, f"1, '{value}', {AT}")
    holder = "TEXT" if kind == "inet" else {"sqlite": "JSON", "duckdb": "UUID[]"}[_run]
    create(dwh, f"id INT PRIMARY KEY, v {holder}, ts TIMESTAMP")
    copy(source, dwh)
    assert value.strip("{}") in str(column(dwh, "SELECT v FROM t"))


@on("mariadb")
def test_a_role_without_temporary_tables_is_told_so(dwh, server):
    create(dwh, "id INT PRIMARY KEY")
    write(dwh, [{"id": 1}])
    with pytest.raises(EtlManageError, match=r"(?i)temporary"):
        write(server.new_role(dwh, "SELECT, INSERT, UPDATE, DELETE"), [{"id": 1}])


@on("postgresql")
def test_a_schema_in_another_letter_case_is_found(dwh):
    sql(dwh, 'CREATE SCHEMA "Core"')
    create(dwh, "id INT PRIMARY KEY", '"Core"."T"')
    with job_instance("write", target=dwh, keys={"core.t": "id"}) as job:
        assert job.write("core.t", [{"id": 1}]) == 1
