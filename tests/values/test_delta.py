"""The types of the Delta columns that etlmanage creates, and what they refuse."""

from datetime import date, datetime, timezone
from decimal import Decimal

import pyarrow as pa
import pytest
import sqlalchemy as sa
from deltalake import DeltaTable

from etlmanage import RowsRefused, job_instance
from tests.support.column_copies import as_new_dicts, directly, execute, in_chunks, with_settings

NOON = datetime(2025, 7, 1, 12)
NOON_IN_BERLIN = datetime(2025, 7, 1, 10, tzinfo=timezone.utc)
INSTANT = pa.timestamp("us", "UTC")


@pytest.fixture
def shop(tmp_path):
    return f"sqlite:///{tmp_path}/shop.db"


def copy(lake, source, kind, literals, body=directly, size=100):
    rows = ", ".join(f"({id}, {literal})" for id, literal in enumerate(literals, 1))
    execute(
        source, f"CREATE TABLE s (id INT PRIMARY KEY, v {kind})", f"INSERT INTO s VALUES {rows}"
    )
    with job_instance("copy", target=lake.url, tables=["t"]) as job:
        for window in job.offset_windows("s", db=source, column="s.id", start=0, lag=0, size=size):
            with window:
                body(window)
    return stored(lake)


def write(lake, *values, table="t", **options):
    with job_instance("write", target=lake.url, tables=["t"]) as job:
        job.write(table, [{"id": id, "v": value} for id, value in enumerate(values)], **options)
    return stored(lake)


def make(lake, kind):
    columns = [("id", pa.int64()), ("v", kind), ("increment_id", pa.int64())]
    DeltaTable.create(lake.path("t"), pa.schema(columns))


def stored(lake):
    rows = sorted(lake.rows("t"), key=lambda row: row["id"])
    return pa.schema(lake.table("t").schema().to_arrow()).field("v").type, [r["v"] for r in rows]


@pytest.mark.parametrize("body", [directly, in_chunks])
def test_the_type_follows_the_source_s_column_and_not_its_first_values(lake, shop, body):
    found = copy(lake, shop, "NUMERIC(10,2)", ["20.00", "19.99", "0.1 + 0.2"], body, size=1)
    assert found == (pa.decimal128(10, 2), [20, Decimal("19.99"), Decimal("0.3")])


@pytest.mark.parametrize(
    ("literal", "kind", "value"),
    [
        ("'2025-07-01 12:00:00'", pa.timestamp("us"), NOON),
        ("'2025-07-01 12:00:00+02:00'", INSTANT, NOON_IN_BERLIN),
        ("1751364000", pa.int64(), 1751364000),
    ],
)
def test_a_time_from_sqlite_neither_gains_nor_loses_a_zone(lake, shop, literal, kind, value):
    assert copy(lake, shop, "DATETIME", [literal]) == (kind, [value])


def test_a_value_that_the_script_has_made_another_kind_gives_the_type(lake, shop):
    def with_zeros(window):
        rows = list(window.read())
        rows[0]["v"] = f"{rows[0]['v']:03}"
        window.write("t", rows)

    assert copy(lake, shop, "INT", ["7"], with_zeros) == (pa.string(), ["007"])


def test_each_type_of_postgresql_has_a_home_or_is_text(lake, postgres):
    cases = {
        "timestamp": ("2025-07-01 12:00", pa.timestamp("us"), NOON),
        "timestamptz": ("2025-07-01 12:00", INSTANT, NOON_IN_BERLIN),
        "numeric": ("1.5", pa.decimal128(38, 18), Decimal("1.5")),
        "numeric(50,2)": ("1.5", pa.decimal128(38, 2), Decimal("1.5")),
        "real": ("0.5", pa.float32(), 0.5),
        "interval": ("1 year 1 mon", pa.string(), "1 year 1 mon"),
        "time": ("24:00", pa.string(), "24:00:00"),
        "jsonb": ("null", pa.string(), "null"),
        "int4range": ("[1,5)", pa.string(), "[1,5)"),
        "date[]": ("{2025-07-01}", pa.list_(pa.date32()), [NOON.date()]),
        "int[]": ("{{1},{2}}", pa.string(), "[[1], [2]]"),
    }
    source = with_settings(postgres.new_database(), TimeZone="Europe/Berlin")
    columns = (f"'{case[0]}'::{kind} c{n}" for n, (kind, case) in enumerate(cases.items()))
    execute(source, f"CREATE TABLE s AS SELECT 1 id, {', '.join(columns)}")
    with job_instance("copy", target=lake.url, tables=["t"]) as job:
        for window in job.offset_windows("s", db=source, column="s.id", start=0, lag=0):
            with window:
                directly(window)
    schema, (row,) = pa.schema(lake.table("t").schema().to_arrow()), lake.rows("t")
    found = [(schema.field(f"c{n}").type, row[f"c{n}"]) for n in range(len(cases))]
    assert found == [case[1:] for case in cases.values()]


@pytest.mark.parametrize("body", [directly, in_chunks])
def test_a_decimal_without_a_precision_is_never_rounded(lake, postgres, body):
    literals = ["1.5"] * 40 + ["0.12345678901234567890"]
    with pytest.raises(RowsRefused, match=r"column v .* of row 41 \(id=41\).* 18 places"):
        copy(lake, postgres.new_database(), "numeric", literals, body)


def test_a_script_s_decimals_keep_the_places_of_the_longest(lake, postgres):
    literals = ["1.5"] * 40 + ["0.12345678901234567891"]
    kind, values = copy(lake, postgres.new_database(), "numeric", literals, as_new_dicts)
    assert (kind, values) == (pa.decimal128(38, 20), list(map(Decimal, literals)))


def test_a_time_that_delta_cannot_hold_is_refused(lake, postgres):
    with pytest.raises(RowsRefused, match=r"column v .* \(id=1\): 'infinity'"):
        copy(lake, postgres.new_database(), "timestamp", ["'infinity'"])


def test_an_instant_is_in_range_if_it_is_so_in_utc(lake):
    make(lake, INSTANT)
    last = datetime(9999, 12, 31, 23, 30, tzinfo=timezone.utc)
    assert write(lake, "10000-01-01 00:30:00+01") == (INSTANT, [last])


def test_times_with_and_without_a_zone_make_no_column(lake):
    with pytest.raises(RowsRefused, match="Column v of t cannot be added"):
        write(lake, NOON, NOON_IN_BERLIN)


def test_only_a_declared_scale_is_rounded_to(lake):
    table = sa.Table("t", sa.MetaData(), sa.Column("v", sa.Numeric(5, 2)))
    assert write(lake, Decimal("0.129"), table=table) == (pa.decimal128(5, 2), [Decimal("0.13")])


def test_a_date_in_a_struct_does_not_cut_the_time_of_the_next(lake):
    make(lake, pa.struct([("t", pa.timestamp("us"))]))
    _, values = write(lake, {"t": date(2025, 7, 1)}, {"t": NOON})
    assert values == [{"t": datetime(2025, 7, 1)}, {"t": NOON}]


def test_a_time_gains_the_zone_that_is_named(lake):
    make(lake, INSTANT)
    assert write(lake, NOON, timezone="Europe/Berlin") == (INSTANT, [NOON_IN_BERLIN])


@pytest.mark.parametrize(("kind", "text"), [(pa.date32(), "July"), (pa.list_(pa.string()), "ab")])
def test_text_that_only_a_server_could_read_is_refused(lake, kind, text):
    make(lake, kind)
    with pytest.raises(RowsRefused, match=f"column v .* of row 1: '{text}'"):
        write(lake, text)
