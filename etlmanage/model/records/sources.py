"""The record of a source, and the bounds of its windows."""

from __future__ import annotations

from datetime import datetime

from etlmanage.model.frozen import frozen
from etlmanage.model.records.jobs import job_label
from etlmanage.model.records.words import SourceKind

Bound = datetime | int
"""One end of a window: an aware time, or an offset."""


@frozen
class SourceRecord:
    """A named input. For windows, `start` to `frontier` is what has been handed out."""

    id: int
    job_id: int
    name: str
    kind: SourceKind
    tracked_by: str | None = None
    upstream_job: str | None = None
    upstream_work_item: str | None = None
    upstream_source: str | None = None
    timezone: str | None = None
    size: str | None = None
    start: Bound | None = None
    frontier: Bound | None = None
    end: Bound | None = None
    candidate_end: str | None = None
    candidate_waits_for: str | None = None
    held_by: str | None = None
    held_since: datetime | None = None
    missing_folder: str | None = None
    nearest_folder: str | None = None
    asked_by: int | None = None
    scan_from: int = 0
    address: str | None = None
    """The address of its database, without secrets."""
    places: str | None = None
    """The `Places` of its database."""
    script_start: str | None = None
    """The `start` that the script gave last."""
    row_filter: str | None = None
    """A digest of `where=`, which is empty without one. None until a run has stored it."""
    copies: str | None = None
    """JSON: by table, the key and the columns that a plain copy last wrote there."""
    uncompared: str | None = None
    """JSON: the columns that may change in the last loaded row, since an `accept`."""
    was_table: bool = False
    """Whether a mirror's `tracked_by` has been a table, so that patterns go on matching it."""
    columns_seen: str | None = None
    """JSON: all columns of a mirror's table in the last run, if some of them were excluded."""
    recount: str | None = None
    """A `RecountState`."""
    recount_percent: int | None = None
    reset: str | None = None
    """JSON: the options of a reset that waits for a run."""
    verify: str | None = None
    """JSON: the range, if any, of a verify that waits for a run."""
    verify_begun: bool = False
    """Whether a run is at that verify, or has ended during it."""
    was_named: str | None = None
    """Its former name, once it has been reset and has left that to its successor."""
    has_loaded: bool = False
    ignores_replays: bool = False
    wait_for: str | None = None
    """JSON: the names of the jobs that it waits for."""
    waits_until: datetime | None = None
    """How far those must load, before it can take the first of what its last run had to leave."""
    as_of: datetime | None = None


def upstream_name(job: str, work_item: str | None, source: str | None) -> str:
    """What a consumer's source is called."""
    label = job_label(job, work_item)
    return label if source is None else f"{label} ({source})"


def bound_text(bound: Bound) -> str:
    """A bound as exact text, as `range_start` and `range_end` show it."""
    return bound.isoformat() if isinstance(bound, datetime) else str(bound)
