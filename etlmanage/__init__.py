"""A control database for ETL scripts: every run on record, no row lost, none loaded twice."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from etlmanage.api.entry import job_instance
from etlmanage.api.increment import Increment
from etlmanage.api.job import Job, current_job
from etlmanage.api.plan import Pending, Plan
from etlmanage.errors import (
    AlreadyRunning,
    CannotClear,
    DatabaseError,
    EtlManageError,
    LedgerMismatch,
    Locked,
    NotFound,
    ReplayRefused,
    RowsRefused,
    SourceError,
    Stopped,
    Superseded,
    UnfinishedRun,
    UsageError,
    WorkFailed,
)
from etlmanage.ledger.events import Event, subscribe
from etlmanage.model.records import IncrementRecord, InstanceRecord
from etlmanage.runtime.context import log_filter

if TYPE_CHECKING:
    from etlmanage.control import ControlDb

__all__ = [
    "AlreadyRunning",
    "CannotClear",
    "ControlDb",
    "DatabaseError",
    "EtlManageError",
    "Event",
    "Increment",
    "IncrementRecord",
    "InstanceRecord",
    "Job",
    "LedgerMismatch",
    "Locked",
    "NotFound",
    "Pending",
    "Plan",
    "ReplayRefused",
    "RowsRefused",
    "SourceError",
    "Stopped",
    "Superseded",
    "UnfinishedRun",
    "UsageError",
    "WorkFailed",
    "current_job",
    "job_instance",
    "log_filter",
    "subscribe",
]


def __getattr__(name: str) -> Any:
    if name == "ControlDb":  # a job does not pay for importing what only operators use
        from etlmanage.control import ControlDb

        return ControlDb
    raise AttributeError(f"module 'etlmanage' has no attribute {name!r}")
