"""`where=`: the condition that narrows a tracked table, in every read and every count."""

from __future__ import annotations

import re
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql.visitors import replacement_traverse

from etlmanage.errors import UsageError
from etlmanage.model.encoding import digest
from etlmanage.sources.columns import detached

FilterSpec = str | sa.TextClause | sa.SQLColumnExpression[Any]

_TOKEN = re.compile(r"""'(?:[^']|'')*'|"[^"]*"|`[^`]*`|\w+|\S""")
"""A token of SQL: something in quotes, a word, or any other character but a space."""


def row_filter(given: FilterSpec, table: str | None) -> sa.ColumnElement[bool]:
    """Turn `where=` into a condition in parentheses. It adds no table to a query of `table`."""
    if isinstance(given, str) and given.strip():
        # A colon would begin a parameter, and a comment would swallow the parenthesis.
        given = sa.text(given.strip().replace(":", r"\:") + "\n")
    if isinstance(given, sa.TextClause):
        return sa.Grouping(given)
    expression = getattr(given, "expression", None)
    if not isinstance(expression, sa.ColumnElement):
        raise UsageError(
            f"where= takes a condition, not {given!r}. Write SQL, such as \"tenant = 'de'\", or a "
            'SQLAlchemy expression, such as orders.c.tenant == "de".'
        )
    condition: sa.ColumnElement[bool] = sa.Grouping(detached(expression, of_table=table))
    if other_tables := sa.select(condition).get_final_froms():
        raise UsageError(
            f"where= reads {other_tables[0].description}, which is not the tracked table. Put that "
            "part into a subquery, or track a view that joins the two."
        )
    return condition


def fingerprint(condition: sa.ColumnElement[bool] | None) -> str:
    """A digest of the condition, or "" if there is none.

    The ledger keeps only this, since the condition may hold personal data.
    """
    if condition is None:
        return ""
    condition = replacement_traverse(condition, {}, _with_sorted_values)
    try:
        text = str(condition.compile(compile_kwargs={"literal_binds": True}))
    except sa.exc.SQLAlchemyError as error:
        raise UsageError(
            f"A value in where= cannot be written as SQL ({error}). Give the condition as text."
        ) from None
    return digest(*_TOKEN.findall(text))[:16]  # so that its layout may change


def _with_sorted_values(element: Any, **_: Any) -> Any:
    """Sort the values of an IN. They may come from a set, whose order differs by process."""
    if isinstance(element, sa.BindParameter) and element.expanding and element.value is not None:
        values = sorted(element.value, key=repr)
        return sa.bindparam(None, values, type_=element.type, expanding=True)
    return None
