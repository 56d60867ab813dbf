"""Counting rows by their holder: the increment whose id is in their `increment_id`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import sqlalchemy as sa

from etlmanage.model.batches import batches
from etlmanage.model.rows_taken import RowsTaken, RowsTakenById
from etlmanage.targets.sql import receipts

NOBODY = 0
"""Stands for NULL as a row's holder."""

_PAGE = 10_000


def rows_by_holder(
    connection: sa.Connection, holder: sa.ColumnElement[Any], *conditions: Any
) -> Iterator[tuple[int, int]]:
    """Yield each holder with its number of rows, by rising id.

    They are read in pages, since not every driver streams.
    """
    counts = sa.select(holder, sa.func.count()).where(holder.is_not(None), *conditions)
    first_page = counts.group_by(holder).order_by(holder).limit(_PAGE)
    query = first_page
    while True:
        page = connection.execute(query).all()
        for id, rows in page:
            yield int(id), rows
        if len(page) < _PAGE:
            return
        last_id = page[-1][0]
        query = first_page.where(holder > last_id)


def without_generations(rows: Mapping[int, int]) -> RowsTakenById:
    """Turn counts by holder into rows taken, whose generations are yet to be read."""
    return RowsTakenById((id, RowsTaken(generation=0, rows=rows[id])) for id in sorted(rows))


def with_generations(
    connection: sa.Connection, taken: RowsTakenById, *, leave_out: int = NOBODY
) -> RowsTakenById:
    """Fill in each holder's generation from its receipt, which the ledger may lag behind.

    A holder without a receipt is left out: its rows were nobody's.
    """

    def entries() -> Iterator[tuple[int, RowsTaken]]:
        for batch in batches(id for id in taken if id not in (NOBODY, leave_out)):
            for id, generation in sorted(receipts.generations(connection, batch).items()):
                yield id, RowsTaken(generation=max(generation, 1), rows=taken[id].rows)

    return RowsTakenById(entries())
