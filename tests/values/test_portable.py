"""Values on the portable path, as target and as source. Firebird is run.

tests/servers/portable/test_values.py has SQL Server and Oracle, which are not.
"""

import math
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import pytest
import sqlalchemy as sa

from etlmanage import RowsRefused, job_instance
from tests.support import engine, sql
from tests.support.dialects import unknown

on_firebird = pytest.mark.servers("firebird")
ID = UUID(int=2**127 + 5)
NOON = datetime(2025, 1, 2, 12)
IN_BERLIN = NOON.replace(tzinfo=timezone(timedelta(hours=1)))

STORED = [
    ("SMALLINT", -(2**15), -(2**15)),
    ("BIGINT", Decimal(2**63 - 1), 2**63 - 1),
    ("INT", True, 1),
    ("NUMERIC(18, 4)", Decimal("922337203685477.5807"), Decimal("922337203685477.5807")),
    ("NUMERIC(4, 2)", Decimal("327.67"), Decimal("327.67")),
    ("NUMERIC(9, 2)", 0.29, Decimal("0.29")),
    ("NUMERIC(9, 2)", "1.005", Decimal("1.01")),
    ("FLOAT", 0.5, 0.5),
    ("FLOAT", -math.inf, -math.inf),
    ("DOUBLE PRECISION", 0.1, 0.1),
    ("DOUBLE PRECISION", math.nan, math.nan),
    ("BOOLEAN", 0, False),
    ("BOOLEAN", "true", True),
    ("CHAR(3)", "é", "é  "),
    ("VARCHAR(3)", "a\0 ", "a\0 "),
    ("VARCHAR(5)", True, "True"),
    ("CHAR(36)", ID, str(ID)),
    ("VARCHAR(30)", {"n": Decimal("0.10")}, '{"n": 0.10}'),
    ("CHAR(16) CHARACTER SET OCTETS", ID, ID.bytes),
    ("VARCHAR(3) CHARACTER SET OCTETS", b"\xff\0", b"\xff\0"),
    ("BLOB", b"", b""),
    ("BLOB SUB_TYPE TEXT", 5, "5"),
    ("TIMESTAMP", NOON.replace(microsecond=123499), NOON.replace(microsecond=123400)),
    ("TIMESTAMP", IN_BERLIN, datetime(2025, 1, 2, 11)),
    ("TIMESTAMP", datetime(1, 1, 1, 0, 0, 0, 100), datetime(1, 1, 1, 0, 0, 0, 100)),
    ("DATE", "0001-01-01", date.min),
    ("TIME", timedelta(hours=1), time(1)),
]
REFUSED = [
    ("SMALLINT", 2**15, "outside the column's range"),
    ("INT", 1.5, "not a whole number"),
    ("NUMERIC(4, 2)", Decimal("327.68"), "range of -327.68 to 327.67"),
    ("NUMERIC(9, 2)", math.nan, "no finite number"),
    ("FLOAT", 2**24 + 1, "more digits before the point"),
    ("FLOAT", 1e39, "outside the column's range"),
    ("BOOLEAN", 2, "neither true nor false"),
    ("VARCHAR(2)", "ab ", "has 3 characters"),
    ("VARCHAR(2) CHARACTER SET NONE", "éé", "has 4 bytes"),
    ("VARCHAR(9) CHARACTER SET ASCII", "Łódź", "character set, ascii, lacks"),
    ("CHAR(2) CHARACTER SET OCTETS", b"a", "has 1 byte,"),
    ("DATE", NOON, "has a time of day"),
    ("TIMESTAMP", "infinity", "no finite time"),
    ("TIME", timedelta(hours=25), "no time of day"),
]


def create(url, name, kinds):
    columns = ", ".join(f"c{place} {kind}" for place, kind in enumerate(kinds))
    sql(url, f"CREATE TABLE {name} (id INT NOT NULL PRIMARY KEY, {columns}, increment_id BIGINT)")


def write(target, rows, name="t", **options):
    with job_instance(name, target=target, tables=[name]) as job:
        job.write(name, rows, **options)


def copy(source, target, rows=lambda window: window.read()):
    with job_instance("copy", target=target, tables=["t"]) as job:
        for window in job.offset_windows("s", db=source, column="s.id", start=0, end=99, lag=0):
            with window:
                window.write("t", rows(window))


