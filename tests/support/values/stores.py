"""Puts values into each server, and gets its own text of them, without etlmanage."""

import json
import re

import numpy
import pyarrow as pa
from deltalake import DeltaTable, QueryBuilder

from tests.support.databases import engine

_SINGLES = ("FLOAT", "FLOAT4", "float")
_DIGITS = {"true": "1", "false": "0"}


class Store:
    """One database. A table is given as its columns' types, by their names."""

    setup = ()
    """Run first on each connection."""

    def __init__(self, url):
        self.url = url

    def close(self):
        pass

    def create(self, table, types):
        columns = ", ".join(f"{name} {sql}" for name, sql in types.items())
        self._run(f"CREATE TABLE {table} ({columns})")

    def fill(self, table, types, rows):
        """Each row has the texts of its values, by their columns' names."""

        def literals(row):
            found = (self.literal(row[n], types[n]) if n in row else "NULL" for n in types)
            return f"INSERT INTO {table} VALUES ({', '.join(found)})"

        self._run(*map(literals, rows))

    def texts(self, table, types):
        """For each column, the text of each value that is not NULL, by its row's id."""
        found = {name: {} for name in types}
        for id, *values in self._rows(table, types):
            for (name, sql), value in zip(types.items(), values, strict=True):
                if value is not None:
                    found[name][id] = _text(value, sql)
        return found

    def literal(self, text, sql):
        return "'" + text.replace("'", "''") + "'"

    def shown(self, column, sql):
        """SQL for its text. By default the driver's value is used, which is the stored one."""
        return column

    def _rows(self, table, types):
        shown = ", ".join(self.shown(name, sql) for name, sql in types.items())
        return self._run(f"SELECT id, {shown} FROM {table}")

    def _run(self, *statements):
        with engine(self.url).execution_options(no_parameters=True).begin() as connection:
            for statement in (*self.setup, *statements):
                result = connection.exec_driver_sql(statement)
            return result.all() if result.returns_rows else []


class PostgresStore(Store):
    def __init__(self, url):
        super().__init__(url)
        self._run("CREATE TYPE mood_enum AS ENUM ('sad', 'so so')")

    def literal(self, text, sql):
        if sql == "JSONB[]":
            return f"ARRAY{_documents(text)}::JSONB[]"
        if sql == "BYTEA":
            text = rf"\x{text}"
        elif sql.endswith("[]"):
            text = text.replace("[", "{").replace("]", "}")
        return super().literal(text, sql)

    def shown(self, column, sql):
        if sql == "BYTEA":
            return f"encode({column}, 'hex')"
        return f"to_json({column})::text" if sql.endswith("[]") else f"{column}::text"


class MariaDbStore(Store):
    setup = ("SET sql_mode = 'STRICT_ALL_TABLES,NO_BACKSLASH_ESCAPES'",)

    def literal(self, text, sql):
        if sql in ("BOOLEAN", "BIT(1)"):
            return _DIGITS.get(text, text)
        if sql.startswith("BIT"):
            return f"b'{text}'"
        if re.search("BLOB|BINARY", sql):
            return f"x'{text.replace('-', '')}'"
        if sql == "FLOAT":
            return f"{float(numpy.float32(text)):.17e}"
        return super().literal(text.removesuffix("+00") if "STAMP" in sql else text, sql)

    def shown(self, column, sql):
        if bits := re.fullmatch(r"BIT\((\d+)\)", sql):
            return f"lpad(bin({column}), {bits[1]}, '0')"
        if re.search("BLOB|BINARY", sql):
            return f"hex({column})"
        if sql == "FLOAT":  # whose own text has six digits
            return f"CAST(CAST({column} AS DOUBLE) AS CHAR)"
        return f"concat({column}, '+00')" if "STAMP" in sql else f"CAST({column} AS CHAR)"


class SqliteStore(Store):
    def literal(self, text, sql):
        if sql == "BLOB":
            return f"x'{text}'"
        if sql == "BOOLEAN":
            return _DIGITS.get(text, text)
        if sql == "REAL":
            return text.replace("Infinity", "9e999")
        return f"CAST(x'{text.encode().hex()}' AS TEXT)"


