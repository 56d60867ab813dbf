"""Counting the tracked table's rows in many windows by one statement."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from etlmanage.db import Database
from etlmanage.errors import DatabaseError
from etlmanage.ledger.rows import batches
from etlmanage.servers.conditions import range_text

AT_ONCE = 200

Bounds = tuple[Any, Any]
"""Two numbers, or two of `TimeBound`."""

log = logging.getLogger("etlmanage")


class _Counts(sa.Executable, sa.ClauseElement):
    """Written as text, because compiling a condition for each window takes longer than counting."""

    inherit_cache = False

    def __init__(
        self, table: Any, column: Any, ranges: Sequence[Bounds], is_indexed: bool, template: str
    ) -> None:
        self.template = template
        self.table, self.column, self.ranges, self.is_indexed = table, column, ranges, is_indexed


@compiles(_Counts)
def _spell(counts: _Counts, compiler: SQLCompiler, **options: Any) -> str:
    table = compiler.process(counts.table, asfrom=True, literal_binds=True)
    column, ranges = compiler.process(counts.column, literal_binds=True), counts.ranges
    spelled = partial(range_text, compiler.dialect, counts.template, column)
    each = [spelled(*one) for one in ranges]
    if counts.is_indexed or len(each) == 1:
        parts = (f"SELECT {n}, count(*) FROM {table} WHERE {one}" for n, one in enumerate(each))
        return " UNION ALL ".join(parts)
    span = spelled(min(a for a, _ in ranges), max(b for _, b in ranges))
    parts = (f"count(CASE WHEN {one} THEN 1 END)" for one in each)  # one scan for all
    return f"SELECT 0, {', '.join(parts)} FROM {table} WHERE {span}"


def count(
    database: Database,
    table: sa.FromClause,
    column: sa.ColumnElement[Any],
    ranges: Sequence[Bounds],
    *,
    is_indexed: bool,
    seconds: float | None,
    notes: list[Any],
) -> list[int] | None:
    """None if a statement failed, or took longer than `seconds`."""
    found: list[int] = []
    server = database.server
    try:
        with database.connection() as connection:
            for some in batches(ranges, AT_ONCE):
                with server.time_limit(connection, seconds):
                    template = server.time_between()
                    if is_indexed and not isinstance(some[0][0], int):
                        template = server.time_to_count(connection, table, column, some, notes)
                    counts = _Counts(table, column, some, is_indexed, template)
                    rows = connection.execute(counts).all()
                found += map(int, chain.from_iterable(row[1:] for row in sorted(rows)))
    except DatabaseError as error:
        log.info("A count of the source's rows is left out. %s", error)
        return None
    return found
