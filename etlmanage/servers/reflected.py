"""What a column can hold, as far as SQLAlchemy's reflection tells."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import sqlalchemy as sa
from sqlalchemy.types import TypeEngine

from etlmanage.values.types import DOUBLE, SINGLE, ColumnType, Family

_FAMILY_BY_CLASS = {
    sa.Boolean: Family.BOOLEAN,
    sa.Uuid: Family.UUID,
    sa.JSON: Family.JSON,
    sa.Date: Family.DATE,
}
# The dialects' types for these have no public base class.
_FAMILY_BY_PYTHON_TYPE: dict[type, Family] = {bytes: Family.BYTES, timedelta: Family.INTERVAL}


def type_of(kind: Any, **known: Any) -> ColumnType:
    """Describe a type that SQLAlchemy has reflected. Facts in `known` override what it says."""
    facts = {"sql": _sql_name(kind), **_facts(kind), **known}
    return ColumnType(**facts)


def _sql_name(kind: Any) -> str:
    """Spell a type with its sizes, such as `NUMERIC(10, 2)`."""
    name = "" if isinstance(kind, sa.types.NullType) else kind.__visit_name__.upper()
    sizes = [getattr(kind, attribute, None) for attribute in ("length", "precision", "scale")]
    arguments = ", ".join(str(size) for size in sizes if size is not None)
    return f"{name}({arguments})" if arguments else name


def _facts(kind: Any) -> dict[str, Any]:
    """Return the fields of a `ColumnType` that follow from a reflected type."""
    # Oracle's NUMBER is both an Integer and a Numeric.
    if isinstance(kind, sa.Integer) and getattr(kind, "scale", 0) == 0:
        return {"family": Family.INTEGER}
    if isinstance(kind, sa.Float):
        precision = SINGLE if isinstance(kind, sa.REAL) else DOUBLE
        return {"family": Family.FLOAT, "precision": precision}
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
    python_type = _python_type(kind)
    if python_type in _FAMILY_BY_PYTHON_TYPE:
        return {"family": _FAMILY_BY_PYTHON_TYPE[python_type]}
    if isinstance(kind, sa.DateTime):
        family = Family.INSTANT if kind.timezone else Family.TIMESTAMP
        return {"family": family, "scale": getattr(kind, "precision", None)}
    if isinstance(kind, sa.Time):
        family = Family.TIME_WITH_ZONE if kind.timezone else Family.TIME
        return {"family": family, "scale": getattr(kind, "precision", None)}
    if isinstance(kind, sa.ARRAY):
        return {"family": Family.ARRAY, "element": type_of(kind.item_type), "has_dimensions": True}
    for type_class, family in _FAMILY_BY_CLASS.items():
        if isinstance(kind, type_class):
            return {"family": family}
    return {"family": Family.OTHER}


def _python_type(kind: TypeEngine[Any]) -> type:
    try:
        return kind.python_type
    except NotImplementedError:
        return object
