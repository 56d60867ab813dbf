"""`write()`: what it takes, and that it stores what a plain insert does."""

import enum
import json
import tracemalloc
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from itertools import count
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sqlalchemy as sa
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from etlmanage import RowsRefused, UsageError, job_instance
from tests.support import engine, sql
from tests.support.loads import ledger
from tests.support.rows import numbers

ZONES = st.sampled_from([timezone.utc, timezone(timedelta(hours=5, minutes=30))])
TIMES = st.datetimes(datetime(1971, 1, 1), datetime(2037, 1, 1))
TEXTS = st.text("ab\t\n\r\\N'\"%{},. é😀", max_size=6) | st.sampled_from(["", "\\N", "\\.", "NULL"])
WHOLE = st.integers(-(2**63), 2**63 - 1)
DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2),
    max_leaves=4,
)
DOCUMENT = st.lists(DOCUMENTS, max_size=2) | st.dictionaries(TEXTS, DOCUMENTS, max_size=2)
AWARE = st.builds(lambda time, zone: time.replace(tzinfo=zone), TIMES, ZONES)
ODD = 'a "b", 100%: é'
# By name: the values, and the type on SQLite, PostgreSQL, MariaDB and DuckDB.
COLUMNS = {
    "select": (TEXTS, "TEXT", "text", "TEXT", "VARCHAR"),
    ODD: (WHOLE, "BIGINT", "bigint", "BIGINT", "BIGINT"),
    "Mixed Case": (st.booleans(), "BOOLEAN", "boolean", "BOOLEAN", "BOOLEAN"),
    "ratio": (st.floats(-1e30, 1e30), "DOUBLE", "float8", "DOUBLE", "DOUBLE"),
    "price": (st.decimals(-1000, 1000, places=4), *["DECIMAL(12, 4)"] * 4),
    "raw": (st.binary(max_size=6), "BLOB", "bytea", "BLOB", "BLOB"),
    "day": (TIMES.map(datetime.date), *["DATE"] * 4),
    "clock": (st.times(), "TIME", "time", "TIME(6)", "TIME"),
    "naive": (TIMES, "DATETIME", "timestamp", "DATETIME(6)", "TIMESTAMP"),
    "aware": (AWARE, "DATETIME", "timestamptz", "DATETIME(6)", "TIMESTAMPTZ"),
    "document": (DOCUMENT, "JSON", "jsonb", "JSON", "JSON"),
    "uuid": (st.uuids(version=4), None, "uuid", "UUID", "UUID"),
    "list": (st.lists(st.none() | TEXTS, max_size=3), None, "text[]", None, "VARCHAR[]"),
    "span": (st.timedeltas(timedelta(-99), timedelta(99)), None, "interval", None, None),
    # Values of another type than the column's.
    "loose": (st.booleans() | st.floats(-9, 9) | WHOLE | TIMES | TEXTS, None, "text", None, None),
    "wall": (TIMES | AWARE, None, "timestamp", None, "TIMESTAMP"),
    "amount": (st.floats(-99, 99) | st.integers(-9, 9), None, "numeric", None, "DOUBLE"),
}  # fmt: skip
KINDS = ["sqlite", "postgresql", "mysql", "duckdb"]


def write(target, rows, table="loaded", **options):
    with job_instance("load", target=target, **(options or {"tables": [table]})) as job:
        return job.write(table, rows)


