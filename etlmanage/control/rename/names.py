"""Which names a rename reaches, and whether the new name may be taken."""

from __future__ import annotations

from sqlalchemy import ColumnElement, Connection

from etlmanage.errors import UsageError
from etlmanage.ledger import increments


def is_or_is_step_of(name: str, job_name: str) -> bool:
    """Whether `name` is that job's own, or that of a step below it at any depth."""
    return name == job_name or name.startswith(f"{job_name}/")


def after_rename(name: str, old: str, new: str) -> str:
    """Return the name that a job or step has once the job `old` is called `new`."""
    return new + name.removeprefix(old) if is_or_is_step_of(name, old) else name


def require_nothing_loaded(
    connection: Connection, label: str, its_increments: ColumnElement[bool]
) -> None:
    """Refuse to take the name of a job or source, called `label`, that has loaded something."""
    has_loaded = increments.c.source_id.is_not(None) | (increments.c.count_output > 0)
    if loaded := increments.where(connection, its_increments, has_loaded):
        raise UsageError(
            f"{label} has a ledger of its own, from increment {loaded[0].id} on, and two cannot "
            "be merged. Choose another name. If it has loaded the same rows again, retract "
            "them, and rename it out of the way first."
        )
