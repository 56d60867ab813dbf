"""Rows into PostgreSQL by COPY: from Python's values, or straight from another PostgreSQL."""

from __future__ import annotations

import io
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

import psycopg
import sqlalchemy as sa
from psycopg.adapt import PyFormat, Transformer

from etlmanage.errors import DatabaseError
from etlmanage.feeds import Columns
from etlmanage.masking import mask
from etlmanage.servers.inserts import (
    PLACE,
    BadValue,
    Constants,
    Field,
    Holds,
    Inserter,
    kinds_in,
    with_constants,
)

# COPY ignores rules, and refuses views and row security.
_COLUMNS = """
    SELECT a.attname, t.typname, t.oid::bigint, format_type(t.oid, -1), t.typcategory,
           a.attgenerated <> '', a.attidentity = 'a',
           a.attcollation IN (SELECT oid FROM pg_collation WHERE NOT collisdeterministic),
           c.relhastriggers,
           c.relkind IN ('r', 'p', 'f') AND NOT c.relhasrules AND NOT row_security_active(c.oid)
    FROM pg_attribute a JOIN pg_class c ON c.oid = a.attrelid
    JOIN pg_type declared ON declared.oid = a.atttypid
    JOIN pg_type t ON t.oid = coalesce(nullif(declared.typbasetype, 0), declared.oid)
    WHERE a.attrelid = to_regclass(%(table)s) AND a.attnum > 0 AND NOT a.attisdropped
    ORDER BY a.attnum
"""
_WHOLE = ("int2", "int4", "int8")
_NUMBERS = (*_WHOLE, "numeric", "float4", "float8")
_TEXTS = ("text", "varchar")
_HOLDS = {**dict.fromkeys(_WHOLE, Holds.INTEGERS), "json": Holds.JSON, "jsonb": Holds.JSON}
# The columns that read a value's text as they would take the value. Elsewhere the server casts it.
_READ_ALIKE: dict[type, tuple[str, ...]] = {
    int: (*_NUMBERS, *_TEXTS, "bool"),
    float: ("float4", "float8"),
    Decimal: (*_NUMBERS, *_TEXTS),
    bool: ("bool",),
    datetime: ("timestamp", "timestamptz"),
    date: ("date", "timestamp", "timestamptz"),
    time: ("time", "timetz"),
    timedelta: ("interval",),
    bytes: ("bytea",),
    UUID: ("uuid", *_TEXTS),
}
# By the oid of a source's type, those that hold each of its values exactly.
_WIDER = {21: ("int4", "int8", "numeric"), 23: ("int8", "numeric"), 20: ("numeric",)}
_WIDER |= {114: ("jsonb",), 3802: ("json",), 1082: ("timestamp",)}
_TEXT_OIDS = (25, 1043, 2950)  # with uuid
_FIRST_OWN_OID = 10_000
"""From here on, the same number may mean different types in two databases."""
_ESCAPES = ((b"\\", b"\\\\"), (b"\t", b"\\t"), (b"\n", b"\\n"), (b"\r", b"\\r"))
_BUFFER = 2**16


class _Type(NamedTuple):
    name: str
    oid: int
    sql: str
    is_text: bool
    """Whether its binary form is its text."""


