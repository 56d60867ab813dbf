"""Rows into PostgreSQL by COPY: from Python's values, or straight from another PostgreSQL."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg.adapt import PyFormat, Transformer

from etlmanage.servers.inserts import (
    Constants,
    Field,
    Inserter,
    map_non_null,
    with_constants,
)
from etlmanage.servers.postgresql import arrays, pipes
from etlmanage.servers.postgresql.names import qualified_name
from etlmanage.servers.postgresql.reads import PostgresReader
from etlmanage.servers.postgresql.types import Catalog, as_text
from etlmanage.values import documents
from etlmanage.values.exact import IntervalParts
from etlmanage.values.rows.feeds import Columns, Pipe
from etlmanage.values.temporal.moments import clock_text
from etlmanage.values.types import Family

# COPY ignores rules, and refuses views and row security.
_COLUMNS = """
    SELECT a.attname AS name, a.atttypid::bigint AS oid, a.atttypmod AS modifier,
           format_type(a.atttypid, a.atttypmod) AS sql, a.attnotnull AS is_required,
           EXISTS (SELECT FROM pg_index i WHERE i.indrelid = c.oid AND i.indisprimary
                   AND a.attnum = ANY (i.indkey)) AS is_key,
           a.attgenerated <> '' AS is_computed, a.attidentity = 'a' AS is_fixed,
           a.attcollation IN (SELECT oid FROM pg_collation WHERE NOT collisdeterministic) AS folds,
           c.relhastriggers AS has_triggers,
           c.relkind IN ('r', 'p', 'f') AND NOT c.relhasrules AND NOT row_security_active(c.oid)
               AS takes_copy
    FROM pg_attribute a JOIN pg_class c ON c.oid = a.attrelid
    WHERE a.attrelid = to_regclass(%(table)s) AND a.attnum > 0 AND NOT a.attisdropped
    ORDER BY a.attnum
