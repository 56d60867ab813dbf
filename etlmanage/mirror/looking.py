"""Whether a table has changed, found out with one scan of each side. Nothing is written."""

from __future__ import annotations

from collections.abc import Sequence

from etlmanage.mirror.copies import Copy
from etlmanage.mirror.originals import original_of
from etlmanage.mirror.source import Work
from etlmanage.model.frozen import frozen


@frozen
class Look:
    has_changed: bool
    dropped_columns: Sequence[str]
    rows: int | None = None
    """The rows in the source. None if there is work to do, however many they are."""
    rows_in_target: int = 0


def look_at(work: Work, *, must_load: bool) -> Look:
    """Compare a table with its copy. With `must_load` only their shapes, since a load follows."""
    sides = work.sides
    table = work.table
    with (
        sides.read_source([table.origin]) as source,
        original_of(sides.source, source, table) as original,
    ):
        shape = original.shape(sides.target.database)
        with sides.read_target() as target:
            copy = Copy(target.connection, table, sides.source.server.name)
            needs_ddl = copy.alteration(shape, work.ownership).is_needed
            dropped = copy.dropped_columns(shape, table.excluded) if copy.exists else []
            if must_load or needs_ddl:
                return Look(has_changed=True, dropped_columns=dropped)
            is_complete = not copy.completion(shape)
            copied, holdings = copy.survey()
        totals = original.totals()
    # Rows that carry no id, or the wrong one, are not what consumers have been told of.
    is_as_recorded = holdings == work.ownership.on_record and holdings.rows == copied.rows
    return Look(
        has_changed=not (totals == copied and is_as_recorded and is_complete),
        dropped_columns=dropped,
        rows=totals.rows,
        rows_in_target=copied.rows,
    )