class PostgresInserter(Inserter):
    native = Inserter.native | {UUID}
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
        self.takes_rows = all(one[-1] for one in self._columns)
        # A deferred key is kept by a trigger.
        self.refuses_known_keys = self.takes_rows and not any(one[-2] for one in self._columns)

    def describe(self) -> Iterable[Field]:
        for name, kind, oid, sql, category, is_computed, is_fixed, *_ in self._columns:
            holds = Holds.COLLECTIONS if category == "A" else _HOLDS.get(kind, Holds.OTHER)
            yield Field(
                name=name,
                holds=holds,
                type=_Type(kind, oid, sql, category == "E" or kind in (*_TEXTS, "citext")),
                is_computed=is_computed,
                is_fixed=is_fixed,
            )

    def exactly(self, name: str, column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any] | None:
        folding = [row[0] for row in self._columns if row[1] == "citext" or row[7]]
        return sa.cast(column, sa.Text).collate("C") if name in folding else None

    def convert(self, field: Field, values: Sequence[Any]) -> Sequence[Any]:
        kinds = kinds_in(values)
        if field.holds is Holds.JSON or self.foreign(field, kinds):
            kinds = kinds_in(values := super().convert(field, values))
        name = field.type.name
        for kind in kinds.intersection(_READ_ALIKE):
            if name not in _READ_ALIKE[kind] or name == "timestamp":
                values = self._cast_by_server(field, values, kind)
        return values

    def _cast_by_server(self, field: Field, values: Sequence[Any], kind: type) -> Sequence[Any]:
        values = list(values)
        cast = f"SELECT CAST(v AS {field.type.sql.replace('%', '%%')})::text FROM unnest(%(all)s) v"
        for is_aware in (True, False):
            if is_aware or field.type.name not in _READ_ALIKE[kind]:
                places = [
                    place
                    for place, one in enumerate(values)
                    if type(one) is kind and is_aware == bool(getattr(one, "tzinfo", None))
                ]
                try:
                    given = {"all": [values[place] for place in places]}
                    texts: Any = self.db.exec_driver_sql(cast, given).scalars() if places else []
                except (sa.exc.DataError, sa.exc.ProgrammingError) as error:
                    raise BadValue(field, str(error.orig).splitlines()[0]) from None
                for place, text in zip(places, texts, strict=True):
                    values[place] = text
        return values

    def insert(
        self, into: sa.TableClause, fields: Sequence[Field], columns: Columns, more: Constants
    ) -> None:
        names, rows = with_constants(fields, columns, more)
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
        # Asked for no rows, to learn its types and how SQLAlchemy spells it and its parameters.
        is_wanted = sa.bindparam("etl_wanted", False, sa.Boolean)
        whole = sa.select(sa.text("*")).select_from(query.subquery()).where(is_wanted)
        with _reading(), source.execute(whole) as result:
            sent: Any = result.context
            described: list[Any] = [(one[0], one[1]) for one in result.cursor.description]
        given = {**sent.parameters[0], "etl_wanted": True}
        oids = [oid for _, oid in described]
        return [name for name, _ in described], partial(
            self._pipe, ends[0], sent.statement, given, oids
        )

    def _pipe(
        self,
        source: Any,
        statement: str,
        parameters: dict[str, Any],
        oids: Sequence[int],
        into: sa.TableClause,
        fields: dict[int, Field],
        more: Constants,
    ) -> int | None:
        """In the binary format, which no setting of either session changes."""
        columns = []
        for place, field in fields.items():
            oid, kind = oids[place], field.type
            if kind.is_text and (oid in _TEXT_OIDS or oid >= _FIRST_OWN_OID):
                columns.append(f"c{place}::text")
            elif oid == kind.oid < _FIRST_OWN_OID or kind.name in _WIDER.get(oid, ()):
                columns.append(f"c{place}::{kind.sql}")
            else:
                return None
        for name, value in more.items():
            rises = " - 1 + row_number() OVER ()" * (name == PLACE)
            kind = "bigint" if name == PLACE else self.fields[name].type.sql
            columns.append(f"({value}{rises})::{kind}")
        aliases = ", ".join(f"c{place}" for place in range(len(oids)))
        select = f"SELECT {', '.join(columns)} FROM ({statement}) q ({aliases})"
        copy_from = self._copy_from(into, [*(one.name for one in fields.values()), *more])
        copy_to = f"COPY ({select}) TO STDOUT (FORMAT binary)"
        total = 0  # the target's own count lacks the rows that a trigger has put elsewhere
        with (
            self._driver.cursor() as cursor,
            cursor.copy(f"{copy_from} (FORMAT binary)") as target,
            closing(_blocks(source, copy_to, parameters)) as blocks,
        ):
            for block, rows in blocks:
                target.write(block)
                total += rows
        return total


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
        values = dumper.dump_sequence(row, [PyFormat.TEXT] * len(row))
        yield b"\t".join(b"\\N" if one is None else escaped(one) for one in values) + b"\n"
