"""One of the job's tables, as `write()` fills it."""

from __future__ import annotations

import difflib
import re
import reprlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import sqlalchemy as sa

from etlmanage.db import Database, Fault
from etlmanage.errors import DatabaseError, EtlManageError, RowsRefused, UsageError
from etlmanage.feeds import Batch, Feed
from etlmanage.masking import mask
from etlmanage.servers.inserts import BadValue, Constants, Field, Holds, RowTooLarge, suspect
from etlmanage.targets.base import TableName
from etlmanage.targets.sql import tables
from etlmanage.targets.sql.load import Load
from etlmanage.values import digest

ID = "increment_id"
_OWN_TYPES = (sa.TypeDecorator, sa.Enum, sa.Uuid)
"""Only the script's own `Table` says how these are stored."""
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
                sent.append(piped[1](into, more))
                return sent[0]

            yield piped[0], send
            if sent and sent[0] is not None:
                feed.fetched(sent[0])
                return
        own, rows_before = _own_columns(declared, only), 0
        for batch in feed.batches():
            if only and len(batch.names) == len(only):
                batch.names = tuple(_as_key(batch.names, only))
            batch, ready = self._as_declared(batch, own) if own else (batch, set())
            fields = self._fields(batch.names, only)
            fields |= {at: replace(fields[at], holds=Holds.OTHER) for at in ready if at in fields}
            names = [field.name for field in fields.values()]
            yield names, partial(self._send, fields, batch, rows_before)
            rows_before += len(batch)

    def piped(
        self,
        feed: Feed,
        declared: sa.Table | None,
        only: Sequence[str] | None = None,
        *,
        any_order: bool = False,
    ) -> tuple[list[str], Send] | None:
        """All the rows as one part that bypasses Python, where that can be done."""
        origin = None if _own_columns(declared, only) else feed.query(any_order=any_order)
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
    def refusing(
        self, into: sa.TableClause, blame: Callable[[], Field | None] = lambda: None
    ) -> Iterator[sa.Connection]:
        """For statements that write, with an error that names the column."""
        database = self.load.database
        with self.load.own() as connection:
            try:
                yield connection
            except EtlManageError:
                raise
            except Exception as error:
                cause = getattr(error, "orig", None) or error
                is_ours = isinstance(cause, (BadValue, ValueError, TypeError, OverflowError))
                if not is_ours and not database.is_from_driver(cause):
                    raise
                why = _why(cause).replace(into.name, self.name.name)
                is_trouble = _is_operational(cause) and not _NAMES_DATA.search(
                    Database.reason(cause)
                )
                if is_trouble or database.fault(error) not in (Fault.CONSTRAINT, Fault.OTHER):
                    raise  # such as a timeout, which is no fault of the rows
                if "column" not in why and "constraint" not in why.lower() and (odd := blame()):
                    why = f"column {odd.name}: {why}"
                raise RowsRefused(
                    f"{self.name} cannot take these rows ({mask(why)}). Mend the rows or the table."
                ) from error

    def _send(
        self,
        fields: dict[int, Field],
        batch: Batch,
        rows_before: int,
        into: sa.TableClause,
        more: Constants,
    ) -> int:
        def blame() -> Field | None:
            return suspect(fields.values(), [batch.columns[at] for at in fields])

        try:
            with self.refusing(into, blame):
                self.inserter.insert_batch(into, fields, batch, more)
        except RowTooLarge as error:
            values = {field.name: batch.columns[at][error.row] for at, field in fields.items()}
            row = self._row_name(rows_before + error.row + 1, values)
            raise RowsRefused(
                f"{self.name} cannot take column {error.field.name} of {row}: {error}. {error.move}"
            ) from None
        return len(batch)

    def _row_name(self, number: int, values: dict[str, Any]) -> str:
        """Its number among the rows given, with its key if the table has one."""
        for key, is_unique in self.indexes or ():
            if is_unique and key and set(key) <= set(values):
                shown = ", ".join(f"{name}={reprlib.repr(values[name])}" for name in key)
                return f"row {number} ({mask(shown)})"
        return f"row {number}"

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

    def _as_declared(self, batch: Batch, own: list[sa.Column[Any]]) -> tuple[Batch, set[int]]:
        """With the defaults and types of the script's `Table`, and where those have converted."""
        names, columns, ready = list(batch.names), list(batch.columns), set()
        for column in own:
            default: Any = column.default
            given = [at for at, name in enumerate(names) if name in (column.key, column.name)]
            if not given and default is not None and not default.is_sequence:
                given = [len(names)]
                names.append(column.name)
                columns.append([self._default(default) for _ in range(len(batch))])
            dialect = self.load.connection.dialect
            convert = column.type.dialect_impl(dialect).bind_processor(dialect)
            for at in given:
                names[at] = column.name
                if convert and isinstance(column.type, _OWN_TYPES):
                    columns[at] = list(map(convert, columns[at]))
                    ready.add(at)
        return Batch(names, columns), ready

    def _default(self, default: Any) -> Any:
        if default.is_clause_element:
            with self.load.own() as connection:
                return connection.scalar(sa.select(default.arg))
        return default.arg(None) if default.is_callable else default.arg


def _as_key(names: Sequence[str], key: Sequence[str]) -> Sequence[str]:
    """The source may call its columns otherwise."""
    return names if {one.lower() for one in names} & {one.lower() for one in key} else key


def _own_columns(declared: sa.Table | None, only: Sequence[str] | None) -> list[sa.Column[Any]]:
    own = (one for one in (declared.c if declared is not None else ()) if _is_own(one))
    return [one for one in own if only is None or one.name in only]


def _is_own(column: sa.Column[Any]) -> bool:
    has_default = getattr(column, "default", None) is not None
    return has_default or isinstance(column.type, _OWN_TYPES) or column.key != column.name


def _is_operational(error: BaseException) -> bool:
    kinds = {kind.__name__ for kind in type(error).__mro__}
    return bool(kinds & {"OperationalError", "InternalError", "InterruptException"})


def _why(error: BaseException) -> str:
    """PostgreSQL names the column only in the context of a COPY."""
    context = getattr(getattr(error, "diag", None), "context", None) or ""
    column = context.partition(", column ")[2].partition(': "')[0].strip()
    return (f"column {column}: " if column else "") + Database.reason(error)
