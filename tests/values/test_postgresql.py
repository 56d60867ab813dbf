"""Values out of and into PostgreSQL, with both drivers and in any session."""

import ipaddress
import json
import pickle
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal

import pytest

from etlmanage import RowsRefused, job_instance
from tests.support.column_copies import (
    Column,
    as_new_dicts,
    directly,
    execute,
    in_chunks,
    with_settings,
)

pytestmark = pytest.mark.servers("sqlite")
drivers = pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
HOSTILE = {"DateStyle": "German", "extra_float_digits": 0, "TimeZone": "Asia/Kathmandu"}
LONG = '{"a": 12345678901234567890.123456789}'
ALIKE = {
    "jsonb": [LONG, "null", None, '"[1]"'],
    "json": ['{"b":1,  "b": 1e400}', "null"],
    "interval": ["1 year 1 mon", "02:00:00", "-1 days -02:00:00", "25:00:00", "-1 mons +1 day"],
    "interval[]": ['{"1 mon",NULL}'],
    "float8": ["0.30000000000000004", "NaN", "-Infinity", "5e-324"],
    "date": ["20255-01-01", "infinity", "0044-03-15 BC"],
    "timestamp": ["infinity", "-infinity", "294276-12-31 23:59:59.999999"],
    "timestamptz": ["0001-01-01 00:00:00+00", "9999-12-31 23:59:59+00", "1890-01-01 00:00:00+00"],
    "time": ["24:00:00", "00:00:00"],
    "int4range": ["[1,5)", "empty", "(,3)"],
    "tsrange": ['["2025-01-01 00:00:00",infinity)', '["2025-01-01 10:00:00.5",)'],
    "inet": ["10.0.0.1/32", "10.0.0.1/8"],
    "text[]": ['{{"NULL",NULL},{"a\\"b","\\\\,{"}}', "[0:1]={a,b}", "{}"],
    "jsonb[]": ['{"null","[1, 2]",NULL}'],
    "bytea": ["\\x5c0061", "\\x"],
    "bytea[]": ['{"\\\\x00ff"}'],
}


@pytest.fixture
def column(control_url, postgres):
    return Column(postgres.new_database(), postgres.new_database())


def quoted(texts):
    return ["NULL" if text is None else f"'{text}'" for text in texts]


@drivers
@pytest.mark.parametrize("style", ["iso_8601", "sql_standard"])
def test_values_stay_what_they_are_by_each_way(column, driver, style):
    rows = range(max(map(len, ALIKE.values())))
    columns = ", ".join(f'"{kind}" {kind}' for kind in ALIKE)
    cells = [quoted((texts + [None] * 9)[row] for texts in ALIKE.values()) for row in rows]
    values = ", ".join(f"({row}, {', '.join(cells[row])})" for row in rows)
    made = f"CREATE TABLE s (id INT PRIMARY KEY, {columns})"
    execute(column.source, made, f"INSERT INTO s VALUES {values}")
    execute(column.target, f"CREATE TABLE t (id INT, {columns}, v INT, increment_id BIGINT)")
    urls = {
        side: with_settings(getattr(column, side), driver, IntervalStyle=style, **HOSTILE)
        for side in ("source", "target")
    }
    texts = "SELECT ARRAY[{}] FROM {{}} ORDER BY id".format(
        ", ".join(f'"{kind}"::text' for kind in ALIKE)
    )

    for way in (directly, in_chunks):

        def check(window, way=way):
            way(window)
            window.checkpoint()
            assert execute(column.target, texts.format("t")) == execute(
                column.source, texts.format("s")
            )

        assert len(column.copy(check, **urls)) == len(rows)


@drivers
def test_a_script_gets_ordinary_values_that_stay_exact_in_rows_of_its_own(column, driver):
    source, seen = with_settings(column.source, driver), []

    def look(window):
        seen.extend(row.v for row in pickle.loads(pickle.dumps(list(window.read()))))
        as_new_dicts(window)

    for kind, text, value in [
        ("jsonb", LONG, json.loads(LONG)),
        ("jsonb", '"[1]"', "[1]"),
        ("interval", "1 year 1 mon", timedelta(days=395)),
        ("date[]", "{2025-01-02}", [date(2025, 1, 2)]),
        ("time", "10:24:00", time(10, 24)),
        ("timetz", "10:00:00.12345-05", time(10, 0, 0, 123450, timezone(timedelta(hours=-5)))),
    ]:
        assert column.make(kind, f"'{text}'").copy(look, source=source) == [text]
        assert seen.pop() == value
    column.make("inet", "'10.0.0.1'").copy(look, source=source)
    assert seen == [ipaddress.ip_address("10.0.0.1") if driver == "psycopg" else "10.0.0.1"]


def test_a_document_that_the_script_changes_is_written_as_changed(column):
    def change(window):
        rows = list(window.read())
        rows[0].v["b"], rows[1].v["a"], rows[2]["v"] = 2, True, [3]
        window.write("t", rows)

    column.make("jsonb", *quoted([LONG, '{"a": 1}', "null"]))
    assert column.copy(change) == [f'{LONG[:-1]}, "b": 2}}', '{"a": true}', "[3]"]


@drivers
@pytest.mark.parametrize("way", [directly, in_chunks])
def test_an_array_of_an_enum_becomes_an_array_in_json(column, driver, way):
    execute(column.source, "CREATE TYPE mood AS ENUM ('sad', 'so so')")
    column.make("mood[]", """'{sad,"so so"}'""", into="jsonb")
    assert column.copy(way, source=with_settings(column.source, driver)) == ['["sad", "so so"]']


