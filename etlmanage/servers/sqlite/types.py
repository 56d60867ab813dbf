"""SQLite's columns. Each takes any value, and its declared type says what is meant by one."""

from __future__ import annotations

import re
from typing import Any

import sqlalchemy as sa

from etlmanage.servers.inserts import Field
from etlmanage.values.temporal.moments import DAY, since_epoch
from etlmanage.values.types import DOUBLE, ColumnType, Family

_COLUMNS = (
    'SELECT name, type, "notnull", pk, hidden FROM pragma_table_xinfo(?, ?) WHERE hidden <> 1'
)
# In the order of SQLite's own rules. Any other name has NUMERIC, which acts as INTEGER does.
_AFFINITY_BY_PART_OF_NAME = {
    "INT": Family.INTEGER,
    "CHAR|CLOB|TEXT": Family.TEXT,
    "BLOB|^$": Family.OTHER,
    "REAL|FLOA|DOUB": Family.FLOAT,
}
_FAMILY_BY_NAME = {
    "BOOL(EAN)?": Family.BOOLEAN,
    "NUMERIC|DECIMAL": Family.DECIMAL,
    "DATE(_CHAR)?": Family.DATE,
    "TIME(_CHAR)?": Family.TIME,
    "DATETIME(_CHAR)?|TIMESTAMP": Family.TIMESTAMP,
    "JSONB?": Family.JSON,
    "BLOB": Family.BYTES,
    r"\w*INT(EGER|\d)?": Family.INTEGER,
}
# A date is kept as text, so any year will do.
_EARLIEST = since_epoch(-(10**7))
_LATEST = since_epoch(10**7)


def fields(connection: sa.Connection, table: sa.TableClause) -> list[Field]:
    """Read a table's columns from the catalog."""
    rows = connection.exec_driver_sql(_COLUMNS, (table.name, table.schema))
    return [
        Field(
            name=name,
            type=_type_of(declared),
            is_key=place_in_key > 0,
            is_required=bool(is_required),
            is_computed=hidden > 1,  # 2 is virtual, 3 is stored
        )
        for name, declared, is_required, place_in_key, hidden in rows
    ]


def _type_of(declared: str) -> ColumnType:
    upper_case = declared.upper()
    affinity = _affinity(upper_case)
    family = _family(upper_case, affinity)
    limits = _limits(upper_case, family)
    return ColumnType(family=family, sql=declared, affinity=affinity, **limits)


def _affinity(declared: str) -> Family:
    for pattern, affinity in _AFFINITY_BY_PART_OF_NAME.items():
        if re.search(pattern, declared):
            return affinity
    return Family.INTEGER


def _family(declared: str, affinity: Family) -> Family:
    """Return what a type's name says that its values are, or else what its affinity says."""
    name = declared.partition("(")[0].strip()
    for pattern, family in _FAMILY_BY_NAME.items():
        if re.fullmatch(pattern, name):
            return family
    return affinity if affinity in (Family.TEXT, Family.FLOAT) else Family.OTHER


def _limits(declared: str, family: Family) -> dict[str, Any]:
    """Return the fields of a `ColumnType` that bound its values."""
    if family is Family.DECIMAL:
        sizes = [int(digits) for digits in re.findall(r"\d+", declared)]
        if not sizes:
            return {}
        return {"precision": sizes[0], "scale": sizes[1] if len(sizes) > 1 else 0}
    if family is Family.FLOAT:
        return {"precision": DOUBLE}
    if family in (Family.DATE, Family.TIMESTAMP):
        return {"scale": 9, "low": _EARLIEST, "high": _LATEST}
    if family is Family.TIME:
        return {"scale": 9, "high": DAY}
    return {}
