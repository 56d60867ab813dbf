"""What a column can hold, as far as SQLAlchemy's reflection tells."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import sqlalchemy as sa
from sqlalchemy.types import TypeEngine

from etlmanage.values.types import DOUBLE, SINGLE, ColumnType, Family

_SIMPLE = {
    sa.Boolean: Family.BOOLEAN,
    sa.Uuid: Family.UUID,
    sa.JSON: Family.JSON,
    sa.Date: Family.DATE,
}
_BY_VALUE: dict[type, Family] = {bytes: Family.BYTES, timedelta: Family.INTERVAL}
"""The dialects' types for these have no public base class."""


def _kind_of_value(kind: TypeEngine[Any]) -> type:
    try:
        return kind.python_type
    except NotImplementedError:
        return object


def type_of(kind: Any, **known: Any) -> ColumnType:
    """`known` are facts that take the place of what reflection gives."""
    return ColumnType(**{"sql": _spelled(kind), **_facts(kind), **known})


def _spelled(kind: Any) -> str:
    sizes = (getattr(kind, name, None) for name in ("length", "precision", "scale"))
    listed = ", ".join(str(size) for size in sizes if size is not None)
    name = "" if isinstance(kind, sa.types.NullType) else kind.__visit_name__.upper()
    return f"{name}({listed})" if listed else name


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
    if isinstance(kind, sa.Enum):
        return {"family": Family.TEXT, "labels": frozenset(kind.enums)}
    if isinstance(kind, sa.String):
        # A TEXT's length is no limit: SQL Server's catalog gives that of the pointer to it.
        length = None if isinstance(kind, sa.Text) else kind.length
        is_padded = isinstance(kind, (sa.CHAR, sa.NCHAR))
        return {"family": Family.TEXT, "length": length, "is_padded": is_padded}
    if isinstance(kind, (sa.BINARY, sa.VARBINARY)):
        is_padded = isinstance(kind, sa.BINARY)
        return {"family": Family.BYTES, "length": kind.length, "is_padded": is_padded}
    if (family := _BY_VALUE.get(_kind_of_value(kind))) is not None:
        return {"family": family}
    if isinstance(kind, sa.DateTime):
        family = Family.INSTANT if kind.timezone else Family.TIMESTAMP
        return {"family": family, "scale": getattr(kind, "precision", None)}
    if isinstance(kind, sa.Time):
        family = Family.TIME_WITH_ZONE if kind.timezone else Family.TIME
        return {"family": family, "scale": getattr(kind, "precision", None)}
    if isinstance(kind, sa.ARRAY):
        return {"family": Family.ARRAY, "element": type_of(kind.item_type), "has_dimensions": True}
    return {"family": next((_SIMPLE[k] for k in _SIMPLE if isinstance(kind, k)), Family.OTHER)}
