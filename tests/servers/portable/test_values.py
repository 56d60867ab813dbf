"""Values for and from SQL Server and Oracle, as far as the compiled SQL and the bound values go.

Neither is run. Each column is given as SQLAlchemy reflects it, with what its catalog adds.
"""

import math
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from sqlalchemy.dialects import mssql, oracle

from etlmanage import RowsRefused
from etlmanage.servers import server_named
from etlmanage.servers.inserts import Field
from etlmanage.servers.portable.inserts import PortableInserter
from etlmanage.servers.portable.keys import KeyedRows
from etlmanage.servers.portable.mssql.columns import SqlServerColumns, SqlServerReader
from etlmanage.servers.portable.oracle.columns import OracleColumns, OracleReader
from etlmanage.values.exact import ExactTime, as_python_value
from etlmanage.values.fitting import Fitter
from etlmanage.values.rows.feeds import Batch
from etlmanage.values.rules import WriteRules

NOON = datetime(2025, 1, 2, 12)
AWARE = NOON.replace(tzinfo=timezone(timedelta(hours=2)))
ODD_ZONE = NOON.replace(tzinfo=timezone(timedelta(minutes=19, seconds=32)))
FINE = ExactTime.of(NOON, 100)
LONG = Decimal("1234567890123456789.012")
DIALECTS = {
    "mssql": [mssql.pyodbc.dialect(paramstyle="named"), mssql.pymssql.dialect(paramstyle="named")],
    "oracle": [oracle.oracledb.dialect(), oracle.cx_oracle.dialect()],
}
TO_TIMESTAMP = "TO_TIMESTAMP(:c, 'YYYY-MM-DD HH24:MI:SS.FF9')"
TO_INSTANT = "TO_TIMESTAMP_TZ(:c, 'YYYY-MM-DD HH24:MI:SS.FF9 TZH:TZM')"
TO_OFFSET = "CAST(:c AS DATETIMEOFFSET(7))"
TO_DATETIME2 = "CAST(:c AS DATETIME2(7))"


def on_mssql(kind, **catalog):
    return "mssql", {"name": "c", "type": kind, **catalog}


def on_oracle(kind, scale=None):
    return "oracle", {"name": "c", "type": kind, "scale": scale}


def described(column, connection):
    """A table of that column and an id, without asking a catalog."""
    server, reflected = column

    class Known({"mssql": SqlServerColumns, "oracle": OracleColumns}[server]):
        def reflect(self):
            return [reflected, {"name": "id", "type": sa.INTEGER(), "scale": 0}]

        def fields(self):
            return [
                Field(name=known["name"], type=self.type_of(known), native=known["type"])
                for known in self.reflected
            ]

    return Known(connection, sa.table("t"))


def inserter_for(column, dialect):
    columns = described(column, SimpleNamespace(dialect=dialect))
    return PortableInserter(columns, server_named(column[0]))


def sent(column, value, dialect, *, is_copy=True):
    """The SQL for the value in an INSERT, and what the driver is given for it."""
    inserter = inserter_for(column, dialect)
    fitter = Fitter(
        "t", WriteRules(is_copy=is_copy), zone=lambda: inserter.server.session_zone(None, "")
    )
    [fitted] = fitter.fit(
        Batch(("c",), [[value]]), 0, "c", inserter.fields["c"].type, check_every_value=False
    )
    statement = str(sa.insert(inserter.rows).compile(dialect=dialect, column_keys=["c"]))
    process = inserter.rows.c.c.type.dialect_impl(dialect).bind_processor(dialect)
    return statement.partition("VALUES (")[2][:-1], process(fitted)


