"""Joins that find each row in the key's index.

Left alone, the planner hashes the whole table to find a tenth of it, since it rates random reads
as costly. An update makes those reads anyway.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import array

from etlmanage.servers.postgresql.names import qualified_name

_FEWEST_ROWS = 1000
"""Fewer staged rows than this are not worth a query of the catalog."""
# Without the index, such a join would scan the table for each key. The index may not serve a small
# table, one with children or row security, or text, whose collation may be another.
_INDEX_SERVES = """
    SELECT reltuples > %(keys)s AND relkind = 'r' AND NOT relhassubclass AND NOT relrowsecurity
       AND (SELECT bool_and(typcategory IN ('N', 'D') OR typname = 'uuid')
            FROM pg_attribute JOIN pg_type ON pg_type.oid = atttypid
            WHERE attrelid = pg_class.oid AND attname = ANY(%(key)s))
    FROM pg_class WHERE oid = to_regclass(%(table)s)
"""


def index_is_faster(
    connection: sa.Connection, table: sa.TableClause, key: Sequence[str], *, staged_rows: int
) -> bool:
    """Whether so many staged rows are best looked up one by one in the index on `key`."""
    if staged_rows < _FEWEST_ROWS:
        return False
    parameters: dict[str, Any] = {
        "keys": staged_rows,
        "key": [str(column) for column in key],
        "table": qualified_name(connection, table),
    }
    return bool(connection.exec_driver_sql(_INDEX_SERVES, parameters).scalar())


def join_by_index(
    table: sa.TableClause, staged: sa.TableClause, key: Sequence[str]
) -> list[sa.ColumnElement[bool]]:
    """Return the conditions of such a join. `= ANY` is an equality that cannot be hashed."""
    return [table.c[column] == sa.any_(array([staged.c[column]])) for column in key]
