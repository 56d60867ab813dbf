"""Looking at the job's tables from outside a load. None of it changes anything."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from etlmanage.ledger.rows import among
from etlmanage.model.batches import batches
from etlmanage.servers import server_of
from etlmanage.targets.base import TableName, Unreadable
from etlmanage.targets.sql import receipts, tables


def is_indexed(db: sa.Connection, name: TableName) -> bool | None:
    if (found := _spelled(db, name)) is None:
        return None
    indexes = server_of(db).indexes(db, sa.table(found.name, schema=found.schema))
    return indexes is None or any(one and one[0].lower() == "increment_id" for one, _ in indexes)


def holder(db: sa.Connection, name: TableName, ids: Sequence[int]) -> int | None:
    # An aggregate, or a planner that expects a row early on would scan the table for it.
    def query(rows: sa.TableClause) -> Any:
        id = rows.c.increment_id
        lists = [among(id, some) for some in batches(ids, server_of(db).target.longest_list)]
        return sa.select(sa.func.max(id)).where(
            id == ids[0] if len(ids) == 1 else sa.or_(sa.false(), *lists)
        )

    return next((int(id) for (id,) in _rows(db, name, query) if id is not None), None)


def has_rows(db: sa.Connection, name: TableName) -> bool:
    return bool(
        _rows(db, name, lambda rows: sa.select(sa.literal_column("1")).select_from(rows).limit(1))
    )


def has_foreign_rows(db: sa.Connection, name: TableName) -> bool:
    def query(rows: sa.TableClause) -> Any:
        ids = sa.select(rows.c.increment_id).distinct().subquery("ids")
        has_receipt = sa.exists().where(receipts.c.increment_id == ids.c.increment_id)
        return sa.select(ids.c.increment_id).where(~has_receipt).limit(1)

    return bool(_rows(db, name, query))


def rows_by_increment(db: sa.Connection, name: TableName, low: int, high: int) -> dict[int, int]:
    def query(rows: sa.TableClause) -> Any:
        id = rows.c.increment_id
        return sa.select(id, sa.func.count()).where(id.between(low, high)).group_by(id)

    return {int(id): number for id, number in _rows(db, name, query)}


def is_elsewhere(db: sa.Connection, name: TableName, ids: Sequence[int]) -> bool:
    """A schema with receipts of its own is another target, or a copy."""
    schemas = [] if name.schema else server_of(db).target.namesakes(db, name.name)
    others = (one for one in schemas if not sa.inspect(db).has_table("etl_receipt_owner", one))
    return server_of(db).target.has_search_path and any(
        holder(db, TableName(one, name.name), ids) for one in others
    )


def _rows(db: sa.Connection, name: TableName, query: Any) -> Sequence[Any]:
    """No rows if the table is gone. The catalog is asked only if need be."""
    if str(name).islower() and (rows := tables.ask(db, query(tables.clause(name)))) is not None:
        return rows
    if (found := _spelled(db, name)) is None:
        return []
    if (rows := tables.ask(db, query(tables.clause(found)))) is None:
        raise Unreadable
    return rows


def _spelled(db: sa.Connection, name: TableName) -> TableName | None:
    try:
        return tables.spelled(db, name)
    except sa.exc.DBAPIError as error:
        if tables.may_pass(db, error):
            raise
        raise Unreadable from None  # MariaDB describes a table only to one who may read it
