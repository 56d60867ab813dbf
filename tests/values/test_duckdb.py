"""Values out of and into DuckDB."""

from datetime import date, datetime, timedelta
from decimal import Decimal

import duckdb
import pandas as pd
import pyarrow as pa
import pytest
import sqlalchemy as sa

from etlmanage import RowsRefused, job_instance
from tests.support import sql
from tests.support.column_copies import Column, as_new_dicts, directly, execute, in_chunks

pytestmark = pytest.mark.servers("sqlite")
LONG = '{"a": 12345678901234567890.123456789}'
NANOS = "2025-01-01 10:00:00.123456789"
TEXTS = {
    "JSON": [LONG, "null", '"[1]"'],
    "INTERVAL": ["1 year 1 month", "-1 day -02:00:00", "25:00:00", "2562047788:00:00"],
    "DATE": ["infinity", "20255-01-01", "0044-03-15 (BC)", "2025-01-01"],
    "TIMESTAMP": ["-infinity", "294246-12-31 23:59:59.5", "0044-03-15 (BC) 10:00:00"],
    "TIMESTAMPTZ": ["infinity", "0001-01-01 00:00:00+00", "1890-01-01 00:00:00+00"],
    "TIMESTAMPTZ[]": ["['2025-10-26 00:30:00+00', '2025-10-26 01:30:00+00', NULL]"],
    "TIMESTAMPTZ_NS": [f"{NANOS}+00", "-infinity"],
    "TIMESTAMP_NS": [NANOS, "infinity", "1969-12-31 23:59:59.999999999"],
    "TIMESTAMP_MS": ["2025-01-01 10:00:00.123"],
    "TIMESTAMP_S": ["2025-01-01 10:00:01", "infinity"],
    "TIME": ["24:00:00", "10:00:00.5"],
    "TIME_NS": ["10:00:00.123456789"],
    "TIMETZ": ["10:00:00+02:00:03", "24:00:00-05"],
    "FLOAT": ["0.1", "nan", "-inf", "3.4028235e38"],
    "DOUBLE": ["0.30000000000000004"],
    "HUGEINT": [str(-(2**127)), "1"],
    "UHUGEINT": [str(2**128 - 1)],
    "UBIGINT": [str(2**64 - 1)],
    "BIGNUM": [str(10**60)],
    "DECIMAL(38,37)": ["1." + "1" * 37, "0"],
    "BIT": ["0010"],
    "BLOB": ["\\x00\\xFF"],
    "UUID": ["00000000-0000-0000-0000-000000000001"],
    "ENUM('a', 'b, c')": ["b, c"],
    "INT[2]": ["[1, NULL]"],
    "JSON[]": ['["null", [1], {"a": null}]'],
    "FLOAT[][]": ["[[0.1], NULL, []]"],
    "MAP(DATE, INTERVAL[])": ["{infinity=[1 month]}", "{}"],
    "MAP(INT[], HUGEINT)": ["{[1]=2}"],
    'STRUCT("it\'s" TIMESTAMP_NS, j JSON)': [f"{{\"it's\": '{NANOS}', j: NULL}}", "{j: 1}"],
    "UNION(n INT, t VARCHAR)": ["a"],
}


@pytest.fixture
def column(control_url, tmp_path):
    return Column(f"duckdb:///{tmp_path}/source.duckdb", f"duckdb:///{tmp_path}/target.duckdb")


@pytest.fixture
def zones():
    """The zone of each new session, by the name of its database."""
    zones = {}

    def set_zone(connection, _):
        if "duckdb" in type(connection).__module__:
            (name,) = connection.execute("SELECT current_database()").fetchone()
            connection.execute(f"SET TimeZone = '{zones.get(name, 'UTC')}'")

    sa.event.listen(sa.NullPool, "connect", set_zone)
    yield zones
    sa.event.remove(sa.NullPool, "connect", set_zone)


def quoted(text):
    return "NULL" if text is None else "'" + text.replace("'", "''") + "'"


def written(column, kind, rows, **options):
    """DuckDB's text of what `job.write()` has made of the rows, or of values for the column v."""
    made = f"CREATE OR REPLACE TABLE t (id INT, v {kind}, increment_id BIGINT)"
    execute(column.target, made)
    rows = [{"v": value} for value in rows] if isinstance(rows, list) else rows
    with job_instance("write", target=column.target, tables=["t"]) as job:
        job.write("t", rows, **options)
    return execute(column.target, "SELECT v::VARCHAR FROM t")


