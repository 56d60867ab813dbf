"""SQL that goes into a statement exactly as it is.

SQLAlchemy reads `:name` and `%(name)s` in a text as parameters, even inside a quoted name. It puts
these pieces in only after it has looked for those.
"""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa


class _Unescaped(str):
    """A dialect doubles the backslashes in what it takes for a literal. Here they stay."""

    def replace(self, *_: Any, **__: Any) -> str:
        return self


class _Sql(sa.types.UserDefinedType[Any]):
    cache_ok = True

    def literal_processor(self, dialect: sa.Dialect) -> Any:
        return _Unescaped


def expression(sql: str) -> sa.ColumnElement[Any]:
    """`sql` must be as the driver takes it: see `for_driver`."""
    return sa.bindparam(None, sql, type_=_Sql(), literal_execute=True)


def from_clause(sql: str) -> sa.TextClause:
    origin = sa.bindparam("etlmanage_from", sql, type_=_Sql(), literal_execute=True)
    return sa.text(":etlmanage_from").bindparams(origin)


def for_driver(dialect: sa.Dialect, sql: str) -> str:
    """Double each percent sign, if the driver marks parameters with it. Quoting a name does too."""
    return sql.replace("%", "%%") if _doubles_percent(dialect) else sql


def for_people(dialect: sa.Dialect, sql: str) -> str:
    """Undo `for_driver`."""
    return sql.replace("%%", "%") if _doubles_percent(dialect) else sql


def _doubles_percent(dialect: sa.Dialect) -> bool:
    return "%%" in dialect.identifier_preparer.quote_identifier("%")