@on_firebird
def test_a_scripts_values_keep_their_meaning(target):
    kinds, given, stored = zip(*STORED, strict=True)
    create(target, "t", kinds)
    write(target, [{"id": 1, **{f"c{place}": value for place, value in enumerate(given)}}])
    [row] = sql(target, "SELECT * FROM t")
    assert list(map(repr, row[1:-1])) == list(map(repr, stored))


@on_firebird
def test_what_a_column_cannot_hold_is_refused_by_column_and_key(target):
    create(target, "t", [kind for kind, _, _ in REFUSED])
    for place, (_, value, why) in enumerate(REFUSED):
        with pytest.raises(RowsRefused, match=rf"column c{place} .*\(id=7\).*{why}"):
            write(target, [{"id": 7, f"c{place}": value}])
    assert sql(target, "SELECT * FROM t") == []


@on_firebird
@pytest.mark.parametrize(
    ("kind", "value"),
    [("TIMESTAMP", "'2025-01-02 12:00:00.00001'"), ("TIME", "'12:00:00.00001'")],
)
def test_a_plain_copy_is_not_cut_to_four_digits_of_a_second(target, tmp_path, kind, value):
    create(source := f"sqlite:///{tmp_path}/source.db", "s", [kind])
    sql(source, f"INSERT INTO s VALUES (1, {value}, NULL)")
    create(target, "t", [kind])
    with pytest.raises(RowsRefused, match="4 places of a second, and a plain copy never"):
        copy(source, target)


@on_firebird
@pytest.mark.parametrize("way", ["whole", "iterated", "query"])
def test_a_source_gives_large_blobs_whole_and_a_single_float_as_it_reads(target, firebird, way):
    text, raw = "é😀" * 40_000, bytes(range(256)) * 1000
    kinds = ["BLOB SUB_TYPE TEXT", "BLOB", "NUMERIC(18, 4)", "TIMESTAMP"]
    values = [text, raw, Decimal("-922337203685477.5808"), NOON.replace(microsecond=100), 0.1]
    create(source := firebird.new_database(), "s", [*kinds, "FLOAT"])
    write(source, [{"id": 1, **{f"c{place}": value for place, value in enumerate(values)}}], "s")
    create(target, "t", [*kinds, "DOUBLE PRECISION"])
    query = sa.select(sa.text("id + 0 AS id, c0, c1, c2, c3, c4")).select_from(sa.text("s"))
    ways = {
        "whole": lambda window: window.read(),
        "iterated": lambda window: [dict(row) for row in window.read()],
        "query": lambda window: window.read(query),
    }
    copy(source, target, ways[way])
    with engine(target).connect() as connection:
        result = connection.exec_driver_sql("SELECT c0, c1, c2, c3, c4 FROM t")
        result.cursor.stream_blob_threshold = -1
        assert list(result.one()) == values


@pytest.mark.servers("postgresql")
def test_an_unknown_servers_zone_is_asked_for(target):
    create(target, "t", ["TIMESTAMP"])
    rows = [{"id": 1, "c0": IN_BERLIN}]
    with pytest.raises(RowsRefused, match=r"an unknown zone for the target's session.*timezone="):
        write(unknown(target), rows)
    write(unknown(target), rows, timezone="Europe/Berlin")
    assert sql(target, "SELECT c0 FROM t") == [(NOON,)]


@pytest.mark.servers("postgresql")
def test_a_copy_between_unknown_servers_keeps_every_row_and_value(target, new_database):
    values = {
        "NUMERIC": "12345678901234567890.123",
        "UUID": f"'{ID}'",
        "JSONB": """'{"a": [1]}'""",
        "BYTEA": "'ab'",
        "INTERVAL": "'1 day 2 hours'",
        "TIMESTAMPTZ": "'2025-01-02 12:00+01'",
        "INT[]": "'{{1},{2}}'",
    }
    create(source := new_database(), "s", values)
    listed = ", ".join(values.values())
    sql(source, f"INSERT INTO s SELECT n, {listed}, 0 FROM generate_series(1, 40) n")
    create(target, "t", values)
    copy(unknown(source), unknown(target))
    copied, original = (
        [row[:-1] for row in sql(url, f"SELECT * FROM {name} ORDER BY id")]
        for url, name in ((target, "t"), (source, "s"))
    )
    assert len(copied) == 40 and copied == original
