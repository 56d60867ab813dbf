"""What the control database keeps, as plain values. Import every name from here."""

from etlmanage.model.records.counts import (
    STANDARD_COUNTS,
    Counts,
    ExpectedRows,
    RowBound,
    SourceCounts,
    add_counts,
    subtract_counts,
)
from etlmanage.model.records.increments import IncrementRecord, Piece, Progress, RedoRequest
from etlmanage.model.records.instances import DEAD_CODE, UNKNOWN_WORK, Ending, InstanceRecord, Link
from etlmanage.model.records.jobs import JobRecord, job_label
from etlmanage.model.records.receipts import Label, Receipt
from etlmanage.model.records.sources import Bound, SourceRecord, bound_text, upstream_name
from etlmanage.model.records.words import (
    Action,
    Cause,
    Clearing,
    IncrementStatus,
    InstanceStatus,
    Move,
    SourceKind,
    Word,
)

__all__ = [
    "DEAD_CODE",
    "STANDARD_COUNTS",
    "UNKNOWN_WORK",
    "Action",
    "Bound",
    "Cause",
    "Clearing",
    "Counts",
    "Ending",
    "ExpectedRows",
    "IncrementRecord",
    "IncrementStatus",
    "InstanceRecord",
    "InstanceStatus",
    "JobRecord",
    "Label",
    "Link",
    "Move",
    "Piece",
    "Progress",
    "Receipt",
    "RedoRequest",
    "RowBound",
    "SourceCounts",
    "SourceKind",
    "SourceRecord",
    "Word",
    "add_counts",
    "bound_text",
    "job_label",
    "subtract_counts",
    "upstream_name",
]
