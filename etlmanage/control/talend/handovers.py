"""Where each imported job stopped, and so where the job that replaces it should start."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime, timedelta, tzinfo

from sqlalchemy import Connection, func, select

from etlmanage.errors import UsageError
from etlmanage.ledger.schema.tables import instance, job, talend_instance
from etlmanage.model import times
from etlmanage.model.frozen import frozen
from etlmanage.model.records import InstanceStatus

_JOBS_AT_A_TIME = 1000


@frozen
class Handover:
    """Where a Talend job stopped, and the `start=` that follows under each reading of that end."""

    job: str
    work_item: str | None
    instance_id: int
    range_end: str
    start_if_exclusive: str | int | None
    start_if_inclusive: str | int | None
    """Both are None for an end that is neither a time nor a whole number."""


@frozen
class RangeEnd:
    """The ends of the two ranges that Talend keeps for a run: one of times, and one of values."""

    job_id: int
    job: str
    work_item: str | None
    instance_id: int
    time: datetime | None
    value: str | None


def last_range_ends(connection: Connection, after_job_id: int) -> list[RangeEnd]:
    """Read, for each of the next jobs by id, the latest successful run that has a range end."""
    time_end = talend_instance.c.time_range_end
    value_end = talend_instance.c.value_range_end
    latest = (
        select(func.max(instance.c.id).label("id"))
        .join_from(instance, talend_instance)
        .where(
            instance.c.job_id > after_job_id,
            instance.c.status == InstanceStatus.SUCCEEDED.value,
            time_end.is_not(None) | value_end.is_not(None),
        )
        .group_by(instance.c.job_id)
        .order_by(instance.c.job_id)
        .limit(_JOBS_AT_A_TIME)
        .subquery()
    )
    query = (
        select(job.c.id, job.c.name, job.c.work_item, instance.c.id, time_end, value_end)
        .join_from(latest, instance, instance.c.id == latest.c.id)
        .join(job)
        .join(talend_instance)
        .order_by(job.c.id)
    )
    return [
        RangeEnd(job_id=job_id, job=name, work_item=item, instance_id=id, time=time, value=value)
        for job_id, name, item, id, time, value in connection.execute(query)
    ]


def handovers_at(end: RangeEnd, zone: tzinfo) -> Iterator[Handover]:
    """Yield a handover for the end of the time range, and one for that of the value range."""
    if end.time:
        yield _handover(end, str(end.time), *_starts_after_time(end.time, zone))
    if end.value is not None:
        yield _handover(end, end.value, *_starts_after_value(end.value))


def _handover(
    end: RangeEnd, text: str, if_exclusive: str | int | None, if_inclusive: str | int | None
) -> Handover:
    return Handover(
        job=end.job,
        work_item=end.work_item,
        instance_id=end.instance_id,
        range_end=text,
        start_if_exclusive=if_exclusive,
        start_if_inclusive=if_inclusive,
    )


def _starts_after_time(time: datetime, zone: tzinfo) -> tuple[str | None, str | None]:
    """Return the start that follows this end if it was exclusive, and if it was inclusive."""
    instant = time.replace(tzinfo=zone, fold=0)
    if instant.utcoffset() != instant.replace(fold=1).utcoffset():
        return None, None  # the clocks changed, and it names no instant
    return instant.isoformat(), (instant + timedelta.resolution).isoformat()


def _starts_after_value(value: str) -> tuple[int | None, int | None]:
    """Return the start that follows this end if it was exclusive, and if it was inclusive."""
    try:
        number = times.parse_offset(value, "The end")
    except UsageError:
        return None, None
    return number, number + 1
