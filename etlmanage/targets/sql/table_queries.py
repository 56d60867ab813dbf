"""What the checks ask about the job's tables. `Target` describes each of these queries."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa

from etlmanage.db.id_lists import among
from etlmanage.model.batches import batches
from etlmanage.servers import server_of
from etlmanage.targets.base import Unreadable
from etlmanage.targets.sql import receipts, tables
from etlmanage.targets.table_names import TableName


def is_indexed(connection: sa.Connection, name: TableName) -> bool | None:
    spelled = _find(connection, name)
    if spelled is None:
        return None
    table = sa.table(spelled.name, schema=spelled.schema)
    indexes = server_of(connection).indexes(connection, table)
    if indexes is None:
        return True
    return any(columns and columns[0].lower() == "increment_id" for columns, _ in indexes)


def find_holder(connection: sa.Connection, name: TableName, ids: Sequence[int]) -> int | None:
    def query(table: sa.TableClause) -> sa.Select[Any]:
        increment_id = table.c.increment_id
        # An aggregate, or a planner that expects a row early on would scan the table for it.
        highest = sa.select(sa.func.max(increment_id))
        if len(ids) == 1:
            return highest.where(increment_id == ids[0])
        longest_list = server_of(connection).target.longest_list
        in_lists = [among(increment_id, batch) for batch in batches(ids, longest_list)]
        return highest.where(sa.or_(sa.false(), *in_lists))

    for (id,) in _fetch(connection, name, query):
        if id is not None:
            return int(id)
    return None


def has_rows(connection: sa.Connection, name: TableName) -> bool:
    def query(table: sa.TableClause) -> sa.Select[Any]:
        return sa.select(tables.literal_number(1)).select_from(table).limit(1)

    return bool(_fetch(connection, name, query))


def has_foreign_rows(connection: sa.Connection, name: TableName) -> bool:
    def query(table: sa.TableClause) -> sa.Select[Any]:
        ids = sa.select(table.c.increment_id).distinct().subquery("ids")
        has_receipt = sa.exists().where(receipts.c.increment_id == ids.c.increment_id)
        return sa.select(ids.c.increment_id).where(~has_receipt).limit(1)

    return bool(_fetch(connection, name, query))


def rows_by_increment(
    connection: sa.Connection, name: TableName, low: int, high: int
) -> dict[int, int]:
    def query(table: sa.TableClause) -> Any:
        id = table.c.increment_id
        return sa.select(id, sa.func.count()).where(id.between(low, high)).group_by(id)

    return {int(id): rows for id, rows in _fetch(connection, name, query)}


def is_elsewhere(connection: sa.Connection, name: TableName, ids: Sequence[int]) -> bool:
    server = server_of(connection).target
    if name.schema or not server.has_search_path:
        return False
    for schema in server.schemas_with_table(connection, name.name):
        if sa.inspect(connection).has_table(receipts.owner.name, schema):
            continue  # a schema with receipts of its own is another target, or a copy
        if find_holder(connection, TableName(schema, name.name), ids):
            return True
    return False


def _fetch(
    connection: sa.Connection, name: TableName, query: Callable[[sa.TableClause], sa.Select[Any]]
) -> Sequence[Any]:
    """Run a query on the table, which gives no rows if that is gone. Raises Unreadable."""
    if str(name).islower():  # then it is probably spelled so, and the catalog need not be asked
        rows = tables.try_query(connection, query(tables.clause(name)))
        if rows is not None:
            return rows
    spelled = _find(connection, name)
    if spelled is None:
        return []
    rows = tables.try_query(connection, query(tables.clause(spelled)))
    if rows is None:
        raise Unreadable
    return rows


def _find(connection: sa.Connection, name: TableName) -> TableName | None:
    try:
        return tables.find(connection, name)
    except sa.exc.DBAPIError as error:
        if tables.is_temporary_error(connection, error):
            raise
        raise Unreadable from None  # MariaDB describes a table only to one who may read it
