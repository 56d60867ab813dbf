"""The table of the increments that a replay, a retraction or a skip has changed."""

from __future__ import annotations

from etlmanage.cli.shared import columns, output
from etlmanage.model.records import IncrementRecord, bound_text
from etlmanage.monitor.reports import Row
from etlmanage.secrets.masking import shown

_MAX_ROWS = 10


def say_increments(title: str, records: list[IncrementRecord]) -> None:
    """Print increments under a title. Of many, only both ends are shown, which give the range."""
    output.say(f"{title}:", style="bold")
    rows = [_as_row(record) for record in records]
    if len(rows) > _MAX_ROWS:
        first_rows = rows[: _MAX_ROWS - 2]
        left_out = len(rows) - len(first_rows) - 1
        rows = [*first_rows, _ellipsis_row(rows[0], left_out), rows[-1]]
    row_count = columns.count_column("rows", "count_output")
    output.table(rows, [columns.ID, *columns.job_or_source(rows), columns.PIECE, row_count])


def _as_row(record: IncrementRecord) -> Row:
    """Give a record the names of etl_increments, as far as the table shows them."""
    return {
        "id": record.id or None,
        "job": shown(record.job),
        "work_item": record.work_item,
        "source": shown(record.source) if record.source else None,
        "item_key": record.piece.item_key,
        "range_start": None if record.start is None else bound_text(record.start),
        "range_end": None if record.end is None else bound_text(record.end),
        "upstream_id": record.piece.upstream_id,
        "count_output": record.count_output,
    }


def _ellipsis_row(first: Row, left_out: int) -> Row:
    """Make the row that stands for those left out. It has the job and source of the first."""
    return {
        **first,
        "id": None,
        "item_key": f"({left_out:,} more)",
        "range_start": None,
        "upstream_id": None,
        "count_output": 0,
    }
