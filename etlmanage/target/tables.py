"""The job's own tables in the target, whose rows carry an `increment_id`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, TableClause, column, delete, func, inspect, select, table
from sqlalchemy.exc import DBAPIError

from etlmanage.errors import CannotClear, UsageError
from etlmanage.servers import server_of
from etlmanage.target import receipts
from etlmanage.values import checked_name


class TableName(NamedTuple):
    schema: str | None
    name: str

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}" if self.schema else self.name

    def table(self, *columns: str) -> TableClause:
        return table(self.name, *map(column, {"increment_id", *columns}), schema=self.schema)

    def identity(self, connection: Connection) -> tuple[str, str]:
        """The same for each way of naming the table."""
        schema = self.schema or connection.dialect.default_schema_name or ""
        return schema.lower().rpartition(".")[2], self.name.lower()


def table_names(tables: Iterable[str | TableClause] | str | TableClause) -> tuple[TableName, ...]:
    is_one = isinstance(tables, str) or not isinstance(tables, Iterable)
    given: Any = [tables] if is_one else tables
    names = []
    for one in given:
        if isinstance(one, TableClause):
            names.append(TableName(one.schema and str(one.schema), str(one.name)))
        elif isinstance(one, str):
            schema, _, name = checked_name(one, "A name in tables=").rpartition(".")
            names.append(TableName(schema or None, name))
        else:
            raise UsageError(
                f'tables= takes names or SQLAlchemy tables, not {one!r}. Write tables=["orders"]; '
                "for an ORM class, pass its __table__."
            )
    return tuple(dict.fromkeys(names))


def resolve(
    connection: Connection, names: Sequence[TableName], *, spare: TableName | None, required: bool
) -> list[TableName]:
    """The tables that exist, without `spare`, as the target spells them."""
    found = []
    for name in names:
        if spare and name.identity(connection) == spare.identity(connection):
            continue
        # As in SQL without quotes, "Events" also means events.
        lower = TableName(name.schema and name.schema.lower(), name.name.lower())
        there = next(
            (n for n in (name, lower) if inspect(connection).has_table(n.name, n.schema)), None
        )
        if there:
            found.append(there)
        elif required:
            raise CannotClear(
                f"tables= names {name}, which is not in the target. If it was dropped, create it "
                "again or take it out of tables=. Otherwise correct the name, or add its schema."
            )
    return found


def count_rows(connection: Connection, name: TableName, increment_id: int) -> int:
    count = select(func.count()).where(name.table().c.increment_id == increment_id)
    return connection.execute(count).scalar_one()


def has_rows(connection: Connection, name: TableName, increment_id: int) -> bool:
    return connection.scalar(_one_row(name, increment_id)) is not None


def delete_rows(connection: Connection, name: TableName, increment_id: int) -> None:
    rows = name.table()
    connection.execute(delete(rows).where(rows.c.increment_id == increment_id))


def namesakes_with_rows(
    connection: Connection, name: TableName, increment_id: int, control_guid: str | None
) -> Iterator[TableName]:
    """Tables of the same name in other schemas, to which a search path may have led the rows.

    A schema with receipts of its own counts only if they are of `control_guid`.
    """
    for schema in server_of(connection).target.namesakes(connection, name.name):
        if inspect(connection).has_table(receipts.owner.name, schema):
            owner = table(receipts.owner.name, column("control_guid"), schema=schema)
            if control_guid is None or _ask(connection, select(owner)) != control_guid:
                continue
        other = TableName(schema, name.name)
        if _ask(connection, _one_row(other, increment_id)) is not None:
            yield other


def _one_row(name: TableName, increment_id: int) -> Select[Any]:
    id = name.table().c.increment_id
    return select(id).where(id == increment_id).limit(1)


def _ask(connection: Connection, query: Select[Any]) -> Any:
    """None if this user may not read the table."""
    nests = server_of(connection).target.has_savepoints
    with suppress(DBAPIError), connection.begin_nested() if nests else nullcontext():
        return connection.scalar(query)
    return None
