"""Joins that find each row in the key's index.

Left alone, the planner hashes the whole table to find a tenth of it, since it fears random reads.
An update makes those reads anyway.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import array

_FEW_KEYS = 1000
"""Too few to be worth a look at the catalog."""
# Without the index, such a join would scan the table for each key. The index may not serve a small
# table, one with children or row security, or text, whose collation may be another.
_INDEX_SERVES = """
    SELECT reltuples > %(keys)s AND relkind = 'r' AND NOT relhassubclass AND NOT relrowsecurity
       AND (SELECT bool_and(typcategory IN ('N', 'D') OR typname = 'uuid')
            FROM pg_attribute JOIN pg_type ON pg_type.oid = atttypid
            WHERE attrelid = pg_class.oid AND attname = ANY(%(key)s))
    FROM pg_class WHERE oid = to_regclass(%(table)s)
"""


def by_index(
    db: sa.Connection, table: sa.TableClause, staged: sa.TableClause, key: Sequence[str], keys: int
) -> list[sa.ColumnElement[bool]] | None:
    """See `Loading.by_index`. `= ANY` is an equality that cannot be hashed."""
    if keys < _FEW_KEYS:
        return None
    name = db.dialect.identifier_preparer.format_table(table).replace("%%", "%")
    given: dict[str, Any] = {"keys": keys, "key": [str(column) for column in key], "table": name}
    if not db.exec_driver_sql(_INDEX_SERVES, given).scalar():
        return None
    return [table.c[column] == sa.any_(array([staged.c[column]])) for column in key]
