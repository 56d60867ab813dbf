"""The job's own tables in the target, whose rows carry an `increment_id`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

from sqlalchemy import (
    Connection,
    Select,
    TableClause,
    column,
    func,
    inspect,
    select,
    table,
)
from sqlalchemy.exc import DBAPIError

from etlmanage.db import Fault
from etlmanage.errors import CannotClear
from etlmanage.servers import server_of
from etlmanage.targets.base import Assignment, TableName
from etlmanage.targets.sql import receipts


def clause(name: TableName, *columns: str) -> TableClause:
    names = dict.fromkeys((*columns, "increment_id"))
    return table(name.name, *map(column, names), schema=name.schema)


def identity(name: TableName, connection: Connection) -> tuple[str, str]:
    """The same for each way of naming the table."""
    schema = name.schema or connection.dialect.default_schema_name or ""
    return schema.lower().rpartition(".")[2], name.name.lower()


def spelled(connection: Connection, name: TableName) -> TableName | None:
    """As the target spells it, if it is there. As in SQL without quotes, "Events" means events."""
    lower = TableName(name.schema and name.schema.lower(), name.name.lower())
    there = inspect(connection).has_table
    if found := next((one for one in (name, lower) if there(one.name, one.schema)), None):
        return found
    catalog = inspect(connection)
    schemas: list[Any] = [None] if name.schema is None else catalog.get_schema_names()
    alike = [
        TableName(schema, one)
        for schema in schemas
        if (schema and schema.lower()) == lower.schema
        for one in catalog.get_table_names(schema)
        if one.lower() == lower.name
    ]
    return alike[0] if len(alike) == 1 else None


def resolve(connection: Connection, assignment: Assignment, *, required: bool) -> list[TableName]:
    """The tables that exist and may be cleared, as the target spells them."""
    found, spare = [], assignment.input_table and identity(assignment.input_table, connection)
    for name in (one for one in assignment.tables if identity(one, connection) != spare):
        if there := spelled(connection, name):
            found.append(there)
        elif required:
            raise CannotClear(
                f"tables= names {name}, which is not in the target. If it was dropped, create it "
                "again or take it out of tables=. Otherwise correct the name, or add its schema."
            )
    return found


def counting(name: TableName, increment_id: int) -> Select[Any]:
    return select(func.count()).where(clause(name).c.increment_id == increment_id)


def has_rows(connection: Connection, name: TableName, increment_id: int) -> bool:
    return connection.scalar(_one_row(name, increment_id)) is not None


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
    id = clause(name).c.increment_id
    return select(id).where(id == increment_id).limit(1)


def _ask(connection: Connection, query: Select[Any]) -> Any:
    return next((row[0] for row in ask(connection, query) or ()), None)


def ask(connection: Connection, query: Select[Any]) -> Sequence[Any] | None:
    """None if the table or column is not there, or this user may not read it."""
    server = server_of(connection)
    try:
        with connection.begin_nested() if server.target.errors_abort else nullcontext():
            return connection.execute(query).all()
    except DBAPIError as error:
        if may_pass(connection, error):
            raise
        return None


def may_pass(connection: Connection, error: DBAPIError) -> bool:
    fault = server_of(connection).fault(error.orig or error)
    return error.connection_invalidated or fault in (Fault.LOCKED, Fault.CONFLICT, Fault.OUTAGE)