@pytest.mark.parametrize("body", [directly, in_chunks, as_new_dicts])
def test_values_of_each_type_stay_what_they_are_in_any_zone(column, zones, body):
    # A script's None is NULL, whatever it was read from.
    texts = {**TEXTS, "JSON": [LONG]} if body is as_new_dicts else TEXTS
    columns = ", ".join(f"c{place} {kind}" for place, kind in enumerate(texts))
    rows = ([(values + [None] * 4)[id] for values in texts.values()] for id in range(4))
    listed = ", ".join(f"({id}, {', '.join(map(quoted, row))})" for id, row in enumerate(rows))
    execute(column.source, f"CREATE TABLE s (id INT, {columns}); INSERT INTO s VALUES {listed}")
    execute(column.target, f"CREATE TABLE t (id INT, {columns}, increment_id BIGINT)")
    zones["source"] = "Europe/Berlin"
    with job_instance("copy", target=column.target, tables=["t"]) as job:
        for window in job.offset_windows("s", db=column.source, column="s.id", start=-1, lag=0):
            with window:
                body(window)
    zones.clear()
    every = ", ".join(f"c{place}::VARCHAR" for place in range(len(texts)))
    query = f"SELECT [{every}] FROM {{}} ORDER BY id"
    assert execute(column.target, query.format("t")) == execute(column.source, query.format("s"))


@pytest.mark.parametrize(
    ("kind", "into", "texts", "stored"),
    [
        ("JSON", "jsonb", [LONG, "null"], [LONG, "null"]),
        ("INTERVAL", "interval", ["1 year 1 month"], ["1 year 1 mon"]),
        ("TIMESTAMP", "timestamp", ["infinity"], ["infinity"]),
        ("DATE", "date", ["0044-03-15 (BC)"], ["0044-03-15 BC"]),
        ("FLOAT", "numeric", ["0.1"], ["0.1"]),
        ("MAP(VARCHAR, JSON)", "jsonb", ["{a=[1]}"], ['{"a": [1]}']),
    ],
)
def test_values_reach_postgresql_with_their_meaning(column, postgres, kind, into, texts, stored):
    column.target = postgres.new_database()
    assert column.make(kind, *map(quoted, texts), into=into).copy() == stored


def test_a_script_gets_the_kinds_of_value_that_the_driver_gives(column):
    rows = []
    made = "{j: '[1]', m: MAP {'a': 1}, i: INTERVAL 2 HOUR, d: DATE '2025-01-02'}"
    kind = "STRUCT(j JSON, m MAP(VARCHAR, INT), i INTERVAL, d DATE)"
    column.make(kind, made).copy(lambda window: rows.extend(window.read()))
    column.make("JSON", "'[1]'").copy(lambda window: rows.extend(window.read()))
    parts = {"j": "[1]", "m": {"a": 1}, "i": timedelta(hours=2), "d": date(2025, 1, 2)}
    assert [row["v"] for row in rows] == [parts, [1]]


