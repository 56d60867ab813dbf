"""Storing imported runs in the control database."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import datetime

from sqlalchemy import Connection, delete, insert, select

from etlmanage.control.talend.reading import Counters
from etlmanage.db.types import now
from etlmanage.ledger import jobs
from etlmanage.ledger.rows import Values
from etlmanage.ledger.schema.tables import (
    increment,
    instance,
    job,
    named_counter,
    talend_instance,
    talend_zone,
)
from etlmanage.model.frozen import frozen

TALEND_ONLY_COLUMNS = [
    column.name
    for column in talend_instance.c
    if column.name not in ("instance_id", "counts_are_null")
]
"""The columns of Talend's that an instance lacks. They are kept as they are, beside it."""

_CHANGING_COLUMNS = ("status", "return_code", "started_at", "ended_at")
"""A run that was imported before is stored anew if one of these differs."""


@frozen
class ImportedRun:
    """One of Talend's runs, as the rows that stand for it here."""

    job: str
    work_item: str | None
    instance: Values
    talend_only: Values
    counters: Counters

    @property
    def id(self) -> int:
        id: int = self.instance["id"]
        return id


def has_imported_runs(connection: Connection) -> bool:
    return connection.scalar(select(talend_instance.c.instance_id).limit(1)) is not None


def first_taken_id(connection: Connection, guids: Mapping[int, str]) -> tuple[int, str] | None:
    """Find one of these ids that is in use, and say by what. `guids` has the GUID for each id.

    The run with the same GUID from an earlier import does not count.
    """
    runs = (
        select(instance.c.id, instance.c.guid, talend_instance.c.instance_id, job.c.name)
        .join_from(instance, job)
        .outerjoin(talend_instance)
        .where(instance.c.id.in_(guids))
        .order_by(instance.c.id)
    )
    for id, guid, imported_id, job_name in connection.execute(runs):
        if imported_id is None or guid != guids[id]:
            return id, f"a run of {job_name}"
    increments = select(increment.c.id, job.c.name).join_from(increment, job)
    taken = connection.execute(increments.where(increment.c.id.in_(guids)).limit(1)).first()
    if taken is None:
        return None
    id, job_name = taken
    return id, f"an increment of {job_name}"


def store(connection: Connection, runs: Sequence[ImportedRun]) -> tuple[int, int]:
    """Store the runs that are new or have changed. Returns how many there were of each."""
    query = select(instance.c.id, *(instance.c[name] for name in _CHANGING_COLUMNS))
    query = query.where(instance.c.id.in_([run.id for run in runs]))
    stored_states = {id: state for id, *state in connection.execute(query)}
    to_store = []
    for run in runs:
        state = [run.instance[name] for name in _CHANGING_COLUMNS]
        if stored_states.get(run.id) != state:
            to_store.append(run)
    changed_ids = [run.id for run in to_store if run.id in stored_states]
    if changed_ids:  # the rows that refer to them go too
        connection.execute(delete(instance).where(instance.c.id.in_(changed_ids)))
    _insert(connection, to_store)
    return len(to_store) - len(changed_ids), len(changed_ids)


def _insert(connection: Connection, runs: list[ImportedRun]) -> None:
    job_ids: dict[tuple[str, str | None], int] = {}
    instance_rows = []
    talend_rows = []
    counter_rows = []
    for run in runs:
        key = (run.job, run.work_item)
        if key not in job_ids:
            job_ids[key] = _find_or_create_job(connection, run.job, run.work_item)
        instance_rows.append({**run.instance, "job_id": job_ids[key]})
        talend_rows.append({**run.talend_only, "instance_id": run.id})
        for (name, kind), value in run.counters.items():
            counter_rows.append({"instance_id": run.id, "name": name, "kind": kind, "value": value})
    if runs:
        connection.execute(insert(instance), instance_rows)
        connection.execute(insert(talend_instance), talend_rows)
    if counter_rows:
        connection.execute(insert(named_counter), counter_rows)


def _find_or_create_job(connection: Connection, name: str, work_item: str | None) -> int:
    """Return the job's id.

    A new job is retired, so that `check` leaves its old failures alone until it runs here.
    """
    if existing := jobs.find(connection, name, work_item):
        return existing.id
    id = jobs.create(connection, name, work_item).id
    jobs.change(connection, id, retired_at=now())
    return id


def set_zone(connection: Connection, offsets: Sequence[tuple[datetime, int]]) -> None:
    """Store the offsets of Talend's zone, by which the view job_instance_status shows times."""
    connection.execute(delete(talend_zone))
    rows = [{"valid_from": since, "offset_seconds": seconds} for since, seconds in offsets]
    connection.execute(insert(talend_zone), rows)
