"""One of the job's tables, as `write()` fills it."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import sqlalchemy as sa

from etlmanage.db import Database, Fault
from etlmanage.errors import DatabaseError, EtlManageError, RowsRefused, UsageError
from etlmanage.model.encoding import digest
from etlmanage.secrets.masking import mask
from etlmanage.servers.inserts import Constants, Field, RowTooLarge
from etlmanage.targets.base import TableName
from etlmanage.targets.sql import tables
from etlmanage.targets.sql.declared import as_declared, names_with_own_types, own_columns
from etlmanage.targets.sql.load import Load
from etlmanage.values.fitting import Fitter
from etlmanage.values.rows.feeds import Batch, Feed
from etlmanage.values.rules import Zone

ID = "increment_id"
_MEND = "Mend the rows or the table."
_NAMES_DATA = re.compile(r"for column|Field '|CONSTRAINT ")
"""MariaDB calls some faults of a value operational."""

Send = Callable[[sa.TableClause, Constants], int | None]
"""Sends a part of the rows there. Returns their number, or None if they must come another way."""


class Destination:
    def __init__(self, load: Load, name: TableName) -> None:
        self.load = load
        with load.own() as connection:
            if (found := tables.spelled(connection, name)) is None:
                raise UsageError(
                    f"The table {name} is not in {load.database}. Create it, with a BIGINT column "
                    f"{ID}, or correct the name."
                )
            self.name = found
            bare = sa.table(found.name, schema=found.schema)
            self.inserter = load.database.server.target.inserter(connection, bare)
        self.table = self.like(found.name, found.schema)
        try:
            self.id = self.field(ID).name
        except RowsRefused:
            raise UsageError(
                f"{found} has no column {ID}, which says where each row came from. Run: ALTER "
                f"TABLE {found} ADD COLUMN {ID} BIGINT"
            ) from None

    @classmethod
    def of(cls, load: Load, name: TableName) -> Destination:
        known = load.connection.described
        return known.get(name) or known.setdefault(name, cls(load, name))  # type: ignore[no-any-return]

    def like(self, name: str, schema: str | None = None, *more: str) -> sa.TableClause:
        names = map(self.inserter.name, (*self.inserter.fields, *more))
        return sa.table(name, *map(sa.column, names), schema=schema)

    def field(self, given: str) -> Field:
        fields = self.inserter.fields
        alike = [given] if given in fields else [n for n in fields if n.lower() == given.lower()]
        if len(alike) == 1:
            return fields[alike[0]]
        close = alike or difflib.get_close_matches(given, fields, 1)
        hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
        column = self.load.database.engine.dialect.identifier_preparer.quote(given)
        raise RowsRefused(
            f"{self.name} has no column {given!r}.{hint} Leave it out of the rows, or add it with "
            f"the type that its values need: ALTER TABLE {self.name} ADD COLUMN {column} <type>"
        )

    @cached_property
    def indexes(self) -> list[tuple[list[str], bool]] | None:
        with self.load.own() as connection:
            return self.load.database.server.indexes(connection, self.table)

    def key(self, given: Sequence[str]) -> list[str]:
        """Its columns as the table spells them."""
        key = [self.field(one).name for one in given]
        unique = [set(names) for names, is_unique in self.indexes or () if is_unique]
        if self.indexes is not None and set(key) not in unique:
            raise UsageError(
                f"keys= says that {', '.join(key)} is unique in {self.name}, and no index sees to "
                f"that. Run: CREATE UNIQUE INDEX {self.name.name}_key ON {self.name} "
                f"({', '.join(key)})"
            )
        return key

    def parts(
        self,
        feed: Feed,
        declared: sa.Table | None = None,
        only: Sequence[str] | None = None,
        *,
        any_order: bool = False,
    ) -> Iterator[tuple[list[str], Send]]:
        """The columns of each part of the rows, and how to send it. It runs the script's code."""
        if piped := self.piped(feed, declared, only, any_order=any_order):
            sent: list[int | None] = []

            def send(into: sa.TableClause, more: Constants) -> int | None:
                try:
                    sent.append(piped[1](into, more))
                except RowsRefused as refusal:
                    if self.load.database.fault(refusal.__cause__ or refusal) is Fault.OTHER:
                        for fitter, fields, batch in self._batches(feed, declared, only):
                            _find_unfit(fitter, fields, batch)
                    raise
                return sent[0]

            yield piped[0], send
            if sent and sent[0] is not None:
                feed.fetched(sent[0])
                return
        for fitter, fields, batch in self._batches(feed, declared, only):
            names = [field.name for field in fields.values()]
            yield names, partial(self._send, fitter, fields, batch)

    def _batches(
        self, feed: Feed, declared: sa.Table | None, only: Sequence[str] | None
    ) -> Iterator[tuple[Fitter, dict[int, Field], Batch]]:
        """Each is sent before the next is asked for."""
        key = [field.name for field in self.inserter.fields.values() if field.is_key]
        fitter = Fitter(self.name, feed.rules, key, lambda: self._zone)
        own = own_columns(declared, only)
        feed.as_given = names_with_own_types(own)
        for batch in feed.batches():
            if only and len(batch.names) == len(only):
                batch.names = tuple(_as_key(batch.names, only))
            batch = as_declared(self.load, fitter, batch, own) if own else batch
            yield fitter, self._fields(batch.names, only), batch
            fitter.rows_before += len(batch)

    @property
    def _zone(self) -> Zone | None:
        with self.load.own() as connection:
            return self.load.database.server.session_zone(connection, "the target's session")

    def piped(
        self,
        feed: Feed,
        declared: sa.Table | None,
        only: Sequence[str] | None = None,
        *,
        any_order: bool = False,
    ) -> tuple[list[str], Send] | None:
        """All the rows as one part that bypasses Python, where that can be done."""
        origin = None if own_columns(declared, only) else feed.query(any_order=any_order)
        if not (pipe := origin and self.inserter.pipe(*origin)):
            return None
        names, fetch = pipe
        fields = self._fields(names, only)

        def send(into: sa.TableClause, more: Constants) -> int | None:
            with self.refusing(into):
                return fetch(into, fields, more)

        return [one.name for one in fields.values()], send

    @contextmanager
    def scratch(
        self, names: Sequence[str], *more: str, is_indexed: bool = False
    ) -> Iterator[sa.TableClause]:
        """An empty temporary table with these of the columns, and further ones for numbers."""
        inserter, in_use = self.inserter, self.load.scratch_tables
        shape = digest(str(self.name), *more, *(repr(inserter.fields[one]) for one in names))[:12]
        name = f"etl_{shape}_{sum(one.startswith(f'etl_{shape}') for one in in_use)}"
        numbers: list[Any] = [sa.literal_column(str(2**40)).label(one) for one in more]
        rows = sa.select(*(self.table.c[one] for one in names), *numbers).where(sa.text("1 = 0"))
        if is_indexed:  # so that no column is NOT NULL
            rows = rows.outerjoin_from(
                sa.select(sa.literal_column("1").label("n")).subquery(),
                self.table,
                sa.text("1 = 0"),
            )
        with self.load.own() as db:
            compared = (inserter.as_key(one, sa.column(inserter.name(one))) for one in names)
            key = ", ".join(str(one.compile(db)) for one in compared)
            words = {"name": name, "rows": rows.compile(db), "key": key}
            for statement in (is_indexed and inserter.index_scratch) or inserter.make_scratch:
                try:
                    db.exec_driver_sql(statement.format(**words))
                except sa.exc.DBAPIError as error:
                    if self.load.database.fault(error) not in (Fault.NO_RIGHT, Fault.NO_LOGIN):
                        raise
                    raise DatabaseError(
                        f"Writing to {self.name} needs a temporary table ({Database.reason(error)})"
                        ". Let this user read that table and create temporary tables."
                    ) from None
        in_use.append(name)
        yield self.like(name, None, *more)
        with self.load.own() as db:  # after an error it stays in use, and ends with the connection
            db.exec_driver_sql(inserter.end_scratch.format(name=name))
        in_use.remove(name)

    @contextmanager
    def refusing(self, into: sa.TableClause) -> Iterator[sa.Connection]:
        """For statements that write, with an error that names the column."""
        database = self.load.database
        with self.load.own() as connection:
            try:
                yield connection
            except EtlManageError:
                raise
            except Exception as error:
                cause = getattr(error, "orig", None) or error
                is_ours = isinstance(cause, (ValueError, TypeError, OverflowError))
                if not is_ours and not database.is_from_driver(cause):
                    raise
                is_trouble = _is_operational(cause) and not _NAMES_DATA.search(
                    Database.reason(cause)
                )
                if is_trouble or database.fault(error) not in (Fault.CONSTRAINT, Fault.OTHER):
                    raise  # such as a timeout, which is no fault of the rows
                raise RowsRefused(
                    f"{self.name} cannot take these rows ({self._why(cause, into)}). {_MEND}"
                ) from error

    def _send(
        self,
        fitter: Fitter,
        fields: dict[int, Field],
        batch: Batch,
        into: sa.TableClause,
        more: Constants,
    ) -> int:
        columns = [self._fitted(fitter, batch, place, field) for place, field in fields.items()]
        try:
            with self.refusing(into):
                self.inserter.insert(into, list(fields.values()), columns, more)
        except RowTooLarge as large:
            raise fitter.refusal(
                batch, large.row, large.field.name, str(large), large.move
            ) from None
        except RowsRefused as refusal:
            error = refusal.__cause__ or refusal
            cause = getattr(error, "orig", None) or error
            if self.load.database.server.broken_constraint(cause) is None:
                _find_unfit(fitter, fields, batch)
            why, row = self._why(cause, into), self.inserter.refused_row(cause)
            if row is None and "null" in why.lower():
                row = _row_with_null(fields, batch, why)
            if row is None:
                raise
            raise fitter.refusal(batch, row, "", why, _MEND) from error
        return len(batch)

    def _fitted(self, fitter: Fitter, batch: Batch, place: int, field: Field) -> Any:
        if batch.arrow is not None and self.inserter.takes_arrow(field, batch.arrow.column(place)):
            return batch.arrow.column(place)
        return fitter.fit(batch, place, field.name, field.type)

    def _why(self, error: BaseException, into: sa.TableClause) -> str:
        """PostgreSQL names the column only in the context of a COPY."""
        context = getattr(getattr(error, "diag", None), "context", None) or ""
        column = context.partition(", column ")[2].partition(': "')[0].strip()
        reason = Database.reason(error).replace(into.name, self.name.name)
        return mask(f"column {column}: {reason}" if column else reason)

    def _fields(self, names: Sequence[str], only: Sequence[str] | None) -> dict[int, Field]:
        """By their place in `names`. The table fills its computed columns, and `write` the id."""
        wanted = {one.lower() for one in only or ()}
        names = _as_key(names, only) if only and len(names) == len(only) else names
        given = {at: n for at, n in enumerate(names) if not only or n.lower() in wanted}
        found = {at: self.field(name) for at, name in given.items()}
        found = {
            at: one for at, one in found.items() if one.name != self.id and not one.is_computed
        }
        listed = [one.name for one in found.values()]
        if twice := next((one for one in listed if listed.count(one) > 1), None):
            raise RowsRefused(f"The rows for {self.name} have {twice!r} twice. Leave one out.")
        if missing := next((one for one in only or () if one not in listed), None):
            raise RowsRefused(f"The keys for {self.name} lack its column {missing!r}. Add it.")
        if not found:
            raise RowsRefused(f"The rows for {self.name} have no column to write. Add one.")
        return found


def _find_unfit(fitter: Fitter, fields: dict[int, Field], batch: Batch) -> None:
    """Once the server has refused the rows: raise RowsRefused for a value that does not fit."""
    for place, field in fields.items():
        fitter.fit(batch, place, field.name, field.type, each=True)


def _row_with_null(fields: dict[int, Field], batch: Batch, why: str) -> int | None:
    for place, field in fields.items():
        if field.is_required and re.search(rf"\b{re.escape(field.name)}\b", why, re.IGNORECASE):
            nulls = (row for row, value in enumerate(batch.columns[place]) if value is None)
            return next(nulls, None)
    return None


def _as_key(names: Sequence[str], key: Sequence[str]) -> Sequence[str]:
    """The source may call its columns otherwise."""
    return names if {one.lower() for one in names} & {one.lower() for one in key} else key


def _is_operational(error: BaseException) -> bool:
    kinds = {kind.__name__ for kind in type(error).__mro__}
    return bool(kinds & {"OperationalError", "InternalError", "InterruptException"})
