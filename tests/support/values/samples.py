"""Each type of each server with some values, and what a mirror must make of them."""

import re
from dataclasses import dataclass

import sqlalchemy as sa

from tests.support.mirrors import run
from tests.support.values import families, meanings
from tests.support.values.families import FAMILIES, Columns, Family, on, plain

TARGETS = ["postgresql", "mariadb", "sqlite", "duckdb"]
SOURCES = [*TARGETS, "firebird"]
USER_TYPES = [
    "CREATE DOMAIN price AS NUMERIC(6,2)",
    "CREATE TYPE visit AS (who TEXT, at TIMESTAMPTZ)",
]
"""PostgreSQL's, besides the enum that its store makes."""


def _family(title, meaning, texts, **types):
    return Family(
        title=title, meaning=meaning, values=plain(*texts), columns=[Columns(types=types)]
    )


def _texts(*texts, **types):
    return _family("Other types", meanings.text, texts, **types)


def _numbers(title, *texts, **types):
    return _family(title, meanings.number, texts, **types)


def _documents(title, *texts, **types):
    return _family(title, meanings.document, texts, **types)


_MORE_FAMILIES = [
    _numbers(
        "Integers",
        *("-128", "127"),
        **on(postgresql="INTEGER", duckdb="TINYINT; INTEGER", firebird="INTEGER"),
        mariadb="TINYINT; MEDIUMINT; INT",
    ),
    _numbers("Integers", "0", "255", mariadb="TINYINT UNSIGNED", duckdb="UTINYINT; USMALLINT"),
    _numbers("Integers", "7", "4294967295", mariadb="INT ZEROFILL", duckdb="UINTEGER"),
    _numbers("Integers", "1901", "2155", mariadb="YEAR"),
    _numbers("Integers", "1", "2^128-1", duckdb="UHUGEINT; BIGNUM"),
    _numbers("Decimals", "0.01", "9999.99", postgresql="price", sqlite="NUMERIC"),
    _numbers("Floats", "0.1", "-999.9999", mariadb="FLOAT(7,4); DOUBLE(7,4)"),
    _family(
        "Text",
        meanings.text,
        ["a,b", "A,B", "é'é"],
        postgresql="CHAR(3); NAME",
        mariadb="TINYTEXT; VARCHAR(3) CHARSET utf16; TEXT CHARSET latin1",
        sqlite="VARCHAR(1)",
        firebird="CHAR(3)",
    ),
    _family("Bytes", meanings.hexadecimal, ["", "00", "0000", "2c"], mariadb="VARBINARY(2)"),
    _family(
        "Times without a zone",
        meanings.moment,
        ["2025-07-01 12:00:00.001", "2025-07-01 12:00:00.002"],
        **on(postgresql="TIMESTAMP(3)", mariadb="DATETIME(3)", duckdb="TIMESTAMP_MS"),
    ),
    _family(
        "Times of day", meanings.duration, ["12:00:00", "12:00:00.123456789"], duckdb="TIME_NS"
    ),
    _documents("Arrays of numbers", "[1, 2]", "[1, null]", duckdb="INTEGER[2]"),
    _documents("Arrays of numbers", "[0.01]", "[null]", postgresql="price[]"),
    _documents("Arrays of numbers", "[true]", "[false]", postgresql="BOOL[]", duckdb="BOOL[]"),
    _documents(
        "Arrays of text",
        *('["a, b"]', '["a", "b"]', '["NULL"]', "[null]", '[""]', "[]"),
        **on(postgresql="VARCHAR(9)[]", duckdb="TEXT[]"),
    ),
    _documents(
        "Structs and maps", '[{"a": "x"}]', '[{"a": null}]', "[null]", duckdb="STRUCT(a TEXT)[]"
    ),
    _documents("Other arrays", '["1 year"]', '["360 days"]', postgresql="INTERVAL[]"),
    _documents("Other arrays", '["infinity", "2025-01-02"]', postgresql="DATE[]"),
    _texts("$1,000.50", "-$0.01", postgresql="MONEY"),
    _texts("<a>1</a>", "<a>1</a> ", postgresql="XML"),
    _texts("'a':1 'b':2", "'a'", postgresql="TSVECTOR"),
    _texts("08:00:2b:01:02:03", postgresql="MACADDR"),
    _texts("0", "4294967295", postgresql="OID"),
    _texts("pg_class", postgresql="REGCLASS"),
    _texts("{[1,3),[5,7)}", "{}", postgresql="INT4MULTIRANGE"),
    _texts("{(1,1),(0,0);(2,2),(1,1)}", postgresql="BOX ARRAY"),
    _texts('["2025-11-02 04:00:00+00",)', '["2025-11-02 05:00:00+00",)', postgresql="TSTZRANGE"),
    _texts("(,)", '("",)', '(a,"2025-11-02 04:00:00+00")', postgresql="visit"),
    _texts("::1", "::ffff:10.0.0.1", mariadb="INET6"),
    _texts("1", "one", duckdb="UNION(n INTEGER, t VARCHAR)"),
    _texts("1", "one", sqlite="ANYTHING"),
]
_TEXTS = {"2^128-1": str(2**128 - 1)}