@pytest.mark.parametrize(
    ("column", "value", "sql", "bound"),
    [
        (on_mssql(mssql.DATETIMEOFFSET()), AWARE, TO_OFFSET, "2025-01-02 12:00:00.0000000 +02:00"),
        (
            on_mssql(mssql.DATETIMEOFFSET()),
            ODD_ZONE,
            TO_OFFSET,
            "2025-01-02 11:40:28.0000000 +00:00",
        ),
        (on_mssql(mssql.DATETIME2()), FINE, TO_DATETIME2, "2025-01-02 12:00:00.0000001"),
        (
            on_mssql(mssql.DATETIME()),
            NOON.replace(microsecond=997_000),
            f"CAST({TO_DATETIME2} AS DATETIME)",
            "2025-01-02 12:00:00.9970000",
        ),
        (on_mssql(mssql.TIME()), "12:00:00.0000001", "CAST(:c AS TIME(7))", "12:00:00.0000001"),
        (on_mssql(mssql.MONEY()), Decimal("0.0001"), "CAST(:c AS MONEY)", "0.0001"),
        (on_mssql(sa.DECIMAL(9, 9)), Decimal("1E-9"), "CAST(:c AS DECIMAL(9, 9))", "0.000000001"),
        (on_mssql(sa.DECIMAL(38, 0)), Decimal("1E+3"), ":c", Decimal(1000)),
        (on_mssql(mssql.TINYINT()), 255, ":c", 255),
        (on_mssql(sa.VARCHAR(1), code_page=1252), "€", ":c", "€"),
        (on_mssql(sa.TEXT(16)), "x" * 17, ":c", "x" * 17),  # 16 is the size of a pointer
        (on_oracle(oracle.NUMBER()), 2**53 + 1, ":c", Decimal(2**53 + 1)),
        (on_oracle(oracle.NUMBER(38, 10)), 2**53 + 1, ":c", Decimal(2**53 + 1)),
        (on_oracle(oracle.NUMBER()), LONG, ":c", LONG),
        (on_oracle(oracle.DOUBLE_PRECISION()), LONG, ":c", LONG),
        (on_oracle(oracle.NUMBER(38, 0)), 10**38 - 1, ":c", 10**38 - 1),
        (on_oracle(oracle.BINARY_DOUBLE()), math.inf, ":c", math.inf),
        (
            on_oracle(oracle.TIMESTAMP(timezone=True), 6),
            AWARE,
            TO_INSTANT,
            "2025-01-02 12:00:00.000000000 +02:00",
        ),
        (
            on_oracle(oracle.TIMESTAMP(local_timezone=True), 6),
            AWARE,
            TO_INSTANT,
            "2025-01-02 12:00:00.000000000 +02:00",
        ),
        (on_oracle(oracle.TIMESTAMP(), 9), FINE, TO_TIMESTAMP, "2025-01-02 12:00:00.000000100"),
        (
            on_oracle(oracle.DATE()),
            NOON,
            f"CAST({TO_TIMESTAMP} AS DATE)",
            "2025-01-02 12:00:00.000000000",
        ),
        (on_oracle(oracle.INTERVAL(), 6), timedelta(days=1), ":c", timedelta(days=1)),
    ],
)
def test_the_driver_is_given_every_digit_and_the_offset(column, value, sql, bound):
    for dialect in DIALECTS[column[0]]:
        assert repr(sent(column, value, dialect)) == repr((sql, bound))


@pytest.mark.parametrize(
    ("column", "value", "why"),
    [
        (on_mssql(mssql.DATETIME()), NOON.replace(microsecond=1000), "1/300 of a second"),
        (on_mssql(mssql.DATETIME()), date(1752, 12, 31), "range of 1753-01-01 to 9999-12-31"),
        (on_mssql(mssql.SMALLDATETIME()), NOON.replace(second=30), "has seconds"),
        (on_mssql(mssql.DATETIME2(), scale=3), NOON.replace(microsecond=1), "3 places"),
        (on_mssql(mssql.DATETIME2()), ExactTime.of(NOON, 10), "7 places"),
        (on_mssql(mssql.REAL()), 0.123456789, "digits of the column's floats"),
        (on_mssql(sa.FLOAT(53)), math.nan, "no finite number"),
        (on_mssql(mssql.MONEY()), Decimal("0.00001"), "4 places"),
        (on_mssql(mssql.SMALLMONEY()), 214_749, "range of -214748.3648 to 214748.3647"),
        (on_mssql(mssql.TINYINT()), Decimal(-1), "range of 0 to 255"),
        (on_mssql(sa.VARCHAR(16)), "x" * 17, "has 17 characters"),
        (on_mssql(sa.VARCHAR(9), code_page=1252), "Łódź", "cp1252"),
        (on_mssql(sa.BINARY(2)), b"a", "has 1 byte,"),
        (on_oracle(oracle.NUMBER()), Decimal("0." + "1" * 41), "never rounds"),
        (on_oracle(oracle.NUMBER()), math.nan, "no finite number"),
        (on_oracle(oracle.NUMBER(5, -2)), 150, "would be rounded"),
        (on_oracle(oracle.FLOAT(binary_precision=5)), Decimal("1.23"), "never rounds"),
        (on_oracle(oracle.BINARY_FLOAT()), 2**24 + 1, "more digits"),
        (on_oracle(oracle.DATE()), NOON.replace(microsecond=1), "rounded to the second"),
        (on_oracle(oracle.TIMESTAMP(), 3), NOON.replace(microsecond=1), "3 places"),
        (on_oracle(oracle.TIMESTAMP(), 6), AWARE, "timezone="),
        (on_oracle(oracle.TIMESTAMP(local_timezone=True), 6), NOON, "timezone="),
        (on_oracle(oracle.VARCHAR2(9)), "", "would store as NULL"),
        (on_oracle(oracle.RAW(9)), b"", "would store as NULL"),
    ],
)
def test_a_plain_copy_refuses_what_the_server_would_change(column, value, why):
    with pytest.raises(RowsRefused, match=f"column c .*{why}"):
        sent(column, value, DIALECTS[column[0]][0])


