"""Rows into MariaDB, as long INSERT statements."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta, timezone
from functools import partial
from itertools import chain, islice
from typing import Any
from uuid import uuid4

import sqlalchemy as sa

from etlmanage.servers import server_of
from etlmanage.servers.faults import Fault
from etlmanage.servers.inserts import (
    PLACE,
    Constants,
    Field,
    Inserter,
    map_non_null,
    with_constants,
)
from etlmanage.servers.mariadb import types
from etlmanage.servers.mariadb.packets import parts_that_fit
from etlmanage.servers.mariadb.session import Session
from etlmanage.values.rows.feeds import Columns
from etlmanage.values.shortcuts import kinds_in
from etlmanage.values.types import Family

_COLUMN_AND_ROW_IN_ERROR = re.compile(r"[`']([^`']+)[`'] at row (\d+)$")
_SPARE_BYTES = 64
"""Room for the words of an INSERT, its constants and the head of its packet."""


class MariaInserter(Inserter):
    marker = "%s"
    # CREATE INDEX would commit. Only InnoDB takes part in a savepoint.
    make_scratch = ("CREATE TEMPORARY TABLE {name} ENGINE=InnoDB AS {rows}",)
    index_scratch = ("CREATE TEMPORARY TABLE {name} (INDEX ({key})) ENGINE=InnoDB AS {rows}",)
    end_scratch = "DROP TEMPORARY TABLE {name}"

    def __init__(self, connection: sa.Connection, table: sa.TableClause) -> None:
        super().__init__(connection, table)
        limit = connection.exec_driver_sql("SELECT @@max_allowed_packet").scalar_one()
        self._packet_limit = int(limit)
        self._first_row: int | None = None
        """The place in the batch of the first row of the statement that is being sent."""

    def describe(self) -> Iterable[Field]:
        for column in types.columns_of(self.connection, self.table):
            yield Field(
                name=column.name,
                type=types.type_of(self.connection, column),
                native=column,
                is_key=column.is_key,
                is_required=column.is_required,
                is_computed=column.is_computed,
            )

    # InnoDB waits for each locked row that a scan passes, so the scratch table must come first.

    def by_keys(
        self, rows: sa.Select[Any], keys: sa.TableClause, table: sa.TableClause
    ) -> sa.Select[Any]:
        return rows.select_from(keys, table).prefix_with("STRAIGHT_JOIN")

    def delete_by_keys(
        self, keys: sa.TableClause, table: sa.TableClause, same: sa.ColumnElement[bool]
    ) -> None:
        preparer = self.connection.dialect.identifier_preparer
        table_name = preparer.format_table(table)
        self.connection.exec_driver_sql(
            f"DELETE {table_name} FROM {preparer.format_table(keys)} STRAIGHT_JOIN {table_name} "
            f"ON {same.compile(self.connection)}"
        )

    def as_exact_bytes(
        self, name: str, column: sa.ColumnElement[Any]
    ) -> sa.ColumnElement[Any] | None:
        has_collation = bool(self.fields[name].native.charset)
        return sa.func.hex(column) if has_collation else None

    def insert_from(self, names: Iterable[str], rows: sa.Select[Any]) -> sa.CursorResult[Any]:
        with Session(self.connection).storing_as_given():
            return super().insert_from(names, rows)

    def insert(
        self, into: sa.TableClause, fields: Sequence[Field], columns: Columns, constants: Constants
    ) -> None:
        session = Session(self.connection)
        self._first_row = None
        instant_columns = [
            values
            for field, values in zip(fields, columns, strict=True)
            if field.type.family is Family.INSTANT
        ]
        with session.storing_as_given():
            # Where the clocks change, the session's zone has no text for some instants.
            needs_fixed_offset = not session.has_fixed_offset and any(map(any, instant_columns))
            if not needs_fixed_offset:
                self._send(into, fields, columns, constants, offset=session.offset)
                return
            if any(str in kinds_in(values) for values in instant_columns):
                raise ValueError("a TIMESTAMP is given as text that is not in ISO's form")
            names = [field.name for field in fields] + list(constants)
            with self._by_way_of_scratch(into, names) as scratch:
                with session.at_fixed_offset() as offset:
                    self._send(scratch, fields, columns, constants, offset=offset)

    def for_driver(self, field: Field, values: Sequence[Any]) -> Sequence[Any]:
        convert = _CONVERTER_BY_FAMILY.get(field.type.family)
        return map_non_null(convert, values) if convert else values

    def refused_row(self, error: BaseException) -> int | None:
        if len(error.args) < 2 or self._first_row is None:
            return None
        match = _COLUMN_AND_ROW_IN_ERROR.search(str(error.args[1]))
        if not match:
            return None
        column, row_number = match.groups()
        if column not in self.fields:
            return None
        return self._first_row + int(row_number) - 1

    @contextmanager
    def _by_way_of_scratch(
        self, into: sa.TableClause, names: Sequence[str]
    ) -> Iterator[sa.TableClause]:
        """Yield a scratch table, whose rows are inserted into the real table after the block.

        By then the session is back in the zone that defaults and triggers expect. No literal names
        the second pass of a repeated hour, but one TIMESTAMP is copied to another as it is.
        Yields `into` itself if that is a scratch table, or if the user may not create one.
        """
        scratch = sa.table(f"etl_{uuid4().hex}")
        is_scratch_already = into.name != self.table.name
        if is_scratch_already or not self._try_to_create(scratch, names):
            yield into
            return
        try:
            yield scratch
            columns: list[Any] = [sa.column(self.name(name)) for name in names]
            rows = sa.select(*columns).select_from(scratch).order_by(sa.column(PLACE))
            super().insert_from(names, rows)
        finally:
            with suppress(sa.exc.SQLAlchemyError):  # then it ends with the connection
                self.connection.exec_driver_sql(self.end_scratch.format(name=scratch.name))

    def _try_to_create(self, scratch: sa.TableClause, names: Sequence[str]) -> bool:
        """Create a scratch table with these of the table's columns. False without the right to."""
        preparer = self.connection.dialect.identifier_preparer
        columns = ", ".join(f"t.{preparer.quote(self.name(name))}" for name in names)
        try:
            # Through the outer join, none of the columns is NOT NULL.
            self.connection.exec_driver_sql(
                f"CREATE TEMPORARY TABLE {scratch.name} ({PLACE} SERIAL) ENGINE=InnoDB AS "
                f"SELECT {columns} FROM (SELECT 1) n LEFT JOIN {preparer.format_table(self.table)} "
                "t ON FALSE WHERE FALSE"
            )
        except sa.exc.DBAPIError as error:
            fault = server_of(self.connection).fault(error.orig or error)
            if fault in (Fault.NO_RIGHT, Fault.NO_LOGIN):
                return False
            raise
        return True

    def _send(
        self,
        into: sa.TableClause,
        fields: Sequence[Field],
        columns: Columns,
        constants: Constants,
        *,
        offset: timedelta,
    ) -> None:
        """Insert a batch, in as few statements as fit. `offset` is that of the session's zone.

        A driver's `executemany` would cut the rows up its own way.
        """
        columns = self._for_driver_in(timezone(offset), fields, columns)
        names, rows = with_constants(fields, columns, constants)
        unsent_rows = iter(rows)
        head = f"INSERT INTO {self.table_with_columns(into, names)} VALUES "
        row_markers = "(" + ",".join([self.marker] * len(names)) + ")"
        overhead = len(head.encode()) + _SPARE_BYTES
        parts = parts_that_fit(
            self.connection, fields, columns, limit=self._packet_limit, overhead=overhead
        )
        for part in parts:
            self._first_row = part.start
            row_count = part.stop - part.start
            values = tuple(chain.from_iterable(islice(unsent_rows, row_count)))
            self.connection.exec_driver_sql(head + ",".join([row_markers] * row_count), values)
        self._first_row = None

    def _for_driver_in(self, zone: timezone, fields: Sequence[Field], columns: Columns) -> Columns:
        """Return the columns as the driver takes them, with instants spelled in that zone."""
        spell_instant = partial(_text_in_zone, zone)
        converted: list[Sequence[Any]] = []
        for field, values in zip(fields, columns, strict=True):
            if field.type.family is Family.INSTANT:
                converted.append(map_non_null(spell_instant, values))
            else:
                converted.append(self.for_driver(field, values))
        return converted


def _text_in_zone(zone: timezone, value: datetime | str) -> str:
    if isinstance(value, str):
        return value
    return value.astimezone(zone).replace(tzinfo=None).isoformat(" ")


def _duration_text(value: timedelta | str) -> str:
    return value if isinstance(value, str) else types.time_text(value)


# The drivers look a value's encoder up by its exact type, so each must become a plain one.
_CONVERTER_BY_FAMILY: dict[Family, Callable[[Any], Any]] = {
    Family.BITS: lambda digits: int(digits, 2),
    Family.UUID: str,
    Family.JSON: str.__str__,  # a plain str, also from a subclass
    Family.TIMESTAMP: str,
    Family.INTERVAL: _duration_text,
}
