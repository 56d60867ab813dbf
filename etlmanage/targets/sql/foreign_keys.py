"""What foreign keys mean for clearing: the order of the tables, and the rows that go along."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from sqlalchemy import ColumnElement, Connection, FromClause, Select, exists, func, inspect, select

from etlmanage.model.frozen import frozen
from etlmanage.servers import server_of
from etlmanage.targets.sql import tables
from etlmanage.targets.sql.tables import RowFilter
from etlmanage.targets.table_names import TableName


@frozen
class ForeignKey:
    child: TableName
    parent: TableName
    pairs: tuple[tuple[str, str], ...]
    """Each column of the child with the parent's."""
    on_delete: str

    @property
    def cascades(self) -> bool:
        return self.on_delete == "CASCADE"

    @property
    def affects_children(self) -> bool:
        """Whether deleting a parent's row deletes or changes the rows that refer to it."""
        return self.on_delete in ("CASCADE", "SET NULL", "SET DEFAULT")


@frozen
class Dependents:
    """Rows of one table that the deletion of an increment's rows would delete or change."""

    key: ForeignKey
    other_increment: int | None
    """Another increment that some of them belong to, if there is one."""
    count_unmarked: Select[Any]
    """The query that counts those that belong to no increment."""


@frozen
class _Affected:
    """The rows of a key's child that a deletion would delete or change."""

    key: ForeignKey
    table: FromClause
    condition: ColumnElement[bool]


class ForeignKeys:
    """The foreign keys that the target enforces, as far as they can lead to these tables."""

    def __init__(self, connection: Connection, names: Sequence[TableName]) -> None:
        self._connection = connection
        self._names_by_identity = {tables.identity(connection, name): name for name in names}
        self._keys = _read_foreign_keys(connection, names)

    def children_first(self) -> list[TableName]:
        """Sort the tables so that each comes before those it refers to, if there is no cycle."""
        parents: dict[TableName, set[TableName]] = {
            name: set() for name in self._names_by_identity.values()
        }
        for key in self._keys:
            child = self._names_by_identity.get(self._identity(key.child))
            parent = self._names_by_identity.get(self._identity(key.parent))
            if child and parent and child != parent:
                parents[child].add(parent)
        try:
            parents_first = list(TopologicalSorter(parents).static_order())
        except CycleError:
            return list(parents)
        return parents_first[::-1]

    def dependents(
        self, parent: TableName, deleted: RowFilter, increment_id: int
    ) -> Iterator[Dependents]:
        """Find the rows, at any depth and in any schema, that depend on an increment's rows."""
        for affected in self._affected(parent, deleted):
            count = select(func.count()).select_from(affected.table).where(affected.condition)
            other_increment = None
            if self._has_increment_id(affected.key.child):
                holder = affected.table.c.increment_id
                other_increment = self._connection.scalar(
                    select(func.min(holder)).where(affected.condition, holder != increment_id)
                )
                count = count.where(holder.is_(None))
            yield Dependents(
                key=affected.key, other_increment=other_increment, count_unmarked=count
            )

    def count_taken_along(self, parent: TableName, deleted: RowFilter) -> Counter[int]:
        """Count, by increment, the rows in other tables that would be deleted too.

        An increment whose rows would only be changed is there with 0.
        """
        counts: Counter[int] = Counter()
        for affected in self._affected(parent, deleted):
            if not self._has_increment_id(affected.key.child):
                continue
            holder = affected.table.c.increment_id
            query = select(holder, func.count()).where(affected.condition, holder.is_not(None))
            for id, rows in self._connection.execute(query.group_by(holder)):
                counts[int(id)] += rows if affected.key.cascades else 0
        return counts

    def _affected(
        self, parent: TableName, deleted: RowFilter, followed: tuple[ForeignKey, ...] = ()
    ) -> Iterator[_Affected]:
        """Follow the keys down from the deleted rows, as far as any rows refer to them."""
        for key in self._keys:
            leads_here = self._identity(key.parent) == self._identity(parent)
            if not leads_here or not key.affects_children or key in followed:
                continue
            referring = self._referring_to(key, deleted)
            child = self._alias(key.child)
            count = select(func.count()).select_from(child).where(referring.condition(child))
            if not self._connection.scalar(count):
                continue
            yield _Affected(key=key, table=child, condition=referring.condition(child))
            if key.cascades:
                yield from self._affected(key.child, referring, (*followed, key))

    def _referring_to(self, key: ForeignKey, deleted: RowFilter) -> RowFilter:
        """Select the rows of the key's child that refer to the deleted rows of its parent."""

        def condition(child: FromClause) -> ColumnElement[bool]:
            parent = self._alias(key.parent, *deleted.columns)
            refers = [child.c[own] == parent.c[referred] for own, referred in key.pairs]
            return exists().select_from(parent).where(*refers, deleted.condition(parent))

        return RowFilter(condition=condition)

    def _alias(self, name: TableName, *more_columns: str) -> FromClause:
        """Make an alias of the table that has the columns of every foreign key, and these."""
        key_columns = [column for key in self._keys for pair in key.pairs for column in pair]
        return tables.clause(name, *key_columns, *more_columns).alias()

    def _identity(self, name: TableName) -> tuple[str, str]:
        return tables.identity(self._connection, name)

    def _has_increment_id(self, name: TableName) -> bool:
        columns = inspect(self._connection).get_columns(name.name, name.schema)
        return any(column["name"].lower() == "increment_id" for column in columns)


def _read_foreign_keys(connection: Connection, names: Sequence[TableName]) -> list[ForeignKey]:
    """Read the foreign keys in the schemas of these tables, and in those that refer to others."""
    server = server_of(connection).target
    default_schema = connection.dialect.default_schema_name
    schemas = {name.schema for name in names}.union(server.schemas_with_foreign_keys(connection))
    schemas = {None if schema == default_schema else schema for schema in schemas}
    keys = []
    for schema in schemas:
        for table, reflected_keys in server.foreign_keys(connection, schema).items():
            child = TableName(schema, table)
            keys += [_foreign_key(child, reflected) for reflected in reflected_keys]
    return keys


def _foreign_key(child: TableName, reflected: Any) -> ForeignKey:
    pairs = zip(reflected["constrained_columns"], reflected["referred_columns"], strict=False)
    on_delete = reflected.get("options", {}).get("ondelete") or ""
    return ForeignKey(
        child=child,
        parent=TableName(reflected["referred_schema"], reflected["referred_table"]),
        pairs=tuple(pairs),
        on_delete=on_delete.upper(),
    )
