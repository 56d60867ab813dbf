"""Rows into PostgreSQL by COPY: from Python's values, or straight from another PostgreSQL."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg.adapt import PyFormat, Transformer

from etlmanage.errors import DatabaseError
from etlmanage.secrets.masking import mask
from etlmanage.servers.inserts import PLACE, Constants, Field, Inserter, each, with_constants
from etlmanage.servers.postgresql import arrays
from etlmanage.servers.postgresql.reads import PostgresReader
from etlmanage.servers.postgresql.types import FIRST_OWN_OID, Catalog, Native, as_text
from etlmanage.values import documents
from etlmanage.values.exact import Span
from etlmanage.values.rows.feeds import Columns
from etlmanage.values.temporal.moments import clock_text
from etlmanage.values.types import ColumnType, Family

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
_LINE = re.compile(r"^COPY .*?, line (\d+)", re.MULTILINE)
_ESCAPES = ((b"\\", b"\\\\"), (b"\t", b"\\t"), (b"\n", b"\\n"), (b"\r", b"\\r"))
_BUFFER = 2**16


class PostgresInserter(Inserter):
    overriding = "OVERRIDING SYSTEM VALUE"  # as COPY does
    # Emptied and used again, because each table that a transaction makes costs it a lock.
    make_scratch = ("CREATE TEMPORARY TABLE IF NOT EXISTS {name} ON COMMIT DROP AS {rows}",)
    index_scratch = (*make_scratch, "CREATE INDEX IF NOT EXISTS {name}_key ON {name} ({key})")
    end_scratch = "TRUNCATE {name}"

    def __init__(self, connection: sa.Connection, table: sa.TableClause) -> None:
        self._driver: Any = connection.connection.driver_connection
        spelled = connection.dialect.identifier_preparer.format_table(table)
        self._me = {"table": spelled.replace("%%", "%")}
        self._columns = connection.exec_driver_sql(_COLUMNS, self._me).all()
        super().__init__(connection, table)
        self.takes_rows = all(column.takes_copy for column in self._columns)
        # A deferred key is kept by a trigger.
        has_triggers = any(column.has_triggers for column in self._columns)
        self.refuses_known_keys = self.takes_rows and not has_triggers

    def describe(self) -> Iterable[Field]:
        catalog = Catalog(self.db, [column.oid for column in self._columns])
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

    def exactly(self, name: str, column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any] | None:
        folds = any(row.folds for row in self._columns if row.name == name)
        is_folded = folds or self.fields[name].native.name == "citext"
        return sa.cast(column, sa.Text).collate("C") if is_folded else None

    def bound(self, field: Field, values: Sequence[Any]) -> Sequence[Any]:
        if field.native.name == "hstore":
            return each(_hstore_text, values)
        if field.type.family is Family.ARRAY:
            return each(partial(arrays.as_text, spell=_input_text), values)
        return each(_input_text, values) if field.type.family is Family.INTERVAL else values

    def refused_row(self, error: BaseException) -> int | None:
        line = _LINE.search(getattr(getattr(error, "diag", None), "context", None) or "")
        return int(line[1]) - 1 if line else None

    def insert(
        self, into: sa.TableClause, fields: Sequence[Field], columns: Columns, more: Constants
    ) -> None:
        names, rows = with_constants(fields, list(map(self.bound, fields, columns)), more)
        with self._driver.cursor() as cursor:
            if isinstance(cursor, psycopg.Cursor):
                with cursor.copy(self._copy_from(into, names)) as copy:
                    for row in rows:
                        copy.write_row(row)
            else:  # psycopg2 takes only a file
                lines = io.BytesIO(b"".join(_lines(rows)))
                cursor.copy_expert(f"{self._copy_from(into, names)} (ENCODING 'UTF8')", lines)

    def _copy_from(self, into: sa.TableClause, names: Iterable[str]) -> str:
        return f"COPY {self.spelled(into, names).replace('%%', '%')} FROM STDIN"

    def pipe(
        self, source: sa.Connection, query: sa.Select[Any]
    ) -> tuple[Sequence[str], Callable[..., int | None]] | None:
        ends = [source.connection.driver_connection, self._driver]
        if not all(isinstance(one, psycopg.Connection) for one in ends):
            return None
        if len({one.info.encoding for one in ends}) > 1:  # type: ignore[union-attr]
            return None
        with _reading():
            reader = PostgresReader(source, query, None)
        return reader.names, partial(self._pipe, reader)

    def _pipe(
        self,
        reader: PostgresReader,
        into: sa.TableClause,
        fields: dict[int, Field],
        more: Constants,
    ) -> int | None:
        """In the binary format, which no setting of either session changes."""
        columns = []
        for place, field in fields.items():
            column = _as_piped(f"c{place}", reader.natives[place], reader.types[place], field)
            if column is None:
                return None
            columns.append(column)
        for name, value in more.items():
            if name == PLACE:
                columns.append(f"({value} - 1 + row_number() OVER ())::bigint")
            else:
                columns.append(f"({value})::{self.fields[name].native.sql}")
        aliases = ", ".join(f"c{place}" for place in range(len(reader.names)))
        select = f"SELECT {', '.join(columns)} FROM ({reader.sql}) q ({aliases})"
        source = reader.connection.connection.driver_connection
        copy_from = self._copy_from(into, [*(one.name for one in fields.values()), *more])
        copy_to = f"COPY ({select}) TO STDOUT (FORMAT binary)"
        total = 0  # the target's own count lacks the rows that a trigger has put elsewhere
        with (
            self._driver.cursor() as cursor,
            cursor.copy(f"{copy_from} (FORMAT binary)") as target,
            closing(_blocks(source, copy_to, reader.parameters)) as blocks,
        ):
            for block, rows in blocks:
                target.write(block)
                total += rows
        return total


def _as_piped(column: str, native: Native, kind: ColumnType, to: Field) -> str | None:
    """SQL for a source's column in the field's binary form. None if a value might change."""
    if kind.family is Family.UUID and to.type.family is Family.TEXT:
        return f"{column}::text"
    if kind.family is to.type.family is Family.TEXT and not (kind.is_padded or to.type.is_padded):
        if to.type.length is None or to.type.covers(kind):
            return f"{column}::text"
        if to.type.counts_bytes:
            return None
        # The target would cut off spaces. With one more letter, it refuses the value.
        text = f"{column}::text"
        return f"CASE WHEN length({text}) > {to.type.length} THEN {text} || '.' ELSE {text} END"
    is_same = native.oid == to.native.oid < FIRST_OWN_OID
    is_widened = kind.family is Family.INTEGER or (native.name, to.native.name) == ("jsonb", "json")
    if (is_same or is_widened) and to.type.covers(kind):
        return f"{column}::{to.native.sql}"
    is_any_numeric = to.type.family is Family.DECIMAL and (to.type.scale or 0) >= 0
    return f"{column}::numeric" if kind.family is Family.INTEGER and is_any_numeric else None


def _hstore_text(text: str) -> str:
    """A dict has become JSON by now."""
    if not (text.startswith("{") and documents.is_document(text)):
        return text

    def quoted(part: Any) -> str:
        whole = part if isinstance(part, str) else documents.dump(part)
        return "NULL" if part is None else arrays.quoted(whole)

    return ", ".join(f"{quoted(key)}=>{quoted(item)}" for key, item in documents.load(text).items())


def _input_text(value: Any) -> str:
    """With a sign on each part of an interval, every IntervalStyle reads it alike."""
    if not isinstance(value, timedelta):
        return as_text(value)
    months, days, microseconds = Span.of(value)
    sign = "-" if microseconds < 0 else "+"
    return f"{months:+} mons {days:+} days {sign}{clock_text(abs(microseconds))}"


def _blocks(
    source: Any, copy_to: str, parameters: Any
) -> Generator[tuple[bytearray, int], None, None]:
    """The server sends each row apart. The last block comes with the number of all rows."""
    block = bytearray()
    with _reading(), source.cursor() as cursor, cursor.copy(copy_to, parameters) as rows:
        # Past psycopg while rows are at hand, since that would take most of the time.
        at_hand, size = source.pgconn.get_copy_data, 0
        while size >= 0 and (row := rows.read()):
            size = 1
            while size > 0:  # which ends with the driver's buffer
                block += row
                size, row = at_hand(1)
            if len(block) > _BUFFER:
                yield block, 0
                block = bytearray()
        total = cursor.rowcount  # if psycopg has seen the end
        for result in list(iter(source.pgconn.get_result, None)):
            if result.status != psycopg.pq.ExecStatus.COMMAND_OK:
                raise psycopg.errors.error_from_result(result, source.info.encoding)
            total = result.command_tuples
    yield block, total


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (psycopg.Error, sa.exc.DBAPIError) as error:
        why = mask(str(getattr(error, "orig", error)).splitlines()[0])
        raise DatabaseError(
            f"Cannot read the source: {why}. Mend what that message names, then run again."
        ) from None


def _lines(rows: Iterable[Sequence[Any]]) -> Iterator[bytes]:
    def escaped(value: Any) -> bytes:
        text = bytes(value)
        for plain, escape in _ESCAPES:
            text = text.replace(plain, escape)
        return text

    dumper = Transformer()
    for row in rows:
        # Without a connection, psycopg would escape bytes as for a string literal.
        given = [as_text(value) if isinstance(value, bytes) else value for value in row]
        try:
            values = dumper.dump_sequence(given, [PyFormat.TEXT] * len(row))
        except psycopg.Error as error:  # which is none of this connection's driver
            raise ValueError(str(error)) from None
        yield b"\t".join(b"\\N" if one is None else escaped(one) for one in values) + b"\n"