class DuckDbStore(Store):
    setup = ("SET SESSION TimeZone = 'UTC'",)
    _NESTED = re.compile(r"\[\d*\]|STRUCT|MAP")

    def __init__(self, url):
        super().__init__(url)
        self._held = engine(url).connect()  # or each use opens the file and writes a checkpoint

    def close(self):
        self._held.close()

    def literal(self, text, sql):
        if sql == "BLOB":
            return f"unhex('{text}')"
        if re.match("DATE|TIMESTAMP", sql):
            text = re.sub(r"(\S+)(.*) BC", r"\1 (BC)\2", text)
        if sql == "INTERVAL":
            text = text.replace("+", "")
        quoted = super().literal(text, sql).replace("\0", "' || chr(0) || '")
        if sql == "JSON[]":
            return _documents(text)
        return f"CAST({quoted}::JSON AS {sql})" if self._NESTED.search(sql) else quoted

    def shown(self, column, sql):
        if sql == "BLOB":
            return f"hex({column})"
        if sql == "JSON[]":  # to_json() would round its numbers
            return f"'[' || array_to_string({column}, ',') || ']'"
        return f"to_json({column})::VARCHAR" if self._NESTED.search(sql) else f"{column}::VARCHAR"


class FirebirdStore(Store):
    def literal(self, text, sql):
        if sql == "BLOB":
            return f"x'{text}'"
        return f"_utf8 x'{text.encode().hex()}'" if re.search("CHAR|TEXT", sql) else f"'{text}'"

    def shown(self, column, sql):
        is_exact_as_text = re.match("DATE|TIME|DECIMAL", sql)
        return f"CAST({column} AS VARCHAR(30))" if is_exact_as_text else column


class DeltaStore(Store):
    _TYPES = {  # noqa: RUF012
        "short": pa.int16(),
        "long": pa.int64(),
        "BIGINT": pa.int64(),
        "date": pa.date32(),
        "timestamp": pa.timestamp("us", "UTC"),
        "timestamp_ntz": pa.timestamp("us"),
        "boolean": pa.bool_(),
        "integer": pa.int32(),
        "struct<a:integer,b:integer>": pa.struct({"a": pa.int32(), "b": pa.int32()}),
        "map<string,integer>": pa.map_(pa.string(), pa.int32()),
    }

    def create(self, table, types):
        schema = pa.schema({name: self._arrow_type(sql) for name, sql in types.items()})
        DeltaTable.create(self._path(table), schema)

    def _arrow_type(self, sql):
        if array := re.fullmatch("array<(.*)>", sql):
            return pa.list_(self._arrow_type(array[1]))
        if sql.startswith("decimal"):
            return pa.decimal128(*map(int, re.findall(r"\d+", sql)))
        return self._TYPES.get(sql) or pa.type_for_alias(sql)

    def _rows(self, table, types):
        query = QueryBuilder().register("t", DeltaTable(self._path(table)))
        found = pa.table(query.execute(f"SELECT id, {', '.join(types)} FROM t").read_all())
        return [row.values() for row in found.to_pylist(maps_as_pydicts="strict")]

    def _path(self, table):
        return f"{self.url.removeprefix('delta+file://')}/{table}"


STORES = {
    "postgresql": PostgresStore,
    "mariadb": MariaDbStore,
    "sqlite": SqliteStore,
    "duckdb": DuckDbStore,
    "delta": DeltaStore,
    "firebird": FirebirdStore,
}


def _documents(array):
    """SQL's list of the texts of a JSON array's elements."""
    texts, rest = [], array[1:-1]
    while rest:
        _, end = json.JSONDecoder().raw_decode(rest)
        texts.append(f"'{rest[:end]}'")
        rest = rest[end:].lstrip(", ")
    return f"[{', '.join(texts)}]"


def _text(value, sql):
    if sql in _SINGLES:
        return str(numpy.float32(value))  # the shortest that is read as it
    if isinstance(value, bytes):
        return value.hex()
    return json.dumps(value, default=str) if isinstance(value, (list, dict)) else str(value)
