"""The job's own tables in the target, whose rows carry an `increment_id`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from sqlalchemy import Connection, TableClause, column, delete, func, inspect, select, table
from sqlalchemy.engine.interfaces import ReflectedForeignKeyConstraint

from etlmanage.db import server_of
from etlmanage.errors import CannotClear, UsageError
from etlmanage.values import checked_name


class TableName(NamedTuple):
    schema: str | None
    name: str

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}" if self.schema else self.name


def table_names(tables: Iterable[str | TableClause] | str | TableClause) -> tuple[TableName, ...]:
    names = []
    for one in [tables] if isinstance(tables, (str, TableClause)) else tables:
        if isinstance(one, TableClause):
            names.append(TableName(one.schema and str(one.schema), str(one.name)))
        elif isinstance(one, str):
            schema, _, name = checked_name(one, "A name in tables=").rpartition(".")
            names.append(TableName(schema or None, name))
        else:
            raise UsageError(f"tables= takes names or SQLAlchemy tables, not {one!r}.")
    return tuple(dict.fromkeys(names))


def resolve(
    connection: Connection, names: Sequence[TableName], *, spare: TableName | None, required: bool
) -> list[TableClause]:
    """The tables that exist, without `spare`, each before the tables that it refers to."""

    def full(name: TableName) -> tuple[str, str]:
        schema = name.schema or connection.dialect.default_schema_name or ""
        return schema.lower().rpartition(".")[2], name.name.lower()

    found = []
    for name in names:
        if spare and full(name) == full(spare):
            continue
        # As in SQL without quotes, "Events" also means events.
        lower = TableName(name.schema and name.schema.lower(), name.name.lower())
        there = next(
            (n for n in (name, lower) if inspect(connection).has_table(n.name, n.schema)), None
        )
        if there:
            found.append(_table(there))
        elif required:
            raise CannotClear(
                f"tables= names {name}, which is not in the target. Correct the name."
            )
    return _children_first(connection, found) if len(found) > 1 else found


def _children_first(connection: Connection, tables: list[TableClause]) -> list[TableClause]:
    parents: dict[str, set[str]] = {one.name: set() for one in tables}
    for child, key in _foreign_keys(connection, tables):
        if child.name in parents and key["referred_table"] != child.name:
            parents[child.name].add(key["referred_table"])
    try:
        order = list(TopologicalSorter(parents).static_order())
    except CycleError:
        return tables
    return sorted(tables, key=lambda one: -order.index(one.name))


def _foreign_keys(
    connection: Connection, tables: Sequence[TableClause]
) -> Iterator[tuple[TableName, ReflectedForeignKeyConstraint]]:
    """Every foreign key in the schemas of these tables, with the table that has it."""
    for schema in {one.schema for one in tables}:
        for name, keys in server_of(connection).foreign_keys(connection, schema).items():
            yield from ((TableName(schema, name), key) for key in keys)


def at_risk(
    connection: Connection, tables: Sequence[TableClause], increment_id: int
) -> Iterator[tuple[TableClause, int]]:
    """The tables and ids of other increments' rows that ON DELETE CASCADE ties to this one's."""
    for name, key in _foreign_keys(connection, tables):
        cascades = (key.get("options", {}).get("ondelete") or "").upper() == "CASCADE"
        parent = next((one for one in tables if one.name == key["referred_table"]), None)
        if not cascades or parent is None or not _has_increment_id(connection, name):
            continue
        child = _table(name, *key["constrained_columns"])
        theirs = child.alias()
        ours = _table(TableName(parent.schema, parent.name), *key["referred_columns"]).alias()
        pairs = zip(key["constrained_columns"], key["referred_columns"], strict=True)
        tied = select(theirs.c.increment_id).where(
            *(theirs.c[a] == ours.c[b] for a, b in pairs),
            ours.c.increment_id == increment_id,
            theirs.c.increment_id != increment_id,
        )
        yield from ((child, id) for id in connection.scalars(tied.distinct()).all())


def _has_increment_id(connection: Connection, name: TableName) -> bool:
    columns = inspect(connection).get_columns(name.name, name.schema)
    return any(one["name"].lower() == "increment_id" for one in columns)


def _table(name: TableName, *columns: str) -> TableClause:
    return table(name.name, *map(column, {"increment_id", *columns}), schema=name.schema)


def count_rows(connection: Connection, tables: Sequence[TableClause], increment_id: int) -> int:
    counts = (select(func.count()).where(one.c.increment_id == increment_id) for one in tables)
    return sum(connection.execute(count).scalar_one() for count in counts)


def delete_rows(connection: Connection, tables: Sequence[TableClause], increment_id: int) -> None:
    for one in tables:
        connection.execute(delete(one).where(one.c.increment_id == increment_id))