@pytest.mark.each_server
@pytest.mark.servers("sqlite", "postgresql", "mariadb", "duckdb")
def test_the_fast_path_stores_what_a_plain_insert_does(control_url, target_url):
    kind = sa.make_url(target_url).get_backend_name()
    types = {name: one[1 + KINDS.index(kind)] for name, one in COLUMNS.items()}
    types = {name: one for name, one in types.items() if one}
    database = engine(target_url, poolclass=sa.NullPool if kind == "duckdb" else sa.QueuePool)
    quote = database.dialect.identifier_preparer.quote_identifier
    listed = ", ".join(map(quote, types))
    with database.begin() as db:
        for name in ("plain", "fast", "keyed", "copied"):
            columns = ", ".join(f"{quote(name)} {type}" for name, type in types.items())
            key = "PRIMARY KEY" * (name in ("keyed", "plain"))
            db.exec_driver_sql(f"CREATE TABLE {name} (n INT {key}, {columns}, increment_id BIGINT)")
    reflected = (
        sa.Table("plain", sa.MetaData(), autoload_with=database) if kind == "sqlite" else None
    )
    runs = count()

    def insert(db, row):
        """Except where an insert would drop a zone or digits."""
        if row["aware"]:
            row = row | {"aware": row["aware"].astimezone(timezone.utc)}
        if kind == "postgresql" and isinstance(row["amount"], float):
            row = row | {"amount": Decimal(repr(row["amount"]))}
        if reflected is not None:
            return db.execute(reflected.insert(), {k: v for k, v in row.items() if v is not None})
        row = row | {
            "document": (row["document"] is not None and json.dumps(row["document"])) or None
        }
        markers = ", ".join(["?" if kind == "duckdb" else "%s"] * len(row))
        return db.exec_driver_sql(
            f"INSERT INTO plain (n, {listed}) VALUES ({markers})", tuple(row.values())
        )

    @settings(max_examples=12, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(
        st.lists(
            st.tuples(*(st.none() | COLUMNS[name][0] for name in types)), min_size=3, max_size=9
        )
    )
    def check(tuples):
        first = next(runs) * 100
        rows = [
            {"n": n, **dict(zip(types, one, strict=True))} for n, one in enumerate(tuples, first)
        ]
        with database.begin() as db:
            for row in rows:
                insert(db, row)
        keys = {"keyed": "n"}
        with job_instance("load", target=target_url, tables=["fast", "copied"], keys=keys) as job:
            job.write("fast", rows)
            job.write("keyed", rows[::-1])
            job.write("keyed", rows[:2])

    check()
    with job_instance("copy", target=target_url, tables=["copied"]) as job:
        for window in job.offset_windows("n", db=target_url, column="plain.n", start=0, lag=0):
            with window:
                window.write("copied", window.read())
    texts = ", ".join(
        f"{quote(name)}::text" if kind == "postgresql" else quote(name) for name in types
    )
    with database.connect() as db:
        plain, *others = (
            db.exec_driver_sql(f"SELECT n, {texts} FROM {name} ORDER BY n").all()
            for name in ("plain", "fast", "keyed", "copied")
        )
    database.dispose()
    assert len(plain) > 30
    for rows in others:
        assert rows == plain


FRAME = {
    "n": [1, None, 2**53],
    "note": ["a", None, ""],
    "at": [datetime(2024, 1, 2, 3), None, None],
}
FORMS = {
    "dicts": lambda: ({k: v[at] for k, v in FRAME.items()} for at in range(3)),
    "dicts that lack columns": lambda: [
        {"n": 1, "note": "a", "at": datetime(2024, 1, 2, 3)}, {"N": None}, {"note": "", "n": 2**53}
    ],
    "pandas with floats for gaps": lambda: pd.DataFrame(FRAME),
    "pandas with its own integers": lambda: pd.DataFrame(FRAME).astype({"n": "Int64"}),
    "pandas with an index": lambda: pd.DataFrame(FRAME).set_index("note"),
    "pandas in parts": lambda: (pd.DataFrame(FRAME)[at : at + 2] for at in (0, 2)),
    "values of NumPy": lambda: [
        {"n": np.int64(1), "note": np.str_("a"), "at": np.datetime64("2024-01-02T03", "ns")},
        {"n": pd.NA, "at": pd.NaT},
        {"n": np.float64(2**53), "note": ""},
    ],
    "polars": lambda: pl.DataFrame(FRAME),
    "arrow": lambda: pa.table(FRAME),
    "arrow stream": lambda: pa.table(FRAME).to_reader(1),
}  # fmt: skip


@pytest.mark.each_server
def test_it_takes_frames_and_their_gaps_as_null(control_url, target_url):
    sql(
        target_url,
        "CREATE TABLE t (n BIGINT, note VARCHAR(9), increment_id BIGINT, stamp TIMESTAMP"
        + (")" if target_url.startswith("firebird") else " NULL)"),
    )
    table = sa.Table("t", sa.MetaData(), sa.Column("stamp", key="at"))
    stored = sa.select(*map(sa.column, ("n", "note")), sa.column("stamp", sa.DateTime))
    for name, make in FORMS.items():
        with job_instance("load", target=target_url, tables=["t"]) as job:
            assert job.write(table, make()) == 3, name
            mine = stored.select_from(sa.table("t")).where(
                sa.column("increment_id") == job.increment_id
            )
            assert set(job.connection.execute(mine)) == set(zip(*FRAME.values(), strict=True)), name
            assert job.write("T", pa.table({"n": [5], "increment_id": [0]})) == 1
            assert job.write("t", pd.DataFrame()) == job.write("t", []) == 0
    assert {one["count_output"] for one in ledger("load")} == {4}


def test_it_takes_results_and_rows_that_use_its_own_connection(target):
    write(target, ({"n": n} for n in range(100)))
    low = sa.text("SELECT n + 1000 AS n, increment_id FROM loaded WHERE n < 100")
    with job_instance("load", target=target, tables=["loaded"]) as job:
        db, row = job.connection, {}
        for form in (lambda r: r, lambda r: r.mappings(), lambda r: r.all()):
            assert job.write("loaded", form(db.execute(low))) == 100
        again = (row.update(n=db.scalar(sa.select(sa.literal(n)))) or row for n in range(-50, 0))
        job.write("loaded", again)
    assert numbers(target) == sorted([*range(-50, 100), *list(range(1000, 1100)) * 3])


@pytest.mark.each_server
def test_a_column_or_value_that_does_not_fit_is_named_and_nothing_is_committed(_run, target):
    sql(
        target,
        "CREATE TABLE t (id INT PRIMARY KEY, qty INT, code VARCHAR(3) NOT NULL, increment_id INT)",
    )
    good = [{"id": n, "qty": 1, "code": "a"} for n in range(40)]
    bad = [({"cod": 1}, "no column 'cod'. Did you mean 'code'"), ({"code": None}, "code")]
    bad += [({"qty": 2**70}, "qty"), ({"code": object()}, "code"), ({"QTY": 1}, "'qty' twice")]
    bad += [({"qty": "x"}, "qty"), ({"qty": 1.5}, "qty")] * (_run != "sqlite")
    bad += [({"code": "long"}, "code")] * (_run in ("postgresql", "mariadb", "firebird"))
    bad += [({"code": "\0"}, "code"), ({"qty": date.today()}, "qty")] * (_run == "postgresql")
    for change, named in bad:
        for declared in ({"tables": ["t"]}, {"keys": {"t": "id"}}):
            with pytest.raises(RowsRefused, match=f"(?i){named}"):
                write(target, [*good, {**good[0], "id": 99, **change}], "t", **declared)
    assert sql(target, "SELECT count(*) FROM t") == [(0,)]


def test_a_write_that_fails_halfway_is_not_committed_though_the_script_goes_on(target):
    def failing():
        yield from ({"n": n} for n in range(6000))
        raise KeyError

    with pytest.raises(UsageError, match="write\\(\\) failed"):
        with job_instance("load", target=target, tables=["loaded"]) as job:
            with pytest.raises(KeyError):
                job.write("loaded", failing())
    assert numbers(target) == []


def test_chunked_skips_the_rows_that_it_refuses(target):
    with job_instance("load", target=target, tables=["loaded"]) as job:
        items = [{"n": 1}, {"m": 2}, {"n": 3}]
        how = {"write": lambda step, rows: step.write("loaded", rows), "skip": RowsRefused}
        counts = job.chunked("rows", read=lambda step: items, **how)
    assert (numbers(target), counts["rejected"], counts["output"]) == ([1, 3], 1, 2)


def test_what_is_no_table_or_no_rows_is_refused_with_the_next_move(target):
    sql(target, "CREATE TABLE bare (n INT)")
    for table, rows, message in [
        ("other", [], 'tables=\\["other"\\].*It declares: loaded, absent, bare'),
        ("absent", [], "absent is not in the target .* Create it"),
        ("bare", [], "ALTER TABLE bare ADD COLUMN increment_id BIGINT"),
        ("loaded", {"n": 1}, "cannot take a dict as rows"),
        ("loaded", [(1, 2)], "cannot take a tuple as a row"),
        ("loaded", pl.LazyFrame({"n": [1]}), "cannot take a LazyFrame"),
    ]:
        with pytest.raises(UsageError, match=message):
            with job_instance(message, target=target, tables=["loaded", "absent", "bare"]) as job:
                job.write(table, rows)


@pytest.mark.servers("sqlite", "postgresql", "mariadb")
def test_the_types_and_defaults_of_the_scripts_own_table_apply(control_url, target_url):
    Colour = enum.Enum("Colour", {"RED": 1})
    table = sa.Table(
        "t",
        sa.MetaData(),
        sa.Column("colour", sa.Enum(Colour)),
        sa.Column("uuid", sa.Uuid),
        sa.Column("at", sa.Time),
        sa.Column("price", sa.Numeric(5, 2), default=Decimal("1.50")),
        sa.Column("twice", sa.Integer, sa.Computed("price * 2", persisted=True)),
        sa.Column("increment_id", sa.BigInteger),
    )
    table.create(engine(target_url))
    write(
        target_url, [{"colour": Colour.RED, "uuid": UUID(int=5), "at": time(3), "twice": 0}], table
    )
    assert sql(target_url, table.select())[0][:5] == (Colour.RED, UUID(int=5), time(3), 1.5, 3)


@pytest.mark.each_server
@pytest.mark.servers("postgresql", "pgbouncer")
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_views_row_security_and_keys_work_through_each_driver(target, driver):
    for statement in (
        "CREATE TABLE t (n int PRIMARY KEY, note text, raw bytea, at date, increment_id bigint)",
        "CREATE VIEW seen AS SELECT * FROM t",
        "ALTER TABLE loaded ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
        "CREATE POLICY open ON loaded USING (true)",
    ):
        sql(target, statement)
    url = target.replace("postgresql:", f"postgresql+{driver}:")
    row = {"n": 1, "note": "a\t\\N\n", "raw": b"\\\0", "at": datetime(2024, 1, 2)}
    write(url, [row], "seen")
    write(url, [{"n": 5}])
    write(url, [row | {"n": 2}, {"n": 1, "note": None}], "t", keys={"t": "n"})
    rest = (b"\\\0", date(2024, 1, 2))
    assert sql(target, "SELECT note, raw, at FROM t ORDER BY n") == [
        (None, *rest),
        (row["note"], *rest),
    ]
    assert numbers(target) == [5]


@pytest.mark.servers("mariadb")
def test_a_lax_server_cuts_no_value_short(target):
    sql(target, "CREATE TABLE t (code VARCHAR(3), increment_id BIGINT)")
    lax = engine(target, connect_args={"init_command": "SET sql_mode = ''"})
    with pytest.raises(RowsRefused, match="code"):
        write(lax, [{"code": "long"}], "t")


@pytest.mark.servers("sqlite")
def test_wide_rows_do_not_pile_up_in_memory(target):
    tracemalloc.start()
    write(target, ({"n": f"{n:100000}"} for n in range(400)))  # 40 MB
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20e6
