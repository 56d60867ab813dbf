"""What a column can hold, as far as SQLAlchemy's reflection tells."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from etlmanage.writing.types import DOUBLE, SINGLE, ColumnType, Family

_SIMPLE = {
    sa.Boolean: Family.BOOLEAN,
    sa.Uuid: Family.UUID,
    sa.JSON: Family.JSON,
    sa.Date: Family.DATE,
    sa.Interval: Family.INTERVAL,
}


def type_of(kind: Any) -> ColumnType:
    return ColumnType(sql=type(kind).__name__, **_facts(kind))


def _facts(kind: Any) -> dict[str, Any]:
    # Oracle's NUMBER is both an Integer and a Numeric.
    if isinstance(kind, sa.Integer) and getattr(kind, "scale", 0) == 0:
        return {"family": Family.INTEGER}
    if isinstance(kind, sa.Float):
        return {
            "family": Family.FLOAT,
            "precision": SINGLE if isinstance(kind, sa.REAL) else DOUBLE,
        }
    if isinstance(kind, sa.Numeric):
        return {"family": Family.DECIMAL, "precision": kind.precision, "scale": kind.scale}
    if isinstance(kind, sa.String):
        # A TEXT's length is no limit: SQL Server's catalog gives that of the pointer to it.
        length = None if isinstance(kind, sa.Text) else kind.length
        is_padded = isinstance(kind, (sa.CHAR, sa.NCHAR))
        return {"family": Family.TEXT, "length": length, "is_padded": is_padded}
    if isinstance(kind, (sa.LargeBinary, sa.BINARY, sa.VARBINARY)):
        return {"family": Family.BYTES}
    if isinstance(kind, sa.DateTime):
        return {"family": Family.INSTANT if kind.timezone else Family.TIMESTAMP}
    if isinstance(kind, sa.Time):
        return {"family": Family.TIME_WITH_ZONE if kind.timezone else Family.TIME}
    if isinstance(kind, sa.ARRAY):
        return {"family": Family.ARRAY, "element": type_of(kind.item_type)}
    return {"family": next((_SIMPLE[k] for k in _SIMPLE if isinstance(kind, k)), Family.OTHER)}
