"""Counting the tracked table's rows in many windows by one statement."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from etlmanage.db import Database
from etlmanage.model.batches import batches
from etlmanage.servers.conditions import range_text

AT_ONCE = 200

Bounds = tuple[Any, Any]
"""Two numbers, or two of `TimeBound`."""


class Counts(NamedTuple):
    """Which rows are counted, and by which column."""

    table: sa.FromClause
    column: sa.ColumnElement[Any]
    row_filter: sa.ColumnElement[bool] | None
    is_indexed: bool


class _Statement(sa.Executable, sa.ClauseElement):
    """Written as text, because compiling a condition for each window takes longer than counting."""

    inherit_cache = False

    def __init__(self, counts: Counts, ranges: Sequence[Bounds], template: str) -> None:
        self.counts, self.ranges, self.template = counts, ranges, template


@compiles(_Statement)
def _spell(statement: _Statement, compiler: SQLCompiler, **options: Any) -> str:
    counts, ranges = statement.counts, statement.ranges
    rows = compiler.process(counts.table, asfrom=True, literal_binds=True) + " WHERE"
    if counts.row_filter is not None:
        rows += f" {compiler.process(counts.row_filter, literal_binds=True)} AND"
    column = compiler.process(counts.column, literal_binds=True)
    spelled = partial(range_text, compiler.dialect, statement.template, column)
    conditions = [spelled(*bounds) for bounds in ranges]
    if counts.is_indexed or len(conditions) == 1:
        parts = (f"SELECT {n}, count(*) FROM {rows} {sql}" for n, sql in enumerate(conditions))
        return " UNION ALL ".join(parts)
    span = spelled(min(start for start, _ in ranges), max(end for _, end in ranges))
    parts = (f"count(CASE WHEN {sql} THEN 1 END)" for sql in conditions)  # one scan for all
    return f"SELECT 0, {', '.join(parts)} FROM {rows} {span}"


def count(
    database: Database, counts: Counts, ranges: Sequence[Bounds], notes: list[Any]
) -> list[int]:
    """`notes` are the server's, and last for a run."""
    found: list[int] = []
    server = database.server
    with database.connection() as connection:
        for some in batches(ranges, AT_ONCE):
            template = server.time_between()
            if counts.is_indexed and not isinstance(some[0][0], int):
                template = server.time_to_count(
                    connection, counts.table, counts.column, some, notes
                )
            rows = connection.execute(_Statement(counts, some, template)).all()
            found += map(int, chain.from_iterable(row[1:] for row in sorted(rows)))
    return found
