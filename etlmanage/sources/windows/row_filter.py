"""`where=`: the condition that narrows a tracked table, in every read and every count."""

from __future__ import annotations

import re
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql.visitors import replacement_traverse

from etlmanage.errors import UsageError
from etlmanage.model.encoding import digest
from etlmanage.sources.windows.columns import detached

FilterSpec = str | sa.TextClause | sa.SQLColumnExpression[Any]

_WORD = re.compile(r"""'(?:[^']|'')*'|"[^"]*"|`[^`]*`|\w+|\S""")


def row_filter(given: FilterSpec, table: str | None) -> sa.ColumnElement[bool]:
    """The condition in parentheses. It adds no table to a query that reads `table`."""
    if isinstance(given, str) and given.strip():
        # A colon would begin a parameter, and a comment would swallow the parenthesis.
        given = sa.text(given.strip().replace(":", r"\:") + "\n")
    if isinstance(given, sa.TextClause):
        return sa.Grouping(given)
    if not isinstance(found := getattr(given, "expression", None), sa.ColumnElement):
        raise UsageError(
            f"where= takes a condition, not {given!r}. Write SQL, such as \"tenant = 'de'\", or a "
            'SQLAlchemy expression, such as orders.c.tenant == "de".'
        )
    condition: sa.ColumnElement[bool] = sa.Grouping(detached(found, of_table=table))
    if others := sa.select(condition).get_final_froms():
        raise UsageError(
            f"where= reads {others[0].description}, which is not the tracked table. Put that part "
            "into a subquery, or track a view that joins the two."
        )
    return condition


def fingerprint(condition: sa.ColumnElement[bool] | None) -> str:
    """What the ledger keeps of it, since it may hold personal data. Empty if there is none."""
    if condition is None:
        return ""
    condition = replacement_traverse(condition, {}, _in_order)
    try:
        text = str(condition.compile(compile_kwargs={"literal_binds": True}))
    except sa.exc.SQLAlchemyError as error:
        raise UsageError(
            f"A value in where= cannot be written as SQL ({error}). Give the condition as text."
        ) from None
    return digest(*_WORD.findall(text))[:16]  # so that its layout may change


def _in_order(element: Any, **_: Any) -> Any:
    """The values of an IN may come from a set, which has another order in each process."""
    if isinstance(element, sa.BindParameter) and element.expanding and element.value is not None:
        values = sorted(element.value, key=repr)
        return sa.bindparam(None, values, type_=element.type, expanding=True)
    return None
