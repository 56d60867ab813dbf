"""The report views of schema/, typed so that every server's rows come back alike."""

from __future__ import annotations

import re
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Date,
    Dialect,
    Double,
    TableClause,
    Text,
    TypeDecorator,
    column,
    table,
)

from etlmanage.db.types import UtcTime


class _Whole(TypeDecorator[int]):
    """An integer, also where a server returns a sum as a decimal."""

    impl = BigInteger
    cache_ok = True

    def process_result_value(self, value: Any, dialect: Dialect) -> int | None:
        return None if value is None else int(value)


class _Seconds(TypeDecorator[float]):
    """A duration, to the millisecond."""

    impl = Double
    cache_ok = True

    def result_processor(self, dialect: Dialect, coltype: object) -> Any:
        return lambda value: None if value is None else round(float(value), 3)


# A column's name says its type: the first pattern that it matches counts.
_TYPES: dict[str, Any] = {
    r"is_\w+": Boolean(),
    r"\w+_(at|since)|time_\w+|as_of": UtcTime(),
    r"day": Date(),
    r"expect_seconds": _Whole(),
    r"\w+_seconds": _Seconds(),
    r"external_id": Text(),
    r"(\w+_)?(id|runs|increments|bytes)|(count|offset)_\w+|attempts?|failures|generation|pid|place"
    r"|return_code|resumed_by|precedence|file_size|behind_offsets|\w*rows\w*|\w+_percent": _Whole(),
    r"\w+": Text(),
}
_COUNTS = "count_input count_output count_updated count_rejected count_deleted"

ALL: list[TableClause] = []


def names(view: TableClause) -> list[str]:
    return view.c.keys()


def _type_of(column_name: str) -> Any:
    return next(kind for pattern, kind in _TYPES.items() if re.fullmatch(pattern, column_name))


def _view(view_name: str, column_names: str) -> TableClause:
    """Describe a view, and add it to `ALL`."""
    view = table(view_name, *(column(name, _type_of(name)) for name in column_names.split()))
    ALL.append(view)
    return view


instances = _view(
    "etl_instances",
    f"""id job work_item version status return_code message host pid guid parent_id root_id
    started_at ended_at {_COUNTS} duration_seconds day is_step is_open resumed_by params
    external_id command os_user parent_guid root_guid peak_memory_bytes traceback job_id log""",
)
increments = _view(
    "etl_increments",
    f"""id job work_item source status range_start range_end item_key instance_id attempts {_COUNTS}
    counters source_kind action message reason time_start time_end offset_start offset_end
    file_path file_size content_hash upstream_id generation is_retracted position created_at
    started_at ended_at duration_seconds job_id source_id source_rows source_rows_now target_rows
    target_rows_now rows_taken verified_at""",
)
attempts = _view(
    "etl_attempts", "increment_id job work_item attempt instance_id started_at ended_at message"
)
requests = _view(
    "etl_requests",
    "id job work_item action increment_id instance_id reason requested_by requested_at job_id",
)
skipped_items = _view(
    "etl_skipped_items", "instance_id job work_item increment_id place item error"
)
open_work = _view(
    "etl_open_work",
    """job work_item open_increments failed_increments time_start offset_start job_id source_id
    missing_since lost_increments""",
)
freshness = _view("etl_freshness", "family_id job_id source_id as_of precedence")
awaited_sources = _view(
    "etl_awaited_sources", "source_id awaited_job awaited_source_id awaited_family_id"
)
stopped = _view("etl_stopped", "family_id job_id source_id")
blocked = _view(
    "etl_blocked",
    "job work_item blocked_by blocked_by_work_item is_first_cause job_id blocked_by_id",
)
sources = _view(
    "etl_sources",
    """job work_item source kind tracked_by time_mark offset_mark behind_seconds behind_offsets
    waiting_increments open_increments failed_increments held_by held_since waits_for
    recount_percent recounted_at source_id job_id family_id as_of is_current""",
)
job_status = _view(
    "etl_job_status",
    """job work_item status last_instance_id last_started_at last_ended_at message last_success_id
    last_success_at unresolved_runs open_increments failed_increments time_mark behind_seconds
    behind_offsets waiting_increments held_since waits_for
    recount_percent expect_seconds is_overdue retired_at job_id last_success_seconds
    last_success_rows last_success_rejected_rows as_of blocked_by""",
)
findings = _view(
    "etl_findings",
    """id job work_item source kind message move is_stop increment_id table_name instance_id
    found_at job_id family_id source_id""",
)
waits = _view("etl_waits", "increment_id awaited_id awaited_job")
lineage = _view(
    "etl_lineage",
    """increment_id job work_item source source_kind status range_start range_end item_key
    file_path instance_id version ended_at generation count_output upstream_id upstream_job
    is_stale awaited_jobs""",
)
daily_trend = _view(
    "etl_daily_trend",
    f"job work_item day runs failures total_seconds avg_seconds max_seconds {_COUNTS} job_id",
)
failures = _view(
    "etl_failures",
    """id job work_item status return_code message started_at ended_at is_open resumed_by version
    host job_id""",
)
slowest = _view(
    "etl_slowest",
    "job work_item runs avg_seconds max_seconds recent_seconds earlier_seconds job_id",
)
gaps = _view(
    "etl_gaps",
    """job work_item source status increment_id range_start range_end item_key reason time_start
    time_end offset_start offset_end job_id""",
)
