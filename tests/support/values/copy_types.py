"""By source and type, the type of its mirror in each of `TARGETS`, and the page that shows them.

tests/mirror/test_values.py requires these types, and the refusals that the page lists.
"""

import re

from tests.support.processes import ROOT
from tests.support.values.page import SERVERS
from tests.support.values.samples import SOURCES, TARGETS, samples

PAGE = ROOT / "docs" / "reference" / "mirror-types.md"
_TABLES = re.compile(r"(?<=<!-- types -->\n).*?(?=<!-- /types -->)", re.DOTALL)
_DESCRIBED = {
    "mood_enum": "an enum",
    "mood_enum[]": "an array of an enum",
    "price": "a domain over `NUMERIC(6,2)`",
    "price[]": "an array of that domain",
    "visit": "a composite",
    "ANYTHING": "any other, here with text and numbers",
    "": "no type",
}

COPY_TYPES = {
    "postgresql": {
        "BOOLEAN": ("BOOLEAN", "TINYINT(1)", "BOOLEAN", "BOOLEAN"),
        "NUMERIC": ("NUMERIC", "DECIMAL(65,30)", "NUMERIC", "DECIMAL(38,18)"),
        "BIGINT": ("BIGINT", "BIGINT", "BIGINT", "BIGINT"),
        "SMALLINT": ("SMALLINT", "SMALLINT", "BIGINT", "SMALLINT"),
        "INTEGER": ("INTEGER", "INT", "BIGINT", "INTEGER"),
        "DECIMAL(10,2)": ("NUMERIC(10,2)", "DECIMAL(10,2)", "NUMERIC(10, 2)", "DECIMAL(10,2)"),
        "price": ("NUMERIC(6,2)", "DECIMAL(6,2)", "NUMERIC(6, 2)", "DECIMAL(6,2)"),
        "FLOAT8": ("DOUBLE PRECISION", "DOUBLE", "REAL", "DOUBLE"),
        "FLOAT4": ("REAL", "FLOAT", "REAL", "FLOAT"),
        "TEXT": ("TEXT", "LONGTEXT", "TEXT", "VARCHAR"),
        "VARCHAR(5)": ("TEXT", "LONGTEXT", "TEXT", "VARCHAR"),
        "CHAR(3)": ("TEXT", "LONGTEXT", "TEXT", "VARCHAR"),
        "NAME": ("TEXT", "LONGTEXT", "TEXT", "VARCHAR"),
        "mood_enum": ("TEXT", "LONGTEXT", "TEXT", "VARCHAR"),
        "BYTEA": ("BYTEA", "LONGBLOB", "BLOB", "BLOB"),
        "VARBIT": ("BIT VARYING", "LONGTEXT", "TEXT", "VARCHAR"),
        "BIT(8)": ("BIT VARYING", "BIT(8)", "TEXT", "BIT"),
        "UUID": ("UUID", "VARCHAR(36)", "TEXT", "UUID"),
        "JSON": ("JSON", "JSON", "JSON", "JSON"),
        "JSONB": ("JSONB", "JSON", "JSON", "JSON"),
        "DATE": ("DATE", "DATE", "DATE", "DATE"),
        "TIMESTAMP": ("TIMESTAMP", "DATETIME(6)", "DATETIME", "TIMESTAMP"),
        "TIMESTAMP(0)": ("TIMESTAMP", "DATETIME", "DATETIME", "TIMESTAMP"),
        "TIMESTAMP(3)": ("TIMESTAMP", "DATETIME(3)", "DATETIME", "TIMESTAMP"),
        "TIMESTAMPTZ": ("TIMESTAMPTZ", "DATETIME(6)", "DATETIME", "TIMESTAMPTZ"),
        "TIME": ("TIME", "TIME(6)", "TIME", "TIME"),
        "TIME(0)": ("TIME", "TIME", "TIME", "TIME"),
        "TIMETZ": ("TIMETZ", "LONGTEXT", "TEXT", "TIMETZ"),
        "INTERVAL": ("INTERVAL", "LONGTEXT", "TEXT", "INTERVAL"),
        "INTEGER[]": ("INTEGER[]", "JSON", "JSON", "INTEGER[]"),
        "NUMERIC[]": ("NUMERIC[]", "JSON", "JSON", "DECIMAL(38,18)[]"),
        "price[]": ("NUMERIC(6,2)[]", "JSON", "JSON", "DECIMAL(6,2)[]"),
        "BOOL[]": ("BOOLEAN[]", "JSON", "JSON", "BOOLEAN[]"),
        "TEXT[]": ("TEXT[]", "JSON", "JSON", "VARCHAR[]"),
        "mood_enum[]": ("TEXT[]", "JSON", "JSON", "VARCHAR[]"),
        "VARCHAR(9)[]": ("TEXT[]", "JSON", "JSON", "VARCHAR[]"),
        "FLOAT8[]": ("DOUBLE PRECISION[]", "JSON", "JSON", "DOUBLE[]"),
        "TIMESTAMPTZ[]": ("TIMESTAMPTZ[]", "JSON", "JSON", "TIMESTAMPTZ[]"),
        "JSONB[]": ("JSONB[]", "JSON", "JSON", "JSON[]"),
        "INT4RANGE": ("INT4RANGE", "LONGTEXT", "TEXT", "VARCHAR"),
        "INET": ("INET", "LONGTEXT", "TEXT", "VARCHAR"),
        "POINT": ("POINT", "LONGTEXT", "TEXT", "VARCHAR"),
        "DATERANGE": ("DATERANGE", "LONGTEXT", "TEXT", "VARCHAR"),
        "MONEY": ("MONEY", "LONGTEXT", "TEXT", "VARCHAR"),
        "XML": ("XML", "LONGTEXT", "TEXT", "VARCHAR"),
        "TSVECTOR": ("TSVECTOR", "LONGTEXT", "TEXT", "VARCHAR"),
        "MACADDR": ("MACADDR", "LONGTEXT", "TEXT", "VARCHAR"),
        "OID": ("OID", "LONGTEXT", "TEXT", "VARCHAR"),
        "REGCLASS": ("TEXT", "LONGTEXT", "TEXT", "VARCHAR"),
        "INT4MULTIRANGE": ("INT4MULTIRANGE", "LONGTEXT", "TEXT", "VARCHAR"),
        "BOX ARRAY": ("TEXT", "LONGTEXT", "TEXT", "VARCHAR"),
        "TSTZRANGE": ("TSTZRANGE", "LONGTEXT", "TEXT", "VARCHAR"),
        "visit": ("TEXT", "LONGTEXT", "TEXT", "VARCHAR"),
        "INTERVAL[]": ("INTERVAL[]", "JSON", "JSON", "INTERVAL[]"),
        "DATE[]": ("DATE[]", "JSON", "JSON", "DATE[]"),
    },
    "mariadb": {
        "BIT(1)": ("BIT VARYING", "BIT(1)", "TEXT", "BIT"),
        "BOOLEAN": ("SMALLINT", "SMALLINT", "BIGINT", "SMALLINT"),
        "DECIMAL(65,0)": ("NUMERIC(65,0)", "DECIMAL(65,0)", "NUMERIC(65, 0)", "DECIMAL(38,0)"),
        "BIGINT": ("BIGINT", "BIGINT", "BIGINT", "BIGINT"),
        "BIGINT UNSIGNED": ("NUMERIC(20,0)", "BIGINT UNSIGNED", "NUMERIC(20, 0)", "UBIGINT"),
        "SMALLINT": ("SMALLINT", "SMALLINT", "BIGINT", "SMALLINT"),
        "TINYINT": ("SMALLINT", "SMALLINT", "BIGINT", "SMALLINT"),
        "MEDIUMINT": ("INTEGER", "INT", "BIGINT", "INTEGER"),
        "INT": ("INTEGER", "INT", "BIGINT", "INTEGER"),
        "TINYINT UNSIGNED": ("SMALLINT", "SMALLINT", "BIGINT", "SMALLINT"),
        "INT ZEROFILL": ("BIGINT", "BIGINT", "BIGINT", "BIGINT"),
        "YEAR": ("SMALLINT", "SMALLINT", "BIGINT", "SMALLINT"),
        "DECIMAL(65,30)": ("NUMERIC(65,30)", "DECIMAL(65,30)", "NUMERIC(65, 30)", "DECIMAL(38,18)"),
        "DECIMAL(10,2)": ("NUMERIC(10,2)", "DECIMAL(10,2)", "NUMERIC(10, 2)", "DECIMAL(10,2)"),
        "DOUBLE": ("DOUBLE PRECISION", "DOUBLE", "REAL", "DOUBLE"),
        "FLOAT": ("REAL", "FLOAT", "REAL", "FLOAT"),
        "FLOAT(7,4)": ("REAL", "FLOAT", "REAL", "FLOAT"),
        "DOUBLE(7,4)": ("DOUBLE PRECISION", "DOUBLE", "REAL", "DOUBLE"),
        "LONGTEXT": ("TEXT", "LONGTEXT", "TEXT", "VARCHAR"),
        "VARCHAR(5)": ("TEXT", "LONGTEXT", "TEXT", "VARCHAR"),
        "VARCHAR(9) CHARSET latin1": ("TEXT", "LONGTEXT", "TEXT", "VARCHAR"),
        "TINYTEXT": ("TEXT", "LONGTEXT", "TEXT", "VARCHAR"),
        "VARCHAR(3) CHARSET utf16": ("TEXT", "LONGTEXT", "TEXT", "VARCHAR"),
        "TEXT CHARSET latin1": ("TEXT", "LONGTEXT", "TEXT", "VARCHAR"),
        "ENUM('sad','so so')": ("TEXT", "LONGTEXT", "TEXT", "VARCHAR"),
        "SET('a','b')": ("TEXT", "LONGTEXT", "TEXT", "VARCHAR"),
        "CHAR(5)": ("TEXT", "LONGTEXT", "TEXT", "VARCHAR"),
        "LONGBLOB": ("BYTEA", "LONGBLOB", "BLOB", "BLOB"),
        "BINARY(4)": ("BYTEA", "LONGBLOB", "BLOB", "BLOB"),
        "VARBINARY(2)": ("BYTEA", "LONGBLOB", "BLOB", "BLOB"),
        "BIT(8)": ("BIT VARYING", "BIT(8)", "TEXT", "BIT"),
        "BIT(64)": ("BIT VARYING", "BIT(64)", "TEXT", "BIT"),
        "UUID": ("UUID", "UUID", "TEXT", "UUID"),
        "JSON": ("JSONB", "JSON", "JSON", "JSON"),
        "DATE": ("DATE", "DATE", "DATE", "DATE"),
        "DATETIME": ("TIMESTAMP", "DATETIME", "DATETIME", "TIMESTAMP"),
        "TIMESTAMP(6)": ("TIMESTAMPTZ", "TIMESTAMP(6)", "DATETIME", "TIMESTAMPTZ"),
        "DATETIME(6)": ("TIMESTAMP", "DATETIME(6)", "DATETIME", "TIMESTAMP"),
        "DATETIME(3)": ("TIMESTAMP", "DATETIME(3)", "DATETIME", "TIMESTAMP"),
        "TIME(6)": ("INTERVAL", "TIME(6)", "TEXT", "INTERVAL"),
        "TIME": ("INTERVAL", "TIME", "TEXT", "INTERVAL"),
        "INET6": ("TEXT", "INET6", "TEXT", "VARCHAR"),
    },
    "sqlite": {
        "BOOLEAN": ("BOOLEAN", "TINYINT(1)", "BOOLEAN", "BOOLEAN"),
        "INTEGER": ("BIGINT", "BIGINT", "BIGINT", "BIGINT"),
        "NUMERIC(10,2)": ("NUMERIC(10,2)", "DECIMAL(10,2)", "NUMERIC(10, 2)", "DECIMAL(10,2)"),
        "NUMERIC": ("NUMERIC", "DECIMAL(65,30)", "NUMERIC", "DECIMAL(38,18)"),
        "REAL": ("DOUBLE PRECISION", "DOUBLE", "REAL", "DOUBLE"),
        "TEXT": ("TEXT", "LONGTEXT", "TEXT", "VARCHAR"),
        "VARCHAR(1)": ("TEXT", "LONGTEXT", "TEXT", "VARCHAR"),
        "BLOB": ("BYTEA", "LONGBLOB", "BLOB", "BLOB"),
        "JSON": ("JSONB", "JSON", "JSON", "JSON"),
        "DATE": ("DATE", "DATE", "DATE", "DATE"),
        "DATETIME": ("TIMESTAMP", "DATETIME(6)", "DATETIME", "TIMESTAMP"),
        "TIME": ("TIME", "TIME(6)", "TIME", "TIME"),
        "ANYTHING": ("TEXT", "LONGTEXT", "", "VARCHAR"),
    },
    "duckdb": {
        "BOOLEAN": ("BOOLEAN", "TINYINT(1)", "BOOLEAN", "BOOLEAN"),
        "HUGEINT": ("NUMERIC(39,0)", "DECIMAL(39,0)", "NUMERIC(39, 0)", "HUGEINT"),
        "BIGINT": ("BIGINT", "BIGINT", "BIGINT", "BIGINT"),
        "UBIGINT": ("NUMERIC(20,0)", "BIGINT UNSIGNED", "NUMERIC(20, 0)", "UBIGINT"),
        "SMALLINT": ("SMALLINT", "SMALLINT", "BIGINT", "SMALLINT"),
        "TINYINT": ("SMALLINT", "SMALLINT", "BIGINT", "TINYINT"),
        "INTEGER": ("INTEGER", "INT", "BIGINT", "INTEGER"),
        "UTINYINT": ("SMALLINT", "SMALLINT", "BIGINT", "UTINYINT"),
        "USMALLINT": ("INTEGER", "INT", "BIGINT", "USMALLINT"),
        "UINTEGER": ("BIGINT", "BIGINT", "BIGINT", "UINTEGER"),
        "UHUGEINT": ("NUMERIC(39,0)", "DECIMAL(39,0)", "NUMERIC(39, 0)", "UHUGEINT"),
        "BIGNUM": ("NUMERIC", "DECIMAL(65,0)", "NUMERIC", "BIGNUM"),
        "DECIMAL(38,10)": ("NUMERIC(38,10)", "DECIMAL(38,10)", "NUMERIC(38, 10)", "DECIMAL(38,10)"),
        "DECIMAL(10,2)": ("NUMERIC(10,2)", "DECIMAL(10,2)", "NUMERIC(10, 2)", "DECIMAL(10,2)"),
        "DOUBLE": ("DOUBLE PRECISION", "DOUBLE", "REAL", "DOUBLE"),
        "FLOAT": ("REAL", "FLOAT", "REAL", "FLOAT"),
        "VARCHAR": ("TEXT", "LONGTEXT", "TEXT", "VARCHAR"),
        "ENUM('sad','so so')": ("TEXT", "LONGTEXT", "TEXT", "VARCHAR"),
        "BLOB": ("BYTEA", "LONGBLOB", "BLOB", "BLOB"),
        "BIT": ("BIT VARYING", "LONGTEXT", "TEXT", "BIT"),
        "UUID": ("UUID", "VARCHAR(36)", "TEXT", "UUID"),
        "JSON": ("JSONB", "JSON", "JSON", "JSON"),
        "DATE": ("DATE", "DATE", "DATE", "DATE"),
        "TIMESTAMP": ("TIMESTAMP", "DATETIME(6)", "DATETIME", "TIMESTAMP"),
        "TIMESTAMP_NS": ("TIMESTAMP", "DATETIME(6)", "DATETIME", "TIMESTAMP_NS"),
        "TIMESTAMP_S": ("TIMESTAMP", "DATETIME", "DATETIME", "TIMESTAMP_S"),
        "TIMESTAMP_MS": ("TIMESTAMP", "DATETIME(3)", "DATETIME", "TIMESTAMP_MS"),
        "TIMESTAMPTZ": ("TIMESTAMPTZ", "DATETIME(6)", "DATETIME", "TIMESTAMPTZ"),
        "TIME": ("TIME", "TIME(6)", "TIME", "TIME"),
        "TIME_NS": ("TIME", "TIME(6)", "TIME", "TIME_NS"),
        "TIMETZ": ("TIMETZ", "LONGTEXT", "TEXT", "TIMETZ"),
        "INTERVAL": ("INTERVAL", "LONGTEXT", "TEXT", "INTERVAL"),
        "INTEGER[]": ("INTEGER[]", "JSON", "JSON", "INTEGER[]"),
        "DECIMAL(38,10)[]": ("NUMERIC(38,10)[]", "JSON", "JSON", "DECIMAL(38,10)[]"),
        "INTEGER[][]": ("JSONB", "JSON", "JSON", "INTEGER[][]"),
        "INTEGER[2]": ("INTEGER[]", "JSON", "JSON", "INTEGER[2]"),
        "BOOL[]": ("BOOLEAN[]", "JSON", "JSON", "BOOLEAN[]"),
        "VARCHAR[]": ("TEXT[]", "JSON", "JSON", "VARCHAR[]"),
        "TEXT[]": ("TEXT[]", "JSON", "JSON", "VARCHAR[]"),
        "DOUBLE[]": ("DOUBLE PRECISION[]", "JSON", "JSON", "DOUBLE[]"),
        "TIMESTAMPTZ[]": ("TIMESTAMPTZ[]", "JSON", "JSON", "TIMESTAMPTZ[]"),
        "JSON[]": ("JSONB[]", "JSON", "JSON", "JSON[]"),
        "STRUCT(a INTEGER, b INTEGER)": ("JSONB", "JSON", "JSON", "STRUCT(A INTEGER, B INTEGER)"),
        "MAP(VARCHAR, INTEGER)": ("JSONB", "JSON", "JSON", "MAP(VARCHAR, INTEGER)"),
        "STRUCT(a TEXT)[]": ("JSONB", "JSON", "JSON", "STRUCT(A VARCHAR)[]"),
        "UNION(n INTEGER, t VARCHAR)": ("TEXT", "LONGTEXT", "TEXT", "VARCHAR"),
    },
    "firebird": {
        "BOOLEAN": ("BOOLEAN", "TINYINT(1)", "BOOLEAN", "BOOLEAN"),
        "BIGINT": ("BIGINT", "BIGINT", "BIGINT", "BIGINT"),
        "SMALLINT": ("SMALLINT", "SMALLINT", "BIGINT", "SMALLINT"),
        "INTEGER": ("INTEGER", "INT", "BIGINT", "INTEGER"),
        "DECIMAL(10,2)": ("NUMERIC(19,2)", "DECIMAL(19,2)", "NUMERIC(19, 2)", "DECIMAL(19,2)"),
        "DOUBLE PRECISION": ("DOUBLE PRECISION", "DOUBLE", "REAL", "DOUBLE"),
        "FLOAT": ("REAL", "FLOAT", "REAL", "FLOAT"),
        "BLOB SUB_TYPE TEXT": ("TEXT", "LONGTEXT", "TEXT", "VARCHAR"),
        "VARCHAR(5)": ("TEXT", "LONGTEXT", "TEXT", "VARCHAR"),
        "CHAR(3)": ("TEXT", "LONGTEXT", "TEXT", "VARCHAR"),
        "BLOB": ("BYTEA", "LONGBLOB", "BLOB", "BLOB"),
        "DATE": ("DATE", "DATE", "DATE", "DATE"),
        "TIMESTAMP": ("TIMESTAMP", "DATETIME(4)", "DATETIME", "TIMESTAMP"),
        "TIME": ("TIME", "TIME(4)", "TIME", "TIME"),
    },
}


def render():
    """The page as it is, with the tables as they should be."""
    tables = "\n".join(f"## From {SERVERS[source]}\n\n{_table(source)}" for source in SOURCES)
    return _TABLES.sub(lambda _: tables, PAGE.read_text(encoding="utf-8"))


def _table(source):
    rows = [("Type", *(f"In {SERVERS[target]}" for target in TARGETS)), ("---",) * 5]
    for sql, copies in COPY_TYPES[source].items():
        cells = [_cell(source, sql, *copy) for copy in zip(TARGETS, copies, strict=True)]
        rows.append((_shown(sql), *cells))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _cell(source, sql, target, copy):
    of_type = [sample for sample in samples(source) if sample.sql == sql]
    refused = [name for sample in of_type for name in sample.refused_by(target)]
    return _shown(copy) + (
        f"; refuses {', '.join(f'`{name}`' for name in refused)}" if refused else ""
    )


def _shown(sql):
    return _DESCRIBED.get(sql, f"`{sql}`")
