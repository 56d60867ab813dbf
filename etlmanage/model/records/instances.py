"""The record of a run, which the tables and the API call an instance."""

from __future__ import annotations

from datetime import datetime, timedelta
from typing import Any

from etlmanage.model.frozen import frozen
from etlmanage.model.records.counts import Counts, WithStandardCounts
from etlmanage.model.records.words import InstanceStatus

DEAD_CODE = 999
"""The return code of a dead run."""

UNKNOWN_WORK = "unknown"
"""A `tokens_hash` that no run has, so that its instance is resumed only if a person asks for it."""


@frozen
class Link:
    """What a child run records about its parent."""

    id: int
    guid: str
    root_id: int
    root_guid: str


@frozen
class Ending:
    """How a run has ended."""

    status: InstanceStatus
    code: int
    message: str | None = None
    traceback: str | None = None
    is_skip: bool = False
    """A success that an exception brought about, so work may have been cut short."""


@frozen
class InstanceRecord(WithStandardCounts):
    """One run of a job."""

    id: int
    guid: str
    job_id: int
    job: str
    work_item: str | None
    version: str | None
    status: InstanceStatus
    return_code: int | None
    message: str | None
    params: dict[str, Any]
    params_hash: str | None
    tokens_hash: str | None
    external_id: str | None
    host: str | None
    pid: int | None
    machine: str | None
    process_start: int | None
    parent_id: int | None
    root_id: int
    root_guid: str
    origin_id: int
    scope_id: int | None
    atomic_target: str | None
    resume_approved: bool
    resumed_by: int | None
    started_at: datetime
    ended_at: datetime | None
    open_since: datetime | None
    lease_expired: bool
    counts: Counts

    @property
    def duration(self) -> timedelta | None:
        return None if self.ended_at is None else self.ended_at - self.started_at
