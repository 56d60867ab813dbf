"""The job's own tables in the target, whose rows carry an `increment_id`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from sqlalchemy import Connection, TableClause, column, delete, func, inspect, select, table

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
            found.append(table(there.name, column("increment_id"), schema=there.schema))
        elif required:
            raise CannotClear(
                f"tables= names {name}, which is not in the target. Correct the name."
            )
    return _children_first(connection, found) if len(found) > 1 else found


def _children_first(connection: Connection, tables: list[TableClause]) -> list[TableClause]:
    server = server_of(connection)
    parents = {one.name: server.tables_referred_to(connection, one) - {one.name} for one in tables}
    try:
        order = list(TopologicalSorter(parents).static_order())
    except CycleError:
        return tables
    return sorted(tables, key=lambda one: -order.index(one.name))


def count_rows(connection: Connection, tables: Sequence[TableClause], increment_id: int) -> int:
    counts = (select(func.count()).where(one.c.increment_id == increment_id) for one in tables)
    return sum(connection.execute(count).scalar_one() for count in counts)


def delete_rows(connection: Connection, tables: Sequence[TableClause], increment_id: int) -> int:
    deleted = count_rows(connection, tables, increment_id)  # a cascade would hide from rowcount
    for one in tables if deleted else ():
        connection.execute(delete(one).where(one.c.increment_id == increment_id))
    return deleted