"""
_LINE_IN_ERROR = re.compile(r"^COPY .*?, line (\d+)", re.MULTILINE)
_COPY_ESCAPES = ((b"\\", b"\\\\"), (b"\t", b"\\t"), (b"\n", b"\\n"), (b"\r", b"\\r"))


class PostgresInserter(Inserter):
    overriding = "OVERRIDING SYSTEM VALUE"  # as COPY does
    # Emptied and used again, because each table that a transaction makes costs it a lock.
    make_scratch = ("CREATE TEMPORARY TABLE IF NOT EXISTS {name} ON COMMIT DROP AS {rows}",)
    index_scratch = (*make_scratch, "CREATE INDEX IF NOT EXISTS {name}_key ON {name} ({key})")
    end_scratch = "TRUNCATE {name}"

    def __init__(self, connection: sa.Connection, table: sa.TableClause) -> None:
        self._driver: Any = connection.connection.driver_connection
        table_name = qualified_name(connection, table)
        self._columns = connection.exec_driver_sql(_COLUMNS, {"table": table_name}).all()
        super().__init__(connection, table)
        self.takes_rows = all(column.takes_copy for column in self._columns)
        # A deferred key, which does not fail at once, is enforced by a trigger.
        has_triggers = any(column.has_triggers for column in self._columns)
        self.refuses_known_keys = self.takes_rows and not has_triggers

    def describe(self) -> Iterable[Field]:
        catalog = Catalog(self.connection, [column.oid for column in self._columns])
        for column in self._columns:
            native = catalog.native(column.oid, column.modifier)
            yield Field(
                name=column.name,
                type=catalog.type_of(native, column.sql),
                native=native,
                is_key=column.is_key,
                is_required=column.is_required,
                is_computed=column.is_computed,
                is_fixed=column.is_fixed,
            )

    def as_exact_bytes(
        self, name: str, column: sa.ColumnElement[Any]
    ) -> sa.ColumnElement[Any] | None:
        has_loose_collation = any(row.folds for row in self._columns if row.name == name)
        if has_loose_collation or self.fields[name].native.name == "citext":
            return sa.cast(column, sa.Text).collate("C")
        return None

    def for_driver(self, field: Field, values: Sequence[Any]) -> Sequence[Any]:
        if field.native.name == "hstore":
            return map_non_null(_hstore_text, values)
        if field.type.family is Family.ARRAY:
            return map_non_null(partial(arrays.as_text, spell=_input_text), values)
        if field.type.family is Family.INTERVAL:
            return map_non_null(_input_text, values)
        return values

    def refused_row(self, error: BaseException) -> int | None:
        diagnostics = getattr(error, "diag", None)
        context = getattr(diagnostics, "context", None) or ""
        match = _LINE_IN_ERROR.search(context)
        return int(match[1]) - 1 if match else None

    def insert(
        self, into: sa.TableClause, fields: Sequence[Field], columns: Columns, constants: Constants
    ) -> None:
        names, rows = with_constants(fields, list(map(self.for_driver, fields, columns)), constants)
        copy_from = self.copy_from(into, names)
        with self._driver.cursor() as cursor:
            if isinstance(cursor, psycopg.Cursor):
                with cursor.copy(copy_from) as copy:
                    for row in rows:
                        copy.write_row(row)
            else:  # psycopg2 takes only a file
                file = io.BytesIO(b"".join(_copy_lines(rows)))
                cursor.copy_expert(f"{copy_from} (ENCODING 'UTF8')", file)

    def copy_from(self, into: sa.TableClause, names: Iterable[str]) -> str:
        # It is sent without parameters, so no "%" may be doubled.
        table_and_columns = self.table_with_columns(into, names).replace("%%", "%")
        return f"COPY {table_and_columns} FROM STDIN"

    def pipe(self, source: sa.Connection, query: sa.Select[Any]) -> Pipe | None:
        if not pipes.can_pipe(source.connection.driver_connection, self._driver):
            return None
        with pipes.reporting_source_errors():
            reader = PostgresReader(source, query, table=None)
        return pipes.PostgresPipe(reader, self)


def _hstore_text(text: str) -> str:
    """Turn a JSON object, which a dict has become by now, into an hstore. Other text stays."""
    if not (text.startswith("{") and documents.is_document(text)):
        return text
    pairs = documents.load(text).items()
    return ", ".join(f"{_hstore_part(key)}=>{_hstore_part(value)}" for key, value in pairs)


def _hstore_part(part: Any) -> str:
    if part is None:
        return "NULL"
    return arrays.quoted(part if isinstance(part, str) else documents.dump(part))


def _input_text(value: Any) -> str:
    """Spell a value for the server to read.

    Each part of an interval gets a sign, so that every IntervalStyle reads it alike.
    """
    if not isinstance(value, timedelta):
        return as_text(value)
    months, days, microseconds = IntervalParts.of(value)
    sign = "-" if microseconds < 0 else "+"
    return f"{months:+} mons {days:+} days {sign}{clock_text(abs(microseconds))}"


def _copy_lines(rows: Iterable[Sequence[Any]]) -> Iterator[bytes]:
    """Yield the rows in COPY's text format, for psycopg2. psycopg spells the values."""
    dumper = Transformer()
    for row in rows:
        # Without a connection, psycopg would escape bytes as for a string literal.
        values = [as_text(value) if isinstance(value, bytes) else value for value in row]
        try:
            texts = dumper.dump_sequence(values, [PyFormat.TEXT] * len(row))
        except psycopg.Error as error:  # the caller expects only psycopg2's errors
            raise ValueError(str(error)) from None
        yield b"\t".join(b"\\N" if text is None else _escaped(text) for text in texts) + b"\n"


def _escaped(buffer: Any) -> bytes:
    text = bytes(buffer)
    for character, escape in _COPY_ESCAPES:
        text = text.replace(character, escape)
    return text
