"""Counting the tracked table's rows in many windows by one statement."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from etlmanage.db import Database
from etlmanage.model.batches import batches
from etlmanage.model.frozen import frozen
from etlmanage.servers.conditions import range_text

_RANGES_AT_ONCE = 200

Bounds = tuple[Any, Any]
"""A range's start and end: two numbers, or two of `TimeBound`."""


@frozen
class RowsToCount:
    """Which rows are counted, and by which column."""

    table: sa.FromClause
    column: sa.ColumnElement[Any]
    row_filter: sa.ColumnElement[bool] | None
    is_indexed: bool


class _CountStatement(sa.Executable, sa.ClauseElement):
    """Counts the rows in each range. A row of its result has a number to sort by, and counts.

    It is written as text, because compiling a condition for each window takes longer than counting.
    """

    inherit_cache = False

    def __init__(self, rows: RowsToCount, ranges: Sequence[Bounds], template: str) -> None:
        self.rows = rows
        self.ranges = ranges
        self.template = template
        """The server's condition for a range of times."""


@compiles(_CountStatement)
def _compile_count(statement: _CountStatement, compiler: SQLCompiler, **options: Any) -> str:
    rows = statement.rows
    table = compiler.process(rows.table, asfrom=True, literal_binds=True)
    from_where = f"FROM {table} WHERE"
    if rows.row_filter is not None:
        from_where += f" {compiler.process(rows.row_filter, literal_binds=True)} AND"
    column = compiler.process(rows.column, literal_binds=True)

    def in_range(start: Any, end: Any) -> str:
        return range_text(compiler.dialect, statement.template, column, start, end)

    conditions = [in_range(start, end) for start, end in statement.ranges]
    if rows.is_indexed or len(conditions) == 1:
        return " UNION ALL ".join(
            f"SELECT {number}, count(*) {from_where} {condition}"
            for number, condition in enumerate(conditions)
        )
    # Without an index, one scan serves all ranges.
    counts = ", ".join(f"count(CASE WHEN {condition} THEN 1 END)" for condition in conditions)
    first_start = min(start for start, _ in statement.ranges)
    last_end = max(end for _, end in statement.ranges)
    return f"SELECT 0, {counts} {from_where} {in_range(first_start, last_end)}"


def count(
    database: Database, rows: RowsToCount, ranges: Sequence[Bounds], server_notes: list[Any]
) -> list[int]:
    """Count the rows in each range. In `server_notes` the server keeps what it learns in a run."""
    counts: list[int] = []
    server = database.server
    with database.connection() as connection:
        for batch in batches(ranges, _RANGES_AT_ONCE):
            first_start, _ = batch[0]
            if rows.is_indexed and not isinstance(first_start, int):
                template = server.time_range_template_for_counts(
                    connection, rows.table, rows.column, batch, server_notes
                )
            else:
                template = server.time_range_template()
            result = connection.execute(_CountStatement(rows, batch, template)).all()
            for _number, *row_counts in sorted(result):
                counts += map(int, row_counts)
    return counts