@pytest.mark.parametrize(
    ("kind", "into", "text", "words", "by_script"),
    [
        ("numeric(12,4)", "numeric(12,2)", "1.2345", "plain copy never rounds", "1.23"),
        ("timestamp", "timestamp(0)", "2025-01-01 10:00:00.6", "never", "2025-01-01 10:00:01"),
        ("float8", "real", "0.30000000000000004", "never rounds", "0.3"),
        ("numeric", "numeric(5,0)", "1.5", "whole number", None),
        ("numeric", "int", "1.5", "whole number", None),
        ("bigint", "int", "4000000000", "range", None),
        ("bigint", "numeric(5,0)", "100000", "more digits", None),
        ("bigint", "float8", "9007199254740993", "more digits", None),
        ("text", "varchar(3)", "ab   ", "5 characters", None),
        ("text", "mood", "glad", "labels", None),
        ("text", "jsonb", "glad", "no JSON", None),
        ("text", "point", "glad", "invalid input", None),
        ("timestamp", "date", "2025-01-01 10:00:00", "time of day", None),
        ("date", "timestamp", "5000000-01-01", "range", None),
        ("interval", "interval day", "1 day 02:00:00", "parts of a day", None),
        ("interval", "time", "25:30:00", "no time of day", None),
    ],
)
def test_a_value_that_would_change_is_refused_by_name(column, kind, into, text, words, by_script):
    execute(column.target, "CREATE TYPE mood AS ENUM ('sad')")
    column.make(kind, "NULL", f"'{text}'", into=into)
    for way in (directly, in_chunks):
        if way is in_chunks and by_script:
            assert column.copy(way) == [None, by_script]
            continue
        with pytest.raises(RowsRefused, match=words) as refusal:
            column.copy(way)
        assert all(part in str(refusal.value) for part in ("t cannot", "column v", "(id=2)"))


def test_a_key_is_never_rounded(column):
    execute(column.target, "CREATE TABLE t (v numeric(5,2) PRIMARY KEY, increment_id BIGINT)")
    for value in (Decimal("1.234"), 1.234):
        with (
            pytest.raises(RowsRefused, match="a key is never rounded"),
            job_instance("load", target=column.target, tables=["t"]) as job,
        ):
            job.write("t", [{"v": value}])


@drivers
def test_a_time_gains_and_loses_its_zone_only_where_that_is_known(column, driver):
    berlin = with_settings(column.target, driver, TimeZone="Europe/Berlin")
    walls = ["2025-07-01 12:00", "2025-10-26 02:30", "2025-03-30 02:30", "20255-07-01 12:00"]
    column.make("timestamp", *quoted(walls), into="timestamptz")
    as_server = "SELECT (v AT TIME ZONE 'Europe/Berlin')::text FROM s ORDER BY id"
    instants = execute(column.source, as_server)
    with pytest.raises(RowsRefused, match=r"Europe/Berlin for the target's session.*timezone="):
        column.copy(target=berlin)
    assert column.copy(timezone="Europe/Berlin") == instants
    source = with_settings(column.source, driver, TimeZone="Europe/Berlin")
    assert column.copy(in_chunks, source=source, target=berlin) == instants
    column.make("timestamptz", "'2025-07-01 10:00+00'", into="timestamp")
    assert column.copy(source=source, target=berlin) == ["2025-07-01 12:00:00"]


def test_the_zone_of_the_windows_is_in_play_if_it_was_given(column):
    def copy(zone=None, **given):
        with job_instance(f"copy {zone} {given}", target=column.target, tables=["t"]) as job:
            days = {"start": "2025-07-01", "end": "2025-07-02", "db": column.source, **given}
            for window in job.time_windows("s", column="s.v", **days):
                with window:
                    directly(window, timezone=zone)
        return execute(column.target, "DELETE FROM t RETURNING v")

    column.make("timestamp", "'2025-07-01 12:00'", into="timestamptz")
    with pytest.raises(RowsRefused, match="Europe/Berlin for the windows"):
        copy(timezone="Europe/Berlin")
    at_ten = datetime(2025, 7, 1, 10, tzinfo=timezone.utc)
    assert copy("Europe/Berlin", timezone="Europe/Berlin") == [at_ten]


@drivers
def test_sqlite_and_postgresql_keep_each_others_numbers_and_text(column, sqlite, driver):
    server = with_settings(column.target, driver, extra_float_digits=0)
    up = Column(sqlite.new_database(), column.target)
    up.make("REAL", "0.30000000000000004", "1234567890123456.0", into="numeric")
    assert list(map(Decimal, up.copy(target=server))) == [
        Decimal("0.30000000000000004"),
        1234567890123456,
    ]
    with pytest.raises(RowsRefused, match=r"column v \(text\) of row 1 \(id=1\).*NUL"):
        up.make("TEXT", "'a' || char(0)").copy(target=server)
    down = Column(column.target, sqlite.new_database(), runs=10)
    down.make("float8", "0.30000000000000004", into="TEXT")
    assert down.copy(source=server) == ["0.30000000000000004"]
    for kind, text, into in [("float8", "NaN", "REAL"), ("numeric", "0." + "1" * 20, "NUMERIC")]:
        with pytest.raises(RowsRefused, match=r"column v .*\(id=1\)"):
            down.make(kind, f"'{text}'", into=into).copy(source=server)


def test_an_instant_has_one_text_whatever_its_offset(column):
    column.make("timestamptz", "'2025-01-01 10:00+00'", into="text")
    source = with_settings(column.source, TimeZone="Asia/Kathmandu")
    assert column.copy(source=source) == ["2025-01-01 10:00:00+00"]
