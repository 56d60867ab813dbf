"""One of the job's tables, as `write()` fills it."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import sqlalchemy as sa

from etlmanage.db import Database, Fault
from etlmanage.errors import EtlManageError, RowsRefused, UsageError
from etlmanage.model.frozen import frozen
from etlmanage.secrets.masking import mask
from etlmanage.servers.inserts import Constants, Field, RowTooLarge
from etlmanage.targets.sql import tables
from etlmanage.targets.sql.declared_columns import (
    as_declared,
    names_with_own_types,
    special_columns,
)
from etlmanage.targets.sql.new_columns import statement_to_add, type_for
from etlmanage.targets.sql.transactions import Load
from etlmanage.targets.table_names import TableName
from etlmanage.values.fitting import Fitter
from etlmanage.values.rows.feeds import Batch, Feed
from etlmanage.values.rules import Zone
from etlmanage.values.types import NO_SOURCE_COLUMNS, ColumnType, Family, SourceColumns

_ID = "increment_id"
MEND_ROWS = "Mend the rows or the table."
_NAMES_DATA = re.compile(r"for column|Field '|CONSTRAINT ")
"""MariaDB calls some faults of a value operational. Their messages have these words."""


class NoSuchTable(UsageError):
    """The target lacks the table that rows are for."""


@frozen
class Part:
    """Some of a feed's rows, ready to be sent."""

    columns: list[str]
    """As the table spells them."""
    send: Callable[[sa.TableClause, Constants], int | None]
    """Sends them to the table, or to a scratch table like it, with these further columns.

    Returns their number, or None if they must come another way.
    """


@frozen
class _MatchedBatch:
    """A batch of rows whose columns have been matched to the table's."""

    batch: Batch
    fields: dict[int, Field]
    """The columns to write, by their place in the batch."""
    fitter: Fitter

    def require_values_fit(self) -> None:
        """Once the server has refused the rows, raise RowsRefused for a value that does not fit."""
        for place, field in self.fields.items():
            self.fitter.fit(self.batch, place, field.name, field.type, check_every_value=True)

    def row_with_null(self, reason: str) -> int | None:
        """Find the first row with NULL in the NOT NULL column that the server's reason names."""
        for place, field in self.fields.items():
            whole_name = rf"\b{re.escape(field.name)}\b"
            if field.is_required and re.search(whole_name, reason, re.IGNORECASE):
                values = self.batch.columns[place]
                return next((row for row, value in enumerate(values) if value is None), None)
        return None