@pytest.mark.parametrize(
    ("kind", "values", "stored"),
    [
        ("MAP(VARCHAR, INT)", [{"a": 1}, {"b": 2}], ["{a=1}", "{b=2}"]),
        ("JSON[]", [[{"a": 1}], [{"b": 2}]], ['[{"a": 1}]', '[{"b": 2}]']),
        (
            "STRUCT(t TIMESTAMP)",
            [{"t": date(2025, 1, 1)}, {"t": datetime(2025, 1, 1, 10, 30)}],
            ["{'t': '2025-01-01 00:00:00'}", "{'t': '2025-01-01 10:30:00'}"],
        ),
        ("VARCHAR[]", [["a"], "[b, c]"], ["[a]", "[b, c]"]),
        ("VARCHAR", [True, 1.0, timedelta(days=1, hours=2)], ["true", "1.0", "1 day 02:00:00"]),
        ("DECIMAL(5,2)", [Decimal("1E+2"), Decimal("0E-50"), 0.129], ["100.00", "0.00", "0.13"]),
        ("DECIMAL(5,2)", [Decimal("0E-50")], ["0.00"]),
        ("DATE", ["2025/01/02", date(2025, 1, 3)], ["2025-01-02", "2025-01-03"]),
        ("TIMESTAMP_S", [datetime(2025, 1, 1, 0, 0, 0, 600_000)], ["2025-01-01 00:00:01"]),
        ("UNION(n BIGINT, d DATE)", [1, date(2025, 1, 2)], ["1", "2025-01-02"]),
    ],
    ids=str,
)
def test_a_value_takes_the_type_of_its_column_and_not_of_others(column, kind, values, stored):
    assert written(column, kind, values) == stored


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("TINYINT", 128),
        ("HUGEINT", 2**127),
        ("INT[]", [1.5]),
        ("INT[2]", [1]),
        ("VARCHAR[][]", ["ab"]),
        ("ENUM('a')", "b"),
        ("BIT", ""),
        ("STRUCT(a INT)", {"b": 1}),
        ("TIMESTAMP_NS", datetime(1500, 1, 1)),
        ("VARCHAR", "\ud800"),
    ],
    ids=ascii,
)
def test_a_value_that_would_change_is_refused_by_column_and_key(column, kind, value):
    execute(column.target, f"CREATE TABLE t (id INT PRIMARY KEY, v {kind}, increment_id BIGINT)")
    with (
        pytest.raises(RowsRefused, match=r"column v .* of row 2 \(id=8\)"),
        job_instance("write", target=column.target, tables=["t"]) as job,
    ):
        job.write("t", [{"id": 7, "v": None}, {"id": 8, "v": value}])


def test_a_plain_copy_does_not_round_nanoseconds(column):
    with pytest.raises(RowsRefused, match="never rounds"):
        column.make("TIMESTAMP_NS", quoted(NANOS), into="TIMESTAMP").copy()


def test_a_time_gains_the_zone_of_the_sessions_only_if_they_agree(column, zones):
    column.make("TIMESTAMP", "'2025-07-01 12:00'", into="TIMESTAMPTZ")
    zones["source"] = "Europe/Berlin"
    with pytest.raises(RowsRefused, match="Europe/Berlin for the source"):
        column.copy()
    zones["target"] = "Europe/Berlin"
    assert column.copy() == ["2025-07-01 12:00:00+02"]


@pytest.mark.parametrize(
    ("kind", "array", "stored"),
    [
        ("DOUBLE", pa.array([0.1], pa.float32()), "0.1"),
        ("TIMESTAMP_NS", pa.array([1], pa.timestamp("ns")), "1970-01-01 00:00:00.000000001"),
        ("TIMESTAMP", pa.array([2**63 - 1], pa.timestamp("us")), "infinity"),
        ("TINYINT[]", pa.array([[1, None]]), "[1, NULL]"),
        ("VARCHAR", pa.array(["a"]).dictionary_encode(), "a"),
        ("INTERVAL", pa.array([(13, 1, 0)], pa.month_day_nano_interval()), "1 year 1 month 1 day"),
        ("MAP(VARCHAR, INT)", pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())), "{a=1}"),
        ("STRUCT(a INT)", pa.nulls(1), None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_arrow_data_gives_what_its_values_would(column, kind, array, stored):
    assert written(column, kind, pa.table({"v": array})) == [stored]


def test_a_registered_frame_can_be_queried_and_a_variable_is_no_table(control_url, tmp_path):
    target = f"duckdb:///{tmp_path / 'target.duckdb'}"
    sql(target, "CREATE TABLE loaded (n BIGINT, increment_id BIGINT)")
    with job_instance("load", target=target) as job:
        result = pd.DataFrame({"n": [1], "increment_id": [job.increment_id]})
        job.dbapi.register("result", result)
        job.dbapi.execute("INSERT INTO loaded SELECT * FROM result")
        job.dbapi.sql("INSERT INTO loaded SELECT * FROM result")
        job.connection.execute(sa.text("INSERT INTO loaded SELECT * FROM result"))
        job.dbapi.append("loaded", result)
    with pytest.raises(duckdb.CatalogException, match="result does not exist"):
        with job_instance("unregistered", target=target) as job:
            job.dbapi.execute("INSERT INTO loaded SELECT * FROM result")
    assert sql(target, "SELECT count(*) FROM loaded") == [(4,)]
