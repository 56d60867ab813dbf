"""Checking that windows can be cut by a column, before anything about it goes on record."""

from __future__ import annotations

from typing import Any

from sqlalchemy import ColumnElement, select
from sqlalchemy.exc import DBAPIError

from etlmanage.db import Database
from etlmanage.errors import SourceError
from etlmanage.servers.probe import ColumnFacts, Probe, Shape


def inspect_column(
    probe: Probe,
    column: ColumnElement[Any],
    *,
    name: str,
    row_filter: ColumnElement[bool] | None,
    numbers: bool,
) -> ColumnFacts:
    """Ask the source what the column holds. Raises SourceError if windows would miss a row."""
    facts = probe.facts(column, numbers=numbers)
    if facts.stray:  # before NULL, for which MariaDB may take a zero date
        raise stray_value_error(name, facts.stray)
    if facts.shape is Shape.OTHER:
        raise SourceError(
            f"{name} is {facts.shape.value} (on SQLite, a time is ISO text in "
            "every row), so it does not show which rows are new. Track a column with the "
            "time of writing or a rising id, and add one if there is none. Or pass all "
            "keys to job.items(name, keys), which hands out each key once."
        )
    if row_filter is not None:
        _try_filter(probe, column, row_filter)
    if _has_nulls(probe, column, row_filter):
        raise stray_value_error(name, "NULL")
    return facts


def stray_value_error(column_name: str, value: str) -> SourceError:
    """The error for a value, as SQL spells it, that no window can hold."""
    if len(value) >= 80:
        value = f"{value[:70]}..."
    if value == "NULL":
        example = "updated_at"
        rule = ""
    else:
        example = f"sa.func.nullif(updated_at, sa.literal_column({value!r}))"
        rule = " (a number must be finite and a date exist; on SQLite, ISO text in every row)"
    return SourceError(
        f"{column_name} is {value} in at least one row, which no window would ever "
        f"hold{rule}. Give those rows the value that a new row would get, or their true one "
        "and then replay its window if that lies below the mark. Or track an expression such "
        f"as sa.func.coalesce({example}, created_at), where "
        'updated_at, created_at = sa.table("orders", sa.column("updated_at"), '
        'sa.column("created_at")).c. '
        "If the job has run before, that needs an etlmanage reset."
    )


def _try_filter(probe: Probe, column: ColumnElement[Any], row_filter: ColumnElement[bool]) -> None:
    try:
        probe.value(select(column).where(row_filter).limit(0))
    except DBAPIError as error:
        raise SourceError(
            f"The source cannot apply where= ({Database.reason(error)}). Correct it: it is what "
            "would follow WHERE in a query of the tracked table."
        ) from None


def _has_nulls(
    probe: Probe, column: ColumnElement[Any], row_filter: ColumnElement[bool] | None
) -> bool:
    # Ordered, or a planner that expects a NULL early on would scan the table for it.
    query = select(column.is_(None)).where(column.is_(None)).order_by(column).limit(1)
    if row_filter is not None:
        query = query.where(row_filter)
    return probe.value(query) is not None
