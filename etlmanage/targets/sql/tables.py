"""The job's own tables in the target, whose rows carry an `increment_id`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from etlmanage.db import Fault
from etlmanage.errors import CannotClear
from etlmanage.model.frozen import frozen
from etlmanage.servers import server_of
from etlmanage.targets.base_write import Assignment
from etlmanage.targets.sql import receipts
from etlmanage.targets.table_names import TableName

Condition = Callable[[sa.FromClause], sa.ColumnElement[bool]]
"""Selects rows of whichever alias of a table it is given."""


@frozen
class RowFilter:
    """Some rows of a table: those that meet a condition."""

    condition: Condition
    columns: Sequence[str] = ()
    """The columns that the condition reads, besides `increment_id`."""


# Finding a table by its name.


def identity(connection: sa.Connection, name: TableName) -> tuple[str, str]:
    """Return a value that is the same for each way of naming the table."""
    schema = name.schema or connection.dialect.default_schema_name or ""
    schema_without_database = schema.lower().rpartition(".")[2]
    return schema_without_database, name.name.lower()


def find(connection: sa.Connection, name: TableName) -> TableName | None:
    """Return the name as the target spells it, or None if the table is not there.

    As in SQL without quotes, "Events" means events.
    """
    lower = _in_lower_case(name)
    catalog = sa.inspect(connection)
    for spelling in (name, lower):
        if catalog.has_table(spelling.name, spelling.schema):
            return spelling
    spellings = _all_spellings(connection, lower)
    return spellings[0] if len(spellings) == 1 else None


def _all_spellings(connection: sa.Connection, lower: TableName) -> list[TableName]:
    """List the tables that have this name, in upper or lower case."""
    catalog = sa.inspect(connection)
    schemas: Sequence[str | None] = [None]
    if lower.schema is not None:
        schemas = [name for name in catalog.get_schema_names() if name.lower() == lower.schema]
    return [
        TableName(schema, table)
        for schema in schemas
        for table in catalog.get_table_names(schema)
        if table.lower() == lower.name
    ]


def _in_lower_case(name: TableName) -> TableName:
    schema = None if name.schema is None else name.schema.lower()
    return TableName(schema, name.name.lower())


def clearable(
    connection: sa.Connection, assignment: Assignment, *, required: bool
) -> list[TableName]:
    """List the job's tables that exist and may be cleared, as the target spells them.

    With `required`, a table that is not there raises CannotClear.
    """
    input_table = assignment.input_table
    names = []
    for declared in assignment.tables:
        if input_table and identity(connection, declared) == identity(connection, input_table):
            continue
        if name := find(connection, declared):
            names.append(name)
        elif required:
            raise CannotClear(
                f"tables= names {declared}, which is not in the target. If it was dropped, create "
                "it again or take it out of tables=. Otherwise correct the name, or add its schema."
            )
    return names


def namesakes_with_rows(
    connection: sa.Connection, name: TableName, increment_id: int, control_guid: str | None
) -> Iterator[TableName]:
    """Find tables of the same name in other schemas, to which a search path may have led the rows.

    A schema with receipts of its own counts only if they are of `control_guid`.
    """
    for schema in server_of(connection).target.schemas_with_table(connection, name.name):
        has_receipts = sa.inspect(connection).has_table(receipts.owner.name, schema)
        if has_receipts and not _is_owned_by(connection, schema, control_guid):
            continue
        namesake = TableName(schema, name.name)
        if try_query(connection, _any_row_query(namesake, increment_id)):
            yield namesake


def _is_owned_by(connection: sa.Connection, schema: str, control_guid: str | None) -> bool:
    if control_guid is None:
        return False
    owner = sa.table(receipts.owner.name, sa.column("control_guid"), schema=schema)
    rows = try_query(connection, sa.select(owner))
    if not rows:
        return False
    return bool(rows[0][0] == control_guid)


# Queries.


def clause(name: TableName, *columns: str) -> sa.TableClause:
    """Make a table for statements, with these columns and `increment_id`."""
    distinct = dict.fromkeys((*columns, "increment_id"))
    return sa.table(name.name, *map(sa.column, distinct), schema=name.schema)


def literal_number(value: int) -> sa.ColumnElement[int]:
    """Put the number into the text of a statement, and not among its parameters."""
    return sa.literal_column(str(int(value)))


def count_query(name: TableName, increment_id: int) -> sa.Select[Any]:
    return sa.select(sa.func.count()).where(clause(name).c.increment_id == increment_id)


def has_rows_of(connection: sa.Connection, name: TableName, increment_id: int) -> bool:
    return connection.scalar(_any_row_query(name, increment_id)) is not None


def _any_row_query(name: TableName, increment_id: int) -> sa.Select[Any]:
    holder = clause(name).c.increment_id
    return sa.select(holder).where(holder == increment_id).limit(1)


def try_query(connection: sa.Connection, query: sa.Select[Any]) -> Sequence[Any] | None:
    """Fetch all rows. None if the table or column is not there, or this user may not read it."""
    needs_savepoint = server_of(connection).target.errors_abort
    try:
        with connection.begin_nested() if needs_savepoint else nullcontext():
            return connection.execute(query).all()
    except DBAPIError as error:
        if is_temporary_error(connection, error):
            raise
        return None


def is_temporary_error(connection: sa.Connection, error: DBAPIError) -> bool:
    """Whether the error may go away by itself, and so says nothing about the table."""
    fault = server_of(connection).fault(error.orig or error)
    return error.connection_invalidated or fault in (Fault.LOCKED, Fault.CONFLICT, Fault.OUTAGE)