_NOT_FINITE = {"NaN", "Infinity", "-Infinity"}
_NO_LITERAL = {
    "firebird": {*_NOT_FINITE, "5e-324", "1e-45", "3.4028235e38", "1.7976931348623157e308"}
    | {"70,000 bytes"}
}
_BEYOND_9999 = {*families.FAR_DAYS, *families.INFINITIES, "year 20255", "44 BC"}
_REFUSED = {
    "postgresql": {
        "Booleans": {"2"},
        "Text": {"a NUL character"},
        "JSON": {r'"\u0000"'},
        "MariaDB's zero dates": {"2025-00-15"},
        "Times without a zone": {"9 places"},
        "Times of day": {"12:00:00.123456789"},
    },
    "mariadb": {
        "Integers": {"10^38-1"},
        "Decimals": _NOT_FINITE,
        "Floats": _NOT_FINITE,
        "Dates": _BEYOND_9999,
        "MariaDB's zero dates": {"2025-00-15"},
        "Times without a zone": {*_BEYOND_9999, "9 places"},
        "Instants": _BEYOND_9999,
        "Times of day": {"12:00:00.123456789"},
    },
    "sqlite": {
        "Integers": {"2^64-1", "10^38-1", "2^128-1"},
        "Decimals": {"20 places", "38 digits"},
        "Floats": {"NaN"},
        "JSON": {"29 digits alone"},
    },
    "duckdb": {
        "Booleans": {"2"},
        "Integers": {"10^38-1", "2^128-1"},
        "Decimals": {*_NOT_FINITE, "20 places", "38 digits"},
        "MariaDB's zero dates": {"2025-00-15"},
        "Times without a zone": {"9 places"},
        "Arrays of numbers": {"[[1, 2], [3, 4]]"},
    },
}
"""By target and family, the values that it has no place for."""
_KEPT_ALL_THE_SAME = {
    ("postgresql", "JSON", "postgresql"): {r'"\u0000"'},
    ("mariadb", "BOOLEAN", "postgresql"): {"2"},
    ("mariadb", "BOOLEAN", "duckdb"): {"2"},
    ("mariadb", "DECIMAL(65,0)", "duckdb"): {"10^38-1"},
    ("mariadb", "DECIMAL(65,0)", "mariadb"): {"10^38-1"},
    ("duckdb", "HUGEINT", "mariadb"): {"10^38-1"},
    ("duckdb", "HUGEINT", "duckdb"): {"10^38-1"},
    ("duckdb", "UHUGEINT", "duckdb"): {"2^128-1"},
    ("duckdb", "BIGNUM", "duckdb"): {"2^128-1"},
    ("duckdb", "DECIMAL(38,10)", "duckdb"): {"38 digits"},
    ("duckdb", "TIMESTAMP_NS", "duckdb"): {"9 places"},
    ("duckdb", "INTEGER[][]", "duckdb"): {"[[1, 2], [3, 4]]"},
}
"""By source, type and target, those for which that type's own column has one."""


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One type of a source, and the names of some values of one family."""

    server: str
    sql: str
    family: Family
    values: list[str]

    def __str__(self):
        return f"{self.family.title} in {self.sql}"

    def text(self, name):
        return _TEXTS.get(name) or self.family.values[name]

    def refused_by(self, target):
        refused = _REFUSED[target].get(self.family.title, set())
        refused = refused - _KEPT_ALL_THE_SAME.get((self.server, self.sql, target), set())
        return [name for name in self.values if name in refused]

    def kept_by(self, target):
        return [name for name in self.values if name not in self.refused_by(target)]


def samples(server):
    unspeakable = _NO_LITERAL.get(server, ())
    found = [
        Sample(
            server=server,
            sql=sql,
            family=family,
            values=[name for name in family.kept_by(columns) if name not in unspeakable],
        )
        for family in [*FAMILIES, *_MORE_FAMILIES]
        if family is not families.OTHER_ARRAYS
        for columns in family.columns
        if columns.sends and not family.changes_zone and not _only_stands_in(family, columns)
        for sql in columns.on(server)
    ]
    titles = [family.title for family in FAMILIES]
    return sorted(found, key=lambda sample: titles.index(sample.family.title))


def _only_stands_in(family, columns):
    """Whether it is text or JSON that a write would take for the family, as a mirror does not."""
    is_text = columns.types == families.TEXT and family is not families.TEXTS
    return columns.stands_in or is_text or columns.types == families.JSON


def declared_types(url, table):
    """By column, its type as the server's own catalog spells it."""
    server = sa.make_url(url).get_backend_name()
    if server == "postgresql":
        rows = run(
            url,
            "SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute "
            f"WHERE attrelid = '{table}'::regclass AND attnum > 0 AND NOT attisdropped",
        )
    elif server == "sqlite":
        rows = run(url, f"SELECT name, type FROM pragma_table_info('{table}')")
    else:
        rows = run(url, f"DESCRIBE {table}")
    types = {name: _short(sql) for name, sql, *_ in rows}
    if server in ("mysql", "mariadb"):  # whose JSON is a text with a check
        [(_, definition)] = run(url, f"SHOW CREATE TABLE {table}")
        types |= dict.fromkeys(re.findall(r"json_valid\(`(\w+)`\)", definition), "JSON")
    return types


def _short(sql):
    sql = re.sub(r"\b((SMALL|BIG)?INT)\(\d+\)", r"\1", sql.upper())  # a width is no limit
    return sql.replace(" WITHOUT TIME ZONE", "").replace(" WITH TIME ZONE", "TZ")