def test_a_scripts_finer_time_is_left_to_the_server_to_round():
    value = NOON.replace(microsecond=1234)
    _, bound = sent(on_mssql(mssql.DATETIME()), value, DIALECTS["mssql"][0], is_copy=False)
    assert bound == "2025-01-02 12:00:00.0012340"


@pytest.mark.parametrize("kind", [sa.INTEGER(), sa.DECIMAL(18, 0)])
def test_sqlalchemy_still_knows_an_identity(kind):
    rows = inserter_for(on_mssql(kind, identity={"start": 1}), DIALECTS["mssql"][0]).rows
    assert rows.autoincrement_column is rows.c.c


@pytest.mark.parametrize(
    ("column", "text", "fetched"),
    [
        (on_mssql(mssql.DATETIMEOFFSET()), "2025-01-02 12:00:00.0000001 +02:00", "CONVERT("),
        (
            on_oracle(oracle.TIMESTAMP(timezone=True), 9),
            " 2025-01-02 12:00:00.000000100 +02:00",
            "TO_CHAR(",
        ),
    ],
)
def test_keys_are_looked_up_and_told_apart_to_their_last_digit(column, text, fetched):
    dialect, statements = DIALECTS[column[0]][0], []

    def execute(statement, values):
        statements.append(str(statement.compile(dialect=dialect)))
        return [(0, text, 5)]

    inserter = inserter_for(column, dialect)
    inserter.connection.execute = execute
    rows = KeyedRows(inserter, ["c"], "id")
    keys = [rows.key_of([ExactTime.of(AWARE, nanosecond)]) for nanosecond in (100, 200)]
    assert rows.find(keys)[0].key == keys[0] != keys[1]
    assert statements[0].count(fetched) == 2


@pytest.fixture
def db():
    """SQLite takes the readers' SQL, with functions that give a value's text as it is stored."""
    engine = sa.create_engine("sqlite://")
    with engine.connect() as connection:
        driver = connection.connection.driver_connection
        driver.create_function("TO_CHAR", -1, lambda value, *formats: value)
        driver.create_function("VARCHAR", 1, str)
        driver.create_function("CONVERT", 3, lambda kind, value, style: value)
        connection.exec_driver_sql("CREATE TABLE t (c TEXT, id INT)")
        yield connection
    engine.dispose()


@pytest.mark.parametrize(
    ("column", "text", "value"),
    [
        (on_mssql(mssql.DATETIME2()), "2025-01-02 12:00:00.0000001", FINE),
        (on_mssql(mssql.DATETIMEOFFSET()), "2025-01-02 12:00:00.0000000 +02:00", AWARE),
        (on_mssql(mssql.TIME()), "12:00:00.0000001", "12:00:00.0000001"),
        (on_mssql(mssql.TIME()), "12:00:00.5000000", time(12, 0, 0, 500_000)),
        (on_oracle(oracle.NUMBER()), str(LONG), LONG),
        (on_oracle(oracle.NUMBER()), "9007199254740993", 2**53 + 1),
        (on_oracle(oracle.NUMBER()), "-.5", Decimal("-0.5")),
        (on_oracle(oracle.DATE()), " 2025-01-02 12:00:00", NOON),
        (on_oracle(oracle.DATE()), "-0044-03-15 00:00:00", "0044-03-15 00:00:00 BC"),
        (on_oracle(oracle.TIMESTAMP(), 9), " 2025-01-02 12:00:00.000000100", FINE),
        (
            on_oracle(oracle.TIMESTAMP(timezone=True), 6),
            " 2025-01-02 12:00:00.000000000 +02:00",
            AWARE,
        ),
    ],
)
def test_a_source_gives_every_digit_and_the_offset(db, column, text, value):
    db.exec_driver_sql("INSERT INTO t VALUES (?, 1), (NULL, 2)", (text,))
    query = sa.select(sa.literal_column("*")).select_from(sa.table("t")).order_by(sa.column("id"))
    kind = {"mssql": SqlServerReader, "oracle": OracleReader}[column[0]]
    reader = kind(db, query, described(column, db))
    [((read, null), ids)] = reader.portions()
    reader.close()
    assert (reader.names, repr(read), null, ids) == (["c", "id"], repr(value), None, (1, 2))
    assert getattr(read, "nanosecond", 0) == getattr(value, "nanosecond", 0)
    if column[0] == "oracle" and value is AWARE:
        for_script = reader.as_driver_gives(0)(read)
        assert (for_script, as_python_value(for_script)) == (NOON, AWARE)
