"""A table that etlmanage makes: what it is now, and what it lacks to hold a source's rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import TypeVar

import sqlalchemy as sa

from etlmanage.db import Database, pools
from etlmanage.errors import UsageError
from etlmanage.model.encoding import digest
from etlmanage.model.frozen import frozen
from etlmanage.servers import server_of
from etlmanage.servers.base import TURN_WAIT
from etlmanage.servers.definitions import INCREMENT_ID, Declared
from etlmanage.servers.inserts import Field
from etlmanage.system import faults
from etlmanage.targets.sql.own import records
from etlmanage.targets.sql.own.records import TableRecord
from etlmanage.targets.table_names import TableName
from etlmanage.values import widening
from etlmanage.values.types import ColumnType, integer

T = TypeVar("T")

INT64 = integer("", 64)
DDL_WAIT = 60.0
"""Seconds for which DDL is tried again. Each try is short, since readers queue up behind it."""


@frozen
class Shape:
    """What a table is to hold."""

    columns: Mapping[str, ColumnType]
    """The source's types, by the names in the table."""
    key: Sequence[str]
    """The source's primary key, if all of its columns are there."""

    def spelling(self, name: str) -> str:
        """The name as `columns` has it, in upper or lower case. As given if it is not there."""
        in_any_case = (column for column in self.columns if column.lower() == name.lower())
        return name if name in self.columns else next(in_any_case, name)


class OwnTable:
    """The table as this connection sees it now. `source_server` names the source's server."""

    def __init__(self, connection: sa.Connection, name: TableName, source_server: str) -> None:
        self.connection = connection
        self.name = name
        clause = sa.table(name.name, schema=name.schema)
        self.server = server_of(connection)
        self.definition = self.server.target.definition(
            connection, clause, is_same_server=source_server == self.server.name
        )

    @property
    def exists(self) -> bool:
        return bool(self.definition.fields)

    # Its record.

    @cached_property
    def record(self) -> TableRecord | None:
        return records.read(self.connection, self._name_hash)

    def put_on_record(self, record: TableRecord) -> None:
        if record != self.record:
            records.write(self.connection, self._name_hash, str(self.name), record)
            self.record = record

    @cached_property
    def _name_hash(self) -> str:
        """It is the same however the name is spelled, and in a dump loaded under another name."""
        schema = self.name.schema
        if schema is not None and schema == self.server.snapshot(self.connection).default_schema:
            schema = None
        folded = self.definition.folded
        return digest(folded(schema or ""), folded(self.name.name))

    # Its columns.

    def field(self, name: str) -> Field | None:
        """The column that takes the source's column of that name."""
        return self._fields_by_folded_name.get(self.folded(name))

    def folded(self, column: str) -> str:
        return column.lower() if self.definition.ignores_case else column

    @cached_property
    def _fields_by_folded_name(self) -> dict[str, Field]:
        return {self.folded(name): field for name, field in self.definition.fields.items()}

    def key_for(self, shape: Shape) -> list[str]:
        """The source's primary key as the table spells it, if the target can hold it."""
        if not self.definition.can_be_key([shape.columns[name] for name in shape.key]):
            return []
        return [field.name if (field := self.field(name)) else name for name in shape.key]

    def declared(self, shape: Shape) -> Declared:
        """The type that each column would get in a new table."""
        key = shape.key if self.key_for(shape) else ()
        return {
            name: self.definition.declare(kind, is_key=name in key)
            for name, kind in shape.columns.items()
        }

    def widened(self, field: Field, kind: ColumnType, *, is_key: bool) -> str | None:
        """The type that holds both the column's values and the source's. None if there is none.

        If that is the column's own, it need not change.
        """
        present = self.definition.spelled(field)
        if self.definition.declare(kind, is_key=is_key) == present:
            return present
        common = widening.common_type(field.type, kind)
        return self.definition.declare(common, is_key=is_key) if common else None

    def completion(self, shape: Shape) -> list[str]:
        """The DDL that is left for when the table has its rows."""
        indexes = self.server.indexes(self.connection, self.definition.table) if self.exists else []
        is_indexed = any(columns[:1] == [INCREMENT_ID] for columns, _ in indexes or ())
        return self.definition.complete(self.key_for(shape), is_indexed=is_indexed)

    def require_usable_names(self, columns: Sequence[str]) -> None:
        """Raise UsageError for a name that the target would cut short, or take for another."""
        for name in (self.name.schema or "", self.name.name, *columns):
            if self.definition.is_too_long(name):
                raise UsageError(
                    f"The name {name!r} is too long for the target. Give it a shorter one, a "
                    "column in a query."
                )
        seen: dict[str, str] = {}
        for name in columns:
            if (other := seen.setdefault(self.folded(name), name)) != name:
                raise UsageError(
                    f"The target takes the columns {other!r} and {name!r} of {self.name} for one. "
                    "Give one of them another name in a query."
                )

    def execute(self, statements: Sequence[str]) -> None:
        for statement in statements:
            self.connection.exec_driver_sql(statement)


def commit_ddl(
    database: Database, change: Callable[[sa.Connection], T], *, wait: float = DDL_WAIT
) -> T:
    """Call `change` in a transaction of its own, while no other job changes the target's schema.

    It may be called again, also after some of its statements have committed.
    """

    def change_once() -> T:
        with faults.around("target ddl"), database.connection() as connection:
            with database.server.schema_lock(connection, control=False):
                return change(connection)

    with pools.turn_at(database.path, str(database)) if database.path else nullcontext():
        return database.retry(change_once, outage=2, lock=TURN_WAIT if database.path else wait)