class Destination:
    """A table that rows are sent to. Making one reads its columns, so `of` reuses it if it can."""

    def __init__(self, load: Load, name: TableName) -> None:
        self.load = load
        with load.unguarded() as connection:
            spelled = tables.find(connection, name)
            if spelled is None:
                raise NoSuchTable(
                    f"The table {name} is not in {load.database}. Create it, with a BIGINT column "
                    f"{_ID}, or correct the name."
                )
            self.name = spelled
            without_columns = sa.table(spelled.name, schema=spelled.schema)
            self.inserter = load.database.server.target.inserter(connection, without_columns)
        self.table = self.table_like(spelled.name, schema=spelled.schema)
        try:
            self.id_name = self.field(_ID).name
            """`increment_id`, as the table spells it."""
        except RowsRefused:
            raise UsageError(
                f"{spelled} has no column {_ID}, which says where each row came from. Run: "
                + statement_to_add(load.connection, spelled, _ID, "BIGINT")
            ) from None

    @classmethod
    def of(cls, load: Load, name: TableName) -> Destination:
        known: dict[object, Destination] = load.connection.destinations
        if name not in known:
            known[name] = cls(load, name)
        return known[name]

    # The table's columns.

    @property
    def holder(self) -> sa.ColumnElement[Any]:
        """The column that says which increment holds a row."""
        return self.table.c[self.id_name]

    def table_like(
        self, name: str, *, schema: str | None = None, more_columns: Sequence[str] = ()
    ) -> sa.TableClause:
        """Make a table for statements, with this table's columns and these further ones."""
        names = map(self.inserter.name, (*self.inserter.fields, *more_columns))
        return sa.table(name, *map(sa.column, names), schema=schema)

    def field(self, name: str, source: SourceColumns = NO_SOURCE_COLUMNS) -> Field:
        """Find the column of that name, in upper or lower case. Raises RowsRefused."""
        spellings = self._spellings(name)
        if len(spellings) != 1:
            kind = source.types.get(name)
            raise self.lacks({name: kind if kind and kind.family is not Family.OTHER else None})
        return self.inserter.fields[spellings[0]]

    def has(self, name: str) -> bool:
        return len(self._spellings(name)) == 1

    def _spellings(self, name: str) -> list[str]:
        fields = self.inserter.fields
        if name in fields:
            return [name]
        return [column for column in fields if column.lower() == name.lower()]

    def lacks(
        self, columns: Mapping[str, ColumnType | None], source_server: str | None = None
    ) -> RowsRefused:
        """Make the error for rows with these further columns, each with its type if known."""
        name = next(iter(columns))
        similar = self._spellings(name) or difflib.get_close_matches(name, self.inserter.fields, 1)
        hint = f" Did you mean {' or '.join(map(repr, similar))}?" if similar else ""
        connection = self.load.connection
        statements = []
        for column, kind in columns.items():
            sql = type_for(connection, self.name, kind, source_server)
            statements.append(statement_to_add(connection, self.name, column, sql))
        return RowsRefused(
            f"{self.name} has no column {name!r}.{hint} Leave it out of the rows, or add it with "
            f"the type that its values need: {'; '.join(statements)}"
        )

    def unique_key(self, columns: Sequence[str]) -> list[str]:
        """Return a key's columns as the table spells them. Raises unless it has a unique index."""
        key = [self.field(column).name for column in columns]
        if self._indexes is None:
            return key
        unique = [set(indexed) for indexed, is_unique in self._indexes if is_unique]
        if set(key) not in unique:
            raise UsageError(
                f"keys= says that {', '.join(key)} is unique in {self.name}, and no index sees to "
                f"that. Run: CREATE UNIQUE INDEX {self.name.name}_key ON {self.name} "
                f"({', '.join(key)})"
            )
        return key

    @cached_property
    def _indexes(self) -> list[tuple[list[str], bool]] | None:
        """Each index's columns, and whether it is unique. None where a scan does as well."""
        with self.load.unguarded() as connection:
            return self.load.database.server.indexes(connection, self.table)

    def _match_columns(
        self,
        names: Sequence[str],
        only: Sequence[str] | None,
        source: SourceColumns = NO_SOURCE_COLUMNS,
    ) -> dict[int, Field]:
        """Find the table's column for each of `names` that is to be written, by its place there.

        The table fills its computed columns, and `write` the id.
        """
        if only and len(names) == len(only):
            names = _named_as_key(names, only)
        wanted = {name.lower() for name in only or ()}
        fields = {}
        for place, name in enumerate(names):
            if only and name.lower() not in wanted:
                continue
            field = self.field(name, source)
            if field.name != self.id_name and not field.is_computed:
                fields[place] = field

        matched = _names_of(fields)
        for name in matched:
            if matched.count(name) > 1:
                raise RowsRefused(f"The rows for {self.name} have {name!r} twice. Leave one out.")
        for name in only or ():
            if name not in matched:
                raise RowsRefused(f"The keys for {self.name} lack its column {name!r}. Add it.")
        if not fields:
            raise RowsRefused(f"The rows for {self.name} have no column to write. Add one.")
        return fields

    # From a feed to parts that can be sent.

    def parts(
        self,
        feed: Feed,
        declared: sa.Table | None = None,
        only: Sequence[str] | None = None,
        *,
        any_order: bool = False,
    ) -> Iterator[Part]:
        """Cut the feed into parts, of which each must be sent before the next is asked for.

        With `only`, they have no other columns than those of that key. It runs the script's code.
        """
        if only:
            only = [str(name) for name in only]  # `lower()` leaves a quoted name as it is
        if piped := self.piped(feed, declared, only, any_order=any_order):
            rows_piped: int | None = None

            def send(into: sa.TableClause, constants: Constants) -> int | None:
                nonlocal rows_piped
                try:
                    rows_piped = piped.send(into, constants)
                except RowsRefused as refusal:
                    if self.load.database.fault(refusal.__cause__ or refusal) is Fault.OTHER:
                        # Read the rows into Python after all, to say which value it was.
                        for matched in self._matched_batches(feed, declared, only):
                            matched.require_values_fit()
                    raise
                return rows_piped

            yield Part(columns=piped.columns, send=send)
            if rows_piped is not None:
                feed.fetched(rows_piped)
                return
        for matched in self._matched_batches(feed, declared, only):
            yield Part(columns=_names_of(matched.fields), send=partial(self._send_batch, matched))

    def piped(
        self,
        feed: Feed,
        declared: sa.Table | None,
        only: Sequence[str] | None = None,
        *,
        any_order: bool = False,
    ) -> Part | None:
        """Return all the rows as one part that bypasses Python, or None if that cannot be done."""
        if special_columns(declared, only):
            return None
        pipe = feed.pipe(self.inserter.pipe, any_order=any_order)
        if pipe is None:
            return None
        fields = self._match_columns(pipe.names, only)

        def send(into: sa.TableClause, constants: Constants) -> int | None:
            with self.refusing(into):
                return pipe.send(into, fields, constants)

        return Part(columns=_names_of(fields), send=send)

    def _matched_batches(
        self, feed: Feed, declared: sa.Table | None, only: Sequence[str] | None
    ) -> Iterator[_MatchedBatch]:
        primary_key = [field.name for field in self.inserter.fields.values() if field.is_key]
        fitter = Fitter(self.name, feed.rules, primary_key, self._session_zone)
        special = special_columns(declared, only)
        feed.as_given = names_with_own_types(special)
        for batch in feed.batches():
            if only and len(batch.names) == len(only):
                batch.names = tuple(_named_as_key(batch.names, only))
            if special:
                batch = as_declared(self.load, fitter, batch, special)
            fields = self._match_columns(batch.names, only, batch.source_columns)
            yield _MatchedBatch(batch=batch, fields=fields, fitter=fitter)
            fitter.rows_before += len(batch)

    def _session_zone(self) -> Zone | None:
        with self.load.unguarded() as connection:
            return self.load.database.server.session_zone(connection, "the target's session")

    # Sending, and what the server refuses.

    def _send_batch(
        self, matched: _MatchedBatch, into: sa.TableClause, constants: Constants
    ) -> int:
        batch = matched.batch
        fitter = matched.fitter
        columns = [self._fitted_column(matched, place) for place in matched.fields]
        try:
            with self.refusing(into):
                self.inserter.insert(into, list(matched.fields.values()), columns, constants)
        except RowTooLarge as large:
            raise fitter.refusal(
                batch, large.row, large.field.name, str(large), large.move
            ) from None
        except RowsRefused as refusal:
            error = refusal.__cause__ or refusal
            driver_error = _driver_error(error)
            if self.load.database.server.broken_constraint(driver_error) is None:
                matched.require_values_fit()
            reason = self._reason(driver_error, into)
            row = self.inserter.refused_row(driver_error)
            if row is None and "null" in reason.lower():
                row = matched.row_with_null(reason)
            if row is None:
                raise
            move = fitter.move_for(_refused_column(driver_error), MEND_ROWS)
            raise fitter.refusal(batch, row, "", reason, move) from error
        return len(batch)

    def _fitted_column(self, matched: _MatchedBatch, place: int) -> Any:
        batch = matched.batch
        field = matched.fields[place]
        if batch.arrow is not None and self.inserter.takes_arrow(field, batch.arrow.column(place)):
            return batch.arrow.column(place)
        return matched.fitter.fit(batch, place, field.name, field.type)

    @contextmanager
    def refusing(self, into: sa.TableClause) -> Iterator[sa.Connection]:
        """Give the connection for statements that write. A fault of the rows is RowsRefused."""
        with self.load.unguarded() as connection:
            try:
                yield connection
            except EtlManageError:
                raise
            except Exception as error:
                if not self._is_fault_of_rows(error):
                    raise
                reason = self._reason(_driver_error(error), into)
                raise RowsRefused(
                    f"{self.name} cannot take these rows ({reason}). {MEND_ROWS}"
                ) from error

    def _is_fault_of_rows(self, error: Exception) -> bool:
        """Whether the rows are to blame for the error, as they are not for a timeout."""
        database = self.load.database
        cause = _driver_error(error)
        is_bad_value = isinstance(cause, (ValueError, TypeError, OverflowError))
        if not is_bad_value and not database.is_from_driver(cause):
            return False
        if _is_operational(cause) and not _NAMES_DATA.search(Database.reason(cause)):
            return False
        return database.fault(error) in (Fault.CONSTRAINT, Fault.OTHER)

    def _reason(self, error: BaseException, into: sa.TableClause) -> str:
        """Say why the server has refused rows, in terms of the table and not of a scratch table."""
        column = _refused_column(error)
        reason = Database.reason(error).replace(into.name, self.name.name)
        return mask(f"column {column}: {reason}" if column else reason)


def _refused_column(error: BaseException) -> str:
    """PostgreSQL names the column only in the context of a COPY. Empty if it is not known."""
    context = getattr(getattr(error, "diag", None), "context", None) or ""
    return context.partition(", column ")[2].partition(': "')[0].strip()


def _names_of(fields: dict[int, Field]) -> list[str]:
    return [field.name for field in fields.values()]


def _named_as_key(names: Sequence[str], key: Sequence[str]) -> Sequence[str]:
    """Give the columns the key's names if they have none of them: the source may use others."""
    in_common = {name.lower() for name in names} & {name.lower() for name in key}
    return names if in_common else key


def _driver_error(error: BaseException) -> BaseException:
    """Unwrap the driver's error, if SQLAlchemy has wrapped it."""
    return getattr(error, "orig", None) or error


def _is_operational(error: BaseException) -> bool:
    class_names = {kind.__name__ for kind in type(error).__mro__}
    return bool(class_names & {"OperationalError", "InternalError", "InterruptException"})
