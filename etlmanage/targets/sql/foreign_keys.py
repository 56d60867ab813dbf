"""What foreign keys mean for clearing: the order of the tables, and the rows that go along."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any

from sqlalchemy import ColumnElement, Connection, FromClause, Select, exists, func, inspect, select

from etlmanage.model.frozen import frozen
from etlmanage.servers import server_of
from etlmanage.targets.base import TableName
from etlmanage.targets.sql.tables import clause, identity

Condition = Callable[[FromClause], ColumnElement[bool]]
"""Selects rows of whichever alias of a table it is given."""

_REACHING = ("CASCADE", "SET NULL", "SET DEFAULT")


@frozen
class ForeignKey:
    child: TableName
    parent: TableName
    pairs: tuple[tuple[str, str], ...]
    """Each column of the child with the parent's."""
    on_delete: str


@frozen
class Dependents:
    """Rows of one table that the deletion of an increment's rows would delete or change."""

    key: ForeignKey
    other_increment: int | None
    """One that some of them belong to."""
    unmarked: Select[Any]
    """Counts those that belong to no increment."""


class ForeignKeys:
    """Those that the target enforces, as far as they can lead to these tables."""

    def __init__(self, connection: Connection, tables: Sequence[TableName]) -> None:
        self._db = connection
        self._tables = {identity(one, connection): one for one in tables}
        server, default = server_of(connection), connection.dialect.default_schema_name
        schemas = {one.schema for one in tables}.union(
            server.target.schemas_with_foreign_keys(connection)
        )
        self._keys = [
            ForeignKey(
                child=TableName(schema, name),
                parent=TableName(key["referred_schema"], key["referred_table"]),
                pairs=tuple(zip(key["constrained_columns"], key["referred_columns"], strict=False)),
                on_delete=(key.get("options", {}).get("ondelete") or "").upper(),
            )
            for schema in {None if one == default else one for one in schemas}
            for name, keys in server.target.foreign_keys(connection, schema).items()
            for key in keys
        ]

    def children_first(self) -> list[TableName]:
        parents: dict[TableName, set[TableName]] = {one: set() for one in self._tables.values()}
        for key in self._keys:
            child, parent = self._own(key.child), self._own(key.parent)
            if child and parent and child != parent:
                parents[child].add(parent)
        try:
            return list(TopologicalSorter(parents).static_order())[::-1]
        except CycleError:
            return list(parents)

    def dependents(
        self, parent: TableName, columns: Sequence[str], deleted: Condition, id: int
    ) -> Iterator[Dependents]:
        """At any depth and in any schema. `deleted` reads these columns."""
        for key, rows, reached in self._below(parent, columns, deleted):
            count, other = select(func.count()).select_from(rows).where(reached), None
            if self._has_increment_id(key.child):
                whose = rows.c.increment_id
                other = self._db.scalar(select(func.min(whose)).where(reached, whose != id))
                count = count.where(whose.is_(None))
            yield Dependents(key=key, other_increment=other, unmarked=count)

    def reached(
        self, parent: TableName, columns: Sequence[str], deleted: Condition
    ) -> Counter[int]:
        """By increment, its rows in other tables that would be deleted too. 0 if only changed."""
        found: Counter[int] = Counter()
        for key, rows, reached in self._below(parent, columns, deleted):
            if self._has_increment_id(key.child):
                whose = rows.c.increment_id
                counts = select(whose, func.count()).where(reached, whose.is_not(None))
                for id, number in self._db.execute(counts.group_by(whose)):
                    found[int(id)] += number * (key.on_delete == "CASCADE")
        return found

    def _below(
        self,
        parent: TableName,
        columns: Sequence[str],
        deleted: Condition,
        path: tuple[ForeignKey, ...] = (),
    ) -> Iterator[tuple[ForeignKey, FromClause, ColumnElement[bool]]]:
        for key in self._keys:
            leads_here = identity(key.parent, self._db) == identity(parent, self._db)
            if not leads_here or key.on_delete not in _REACHING or key in path:
                continue
            reached, rows = partial(self._refers, key, columns, deleted), self._alias(key.child)
            if self._db.scalar(select(func.count()).select_from(rows).where(reached(rows))):
                yield key, rows, reached(rows)
                if key.on_delete == "CASCADE":
                    yield from self._below(key.child, (), reached, (*path, key))

    def _refers(
        self, key: ForeignKey, columns: Sequence[str], deleted: Condition, rows: FromClause
    ) -> ColumnElement[bool]:
        parents = self._alias(key.parent, *columns)
        tied = (rows.c[child] == parents.c[parent] for child, parent in key.pairs)
        return exists().select_from(parents).where(*tied, deleted(parents))

    def _alias(self, name: TableName, *more: str) -> FromClause:
        columns = (one for key in self._keys for pair in key.pairs for one in pair)
        return clause(name, *columns, *more).alias()

    def _own(self, name: TableName) -> TableName | None:
        return self._tables.get(identity(name, self._db))

    def _has_increment_id(self, name: TableName) -> bool:
        columns = inspect(self._db).get_columns(name.name, name.schema)
        return any(one["name"].lower() == "increment_id" for one in columns)
