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
from etlmanage.servers.base import Fault
from etlmanage.servers.inserts import PLACE, Constants, Field, Inserter, each, with_constants
from etlmanage.servers.mariadb import types
from etlmanage.servers.mariadb.packets import parts_that_fit
from etlmanage.servers.mariadb.session import Session
from etlmanage.values.rows.feeds import Columns
from etlmanage.values.shortcuts import kinds_in
from etlmanage.values.types import Family

_AT_ROW = re.compile(r"[`']([^`']+)[`'] at row (\d+)$")
_OTHER_BYTES = 64
"""For the words of an INSERT, its constants and the head of its packet."""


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
        """Of the statement that is being sent, its place in the batch."""

    def describe(self) -> Iterable[Field]:
        for column in types.columns_of(self.db, self.table):
            yield Field(
                name=column.name,
                type=types.type_of(self.db, column),
                native=column,
                is_key=bool(column.is_key),
                is_required=bool(column.is_required),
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
        name = self.db.dialect.identifier_preparer.format_table
        self.db.exec_driver_sql(
            f"DELETE {name(table)} FROM {name(keys)} STRAIGHT_JOIN {name(table)} "
            f"ON {same.compile(self.db)}"
        )

    def exactly(self, name: str, column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any] | None:
        return sa.func.hex(column) if self.fields[name].native.charset else None

    def insert_from(self, names: Iterable[str], rows: sa.Select[Any]) -> sa.CursorResult[Any]:
        with Session(self.db).storing_as_given():
            return super().insert_from(names, rows)

    def insert(
        self, into: sa.TableClause, fields: Sequence[Field], columns: Columns, more: Constants
    ) -> None:
        session, self._first_row = Session(self.db), None
        pairs = zip(fields, columns, strict=True)
        instants = [values for field, values in pairs if field.type.family is Family.INSTANT]
        with session.storing_as_given():
            if session.has_fixed_offset or not any(map(any, instants)):
                self._send(into, fields, columns, more, session.offset)
                return
            if any(str in kinds_in(values) for values in instants):
                raise ValueError("a TIMESTAMP is given as text that is not in ISO's form")
            with self._by_way_of_scratch(into, [*(field.name for field in fields), *more]) as first:
                with session.at_fixed_offset() as offset:
                    self._send(first, fields, columns, more, offset)

    def bound(self, field: Field, values: Sequence[Any]) -> Sequence[Any]:
        """The drivers look a value's converter up by its exact type."""
        change = _BOUND.get(field.type.family)
        return each(change, values) if change else values

    def refused_row(self, error: BaseException) -> int | None:
        found = _AT_ROW.search(str(error.args[1])) if len(error.args) > 1 else None
        if not found or found[1] not in self.fields or self._first_row is None:
            return None
        return self._first_row + int(found[2]) - 1

    @contextmanager
    def _by_way_of_scratch(
        self, into: sa.TableClause, names: Sequence[str]
    ) -> Iterator[sa.TableClause]:
        """A table for rows that then move on, in the zone that defaults and triggers expect.

        No literal names the second pass of a repeated hour, but one TIMESTAMP is copied to another
        as it is. Yields `into` if that is a scratch table, or the user may not create one.
        """
        scratch = sa.table(f"etl_{uuid4().hex}")
        if into.name != self.table.name or not self._made(scratch, names):
            yield into
            return
        try:
            yield scratch
            columns: list[Any] = [sa.column(self.name(name)) for name in names]
            rows = sa.select(*columns).select_from(scratch).order_by(sa.column(PLACE))
            super().insert_from(names, rows)
        finally:
            with suppress(sa.exc.SQLAlchemyError):  # then it ends with the connection
                self.db.exec_driver_sql(self.end_scratch.format(name=scratch.name))

    def _made(self, scratch: sa.TableClause, names: Sequence[str]) -> bool:
        """Create it with these columns, of which none is NOT NULL. False without the right to."""
        preparer = self.db.dialect.identifier_preparer
        columns = ", ".join(f"t.{preparer.quote(self.name(name))}" for name in names)
        try:
            self.db.exec_driver_sql(
                f"CREATE TEMPORARY TABLE {scratch.name} ({PLACE} SERIAL) ENGINE=InnoDB AS "
                f"SELECT {columns} FROM (SELECT 1) n LEFT JOIN {preparer.format_table(self.table)} "
                "t ON FALSE WHERE FALSE"
            )
        except sa.exc.DBAPIError as error:
            if server_of(self.db).fault(error.orig or error) not in (
                Fault.NO_RIGHT,
                Fault.NO_LOGIN,
            ):
                raise
            return False
        return True

    def _send(
        self,
        into: sa.TableClause,
        fields: Sequence[Field],
        columns: Columns,
        more: Constants,
        offset: timedelta,
    ) -> None:
        """`offset` is the session's. A driver's `executemany` would cut the rows up its own way."""
        show = partial(_shown_at, timezone(offset))
        columns = [
            each(show, values) if field.type.family is Family.INSTANT else self.bound(field, values)
            for field, values in zip(fields, columns, strict=True)
        ]
        names, rows = with_constants(fields, columns, more)
        head = f"INSERT INTO {self.spelled(into, names)} VALUES "
        markers, rest = f"({','.join([self.marker] * len(names))})", iter(rows)
        overhead = len(head.encode()) + _OTHER_BYTES
        for part in parts_that_fit(self.db, fields, columns, self._packet_limit, overhead):
            count, self._first_row = part.stop - part.start, part.start
            values = tuple(chain.from_iterable(islice(rest, count)))
            self.db.exec_driver_sql(head + ",".join([markers] * count), values)
        self._first_row = None


def _shown_at(zone: timezone, value: datetime | str) -> str:
    if isinstance(value, str):
        return value
    return value.astimezone(zone).replace(tzinfo=None).isoformat(" ")


def _duration(value: timedelta | str) -> str:
    return value if isinstance(value, str) else types.time_text(value)


_BOUND: dict[Family, Callable[[Any], Any]] = {
    Family.BITS: lambda digits: int(digits, 2),
    Family.UUID: str,
    Family.JSON: str.__str__,
    Family.TIMESTAMP: str,
    Family.INTERVAL: _duration,
}
