"""The errors for a ledger and a target that cannot be reconciled."""

from __future__ import annotations

from etlmanage.errors import LedgerMismatch
from etlmanage.model.records import JobRecord


def diverged(job: JobRecord, difference: str) -> LedgerMismatch:
    """Make the error for two sides that have each done work which the other lacks."""
    return LedgerMismatch(
        f"The ledger of {job.label} and the target have {difference}, so each has a history "
        "that the other lacks. Nothing was changed. If this target is the right one, "
        "reconcile it into an empty control database."
    )


def id_in_use(job: JobRecord, id: int, other_job: JobRecord) -> LedgerMismatch:
    """Make the error for an id in the job's receipts that another job cannot give up."""
    return LedgerMismatch(
        f"The receipts of {job.label} use the id {id}, but {other_job.label} has "
        "since drawn that id for output of its own. Nothing was changed. If it is running, "
        "try again when it has ended. If it is this job under an earlier name, rename it "
        "first. Otherwise the two cannot share a control database: "
        f"reconcile {job.name} into an empty one."
    )
