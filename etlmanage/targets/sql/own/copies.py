"""A plain copy's table: whose it is, and the DDL by which it follows its source."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import field, replace

import sqlalchemy as sa

from etlmanage.errors import RowsRefused, UsageError
from etlmanage.model.frozen import frozen
from etlmanage.servers import verbatim
from etlmanage.servers.definitions import INCREMENT_ID, Declared
from etlmanage.servers.inserts import Field
from etlmanage.targets.sql import tables
from etlmanage.targets.sql.own.records import TableRecord
from etlmanage.targets.sql.own.tables import INT64, OwnTable, Shape
from etlmanage.targets.table_names import TableName
from etlmanage.values import widening
from etlmanage.values.types import ColumnType, Family

_KEY_LENGTH = 255
"""For text or bytes in `keys=`, where the source's may be longer than the target's keys."""


@frozen
class Change:
    """What a table needs before it can take the source's rows."""

    statements: Sequence[str]
    record: TableRecord
    obstacles: Mapping[str, str] = field(default_factory=dict)
    """By column, why it is not widened."""


class CopyTable(OwnTable):
    """The table as this connection sees it now."""

    # Whose it is.

    @property
    def is_on_record(self) -> bool:
        """Whether a plain copy has made a table of this name, which may be gone."""
        return self.record is not None and self.record.owner is None

    def require_no_mirror(self) -> None:
        if self.field("row_hash") and self.record and self.record.owner:
            raise UsageError(
                f"The table {self.name} is the mirror of {self.record.owner.label}, so it was not "
                "touched. Copy into another table. If that job is no longer run, drop this one."
            )

    @property
    def is_led_elsewhere(self) -> bool:
        """Whether the script has set a search path, by which the name may mean another table."""
        if self.name.schema or not self.server.target.has_search_path:
            return False
        schema = self.connection.exec_driver_sql("SELECT current_schema()").scalar()
        return bool(schema != self.connection.dialect.default_schema_name)

    # Making it.

    def creation(self, shape: Shape, declared_key: Sequence[str]) -> Change:
        """Work out the DDL for a new table. `declared_key` is its key in `keys=`, if any."""
        self.require_usable_names(list(shape.columns))
        if declared_key:
            shape = self._keyed_by(shape, declared_key)
        definition = self.definition
        columns = {**self.declared(shape), INCREMENT_ID: definition.declare(INT64)}
        key = self.key_for(shape)
        statements = [
            *definition.create_schema(),
            *definition.create_marked(columns, key),
            *definition.complete(key, is_indexed=False),
        ]
        return Change(
            statements=statements, record=TableRecord(owner=None, columns=list(shape.columns))
        )

    def _keyed_by(self, shape: Shape, declared_key: Sequence[str]) -> Shape:
        key = [shape.spelling(name) for name in declared_key]
        if lacking := [name for name in key if name not in shape.columns]:
            raise RowsRefused(
                f"keys= names {lacking[0]!r} for {self.name}, and the rows have no such column. "
                f"Correct it. They have: {', '.join(shape.columns)}."
            )
        limited = {name: _with_limit(shape.columns[name]) for name in key}
        for columns in (shape.columns, {**shape.columns, **limited}):
            keyed = Shape(columns=columns, key=key)
            if self.key_for(keyed):
                return keyed
        raise UsageError(
            f"{self.name} was not created: with the source's types, the target cannot have "
            f"({', '.join(key)}) as its key. Choose another in keys=, or create the table with a "
            f"unique index on it and a BIGINT column {INCREMENT_ID}."
        )

    # Following the source.

    def column_for(self, name: str) -> Field | None:
        """The column that `write()` fills from the source's column of that name."""
        fields = self.definition.fields.values()
        in_any_case = (column for column in fields if column.name.lower() == name.lower())
        return self.field(name) or next(in_any_case, None)

    def differs_from(self, shape: Shape) -> bool:
        return bool(self._lacking(shape) or self.too_narrow(shape))

    def alteration(self, shape: Shape) -> Change:
        """Work out the DDL for a table that exists, and is on record."""
        assert self.record
        added = self._lacking(shape)
        self.require_usable_names(list(added))
        made = list(dict.fromkeys([*self.record.columns, *shape.columns]))
        narrow = self.too_narrow(shape)
        obstacles = {name: why for name in narrow if (why := self._obstacle(name, made))}
        widened = {name: sql for name, sql in narrow.items() if name not in obstacles}
        return Change(
            statements=[*self.definition.widen(widened), *self.definition.add(added)],
            record=TableRecord(owner=None, columns=made),
            obstacles=obstacles,
        )

    def _lacking(self, shape: Shape) -> Declared:
        return {
            name: self.definition.declare(kind)
            for name, kind in shape.columns.items()
            if self.column_for(name) is None
        }

    def too_narrow(self, shape: Shape) -> Declared:
        """The columns for which a wider type holds the old values and the new, with that type."""
        definition = self.definition
        key = map(shape.spelling, definition.key)
        can_key_grow = definition.can_be_key(
            [shape.columns[name] for name in key if name in shape.columns]
        )
        narrow = {}
        for name, kind in shape.columns.items():
            column = self.column_for(name)
            if column is None or column.is_computed:
                continue
            if column.is_key and not can_key_grow:
                continue
            sql = self.widened(column, kind, is_key=column.is_key)
            if sql and sql != definition.spelled(column) and definition.is_wider(sql, column.type):
                narrow[column.name] = sql
        return narrow

    def _obstacle(self, column: str, made: Sequence[str]) -> str | None:
        """Say what of the user's would be harmed by widening the column, if anything."""
        definition = self.definition
        if views := definition.views_on([column]):
            return f"views depend on it: {', '.join(views)}"
        if not definition.rebuilds_to_widen([column]):
            return None
        own_names = {name.lower() for name in (*made, INCREMENT_ID)}
        if added := [name for name in definition.fields if name.lower() not in own_names]:
            return f"the table would be made anew, and has columns of yours: {', '.join(added)}"
        if children := definition.cascades_to():
            return f"a foreign key would delete or change the rows of {', '.join(children)}"
        return None

    def gaining_zone(self, shape: Shape) -> list[str]:
        """Name the columns of instants whose source now has times without a zone."""
        return [
            column.name
            for name, kind in shape.columns.items()
            if (column := self.column_for(name))
            and (kind.family, column.type.family) == (Family.TIMESTAMP, Family.INSTANT)
        ]

    def as_text(self, change: Change) -> str:
        """The statements, for a person to run."""
        return verbatim.for_people(self.connection.dialect, "; ".join(change.statements))


def was_made(connection: sa.Connection, name: TableName) -> bool:
    """See `Target.has_made`."""
    try:
        spelled = tables.find(connection, name)
        table = CopyTable(connection, spelled or name, source_server="")
        return table.definition.is_marked() if spelled else table.is_on_record
    except sa.exc.DBAPIError as error:
        if tables.is_temporary_error(connection, error):
            raise
        return False  # a role that may not even look has not made it


def _with_limit(kind: ColumnType) -> ColumnType:
    if kind.family not in (Family.TEXT, Family.BYTES):
        return kind
    return replace(kind, length=min(widening.longest(kind) or _KEY_LENGTH, _KEY_LENGTH))
