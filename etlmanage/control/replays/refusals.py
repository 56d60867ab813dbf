"""The reasons for which a replay, a retraction, a skip or a reset is refused."""

from __future__ import annotations

from sqlalchemy import Connection

from etlmanage.control.replays.touched import Records, jobs_of
from etlmanage.errors import CannotClear, UsageError
from etlmanage.ledger.redo import backfills, losses, replays
from etlmanage.ledger.runs import instances
from etlmanage.model.records import (
    Action,
    Clearing,
    IncrementRecord,
    IncrementStatus,
    InstanceStatus,
)
from etlmanage.model.wording import counted


def refuse_running(records: Records) -> None:
    for record in records:
        if record.status is IncrementStatus.RUNNING:
            raise UsageError(
                f"Instance {record.instance_id} is working on increment {record.id}. Wait for it, "
                f"or run: etlmanage stop {record.instance_id}"
            )


def refuse_behind_mark(connection: Connection, records: Records) -> None:
    """Refuse windows that a mark set by hand has passed: nothing can clear their rows."""
    if problem := backfills.warning_if_behind_mark(connection, records):
        raise CannotClear(
            f"{problem} Leave that stretch out. If its rows are not there, or you have deleted "
            "them, ask for it alone with --keep-rows."
        )


def require_clearing(connection: Connection, records: Records, action: Action) -> None:
    """Refuse the increments of a job that cannot clear. Upserting is enough for a replay only."""
    is_retraction = action is Action.RETRACT
    harm = "leave its rows in place" if is_retraction else "load its rows a second time"
    for job in jobs_of(connection, records).values():
        if job.clearing is Clearing.NONE or (job.clearing is Clearing.UPSERTS and is_retraction):
            raise CannotClear(
                f"{job.label} declares no way to take an increment's output back, so this would "
                f"{harm}. Run it once with tables= or cleanup= passed to job_instance. If keeping "
                "the rows is safe, add --keep-rows."
            )


def refuse_half_loaded(connection: Connection, upserted: Records) -> None:
    """Refuse to replay upserts while a later increment is half loaded.

    That one resumes past what it has committed, so there the old values would win.
    """
    for later in replays.after(connection, upserted):
        if later.is_open and later.is_loading:
            was_killed = _was_killed(connection, later)  # its receipt alone has its checkpoints
            if later.progress.is_checkpoint or was_killed:
                raise UsageError(
                    f"The later increment {later.id} may be half loaded, and {later.job} upserts, "
                    "so old values would overwrite that half. Let a run finish it first, or add "
                    "--only."
                )


def _was_killed(connection: Connection, record: IncrementRecord) -> bool:
    """Whether the run of the last attempt died, and no run has read the receipt since."""
    if not record.in_doubt or not record.instance_id:
        return False
    run = instances.get(connection, record.instance_id)
    return run is not None and run.status is InstanceStatus.DEAD


def describe_replay_loss(connection: Connection, records: Records) -> str | None:
    """Say what a replay would drop for good, because the source has lost it. None if nothing."""
    owners = jobs_of(connection, records)
    shrunk = []
    lost_rows = 0
    for record in records:
        if rows := losses.by_replay(owners[record.job_id], record):
            shrunk.append(record)
            lost_rows += rows
    if not shrunk:
        return None
    first = shrunk[0].label
    where = first if len(shrunk) == 1 else f"{len(shrunk):,} increments from {first} on"
    return (
        f"The source has lost {counted(lost_rows, 'row')} of {where}, which this replay would drop "
        "for good. Leave that out or, if those rows may go, add --allow-shrink."
    )


def just_claimed() -> UsageError:
    """Make the error for an increment that a run has claimed since the command read it."""
    return UsageError(
        "A run has just claimed one of these increments, so nothing was changed. Try again when it "
        "has ended."
    )
