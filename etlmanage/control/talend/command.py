"""Importing the history that Talend's JobInstance components have kept."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone, tzinfo
from functools import partial

from sqlalchemy import Connection

from etlmanage.control.base import Base
from etlmanage.control.talend import statements
from etlmanage.control.talend.reading import Counters, Row, TalendTables
from etlmanage.control.talend.statements import RangeEnd, Run
from etlmanage.db import DatabaseSpec, Role, open_database
from etlmanage.errors import UsageError
from etlmanage.ledger import ids
from etlmanage.model import times
from etlmanage.model.frozen import frozen
from etlmanage.model.limits import MAX_INTEGER, MAX_TRACEBACK
from etlmanage.model.records import DEAD_CODE, STANDARD_COUNTS, InstanceStatus
from etlmanage.secrets.error_text import safe_text

HEADROOM = 1_000_000
UTC = timezone.utc

_LONGEST_RUN = timedelta(days=1)  # Talend has no heartbeat; after this an unended run shows as dead
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_COPIED = {
    "guid": "job_guid",
    "external_id": "job_ext_id",
    "return_code": "return_code",
    "host": "host_name",
    "pid": "host_pid",
    "os_user": "host_user",
}


@frozen
class Imported:
    added: int
    updated: int
    """Runs of an earlier import that have ended since, or that other options read differently."""
    next_id: int
    """No new instance or increment gets a lower id."""


@dataclass(frozen=True)
class Handover:
    """Where a Talend job stopped, and the `start=` that follows under each reading of that end."""

    job: str
    work_item: str | None
    instance_id: int
    range_end: str
    start_if_exclusive: str | int | None
    start_if_inclusive: str | int | None
    """Both are None for an end that is neither a time nor a whole number."""


class Talend(Base):
    def import_talend(
        self,
        url: DatabaseSpec,
        *,
        timezone: str | tzinfo,
        schema: str | None = None,
        ok_codes: Collection[int] = (),
        headroom: int = HEADROOM,
        status_table: str = "job_instance_status",
        counters_table: str = "job_instance_counters",
    ) -> Imported:
        """Copy Talend's runs and counters under their own ids. Run it again for newer ones.

        `timezone` is the zone of Talend's times, and `ok_codes` what meant success besides 0. New
        ids start `headroom` above Talend's, which leaves room for Talend jobs that still run.
        Raises UsageError, before anything is written, if one of the ids is taken.
        """
        zone = times.parse_zone(timezone)
        tables = TalendTables(open_database(url, Role.SOURCE), schema, status_table, counters_table)
        self._database(create=True)
        highest = 0
        for rows in tables.batches("job_instance_id", "job_guid"):
            highest = rows[-1]["job_instance_id"]
            if highest + max(headroom, 0) >= MAX_INTEGER:
                raise UsageError(
                    f"Talend's id {highest} leaves no room for more ids in 64 bits. Nothing was "
                    "imported."
                )
            self._read(_refuse_taken, rows)

        def prepare(connection: Connection) -> int:
            # Once jobs here draw ids above Talend's, the room below them is all that there is.
            if highest and (
                ids.last_id(connection) <= highest or not statements.has_any(connection)
            ):
                ids.raise_counter(connection, highest + max(headroom, 0))
            statements.set_zone(connection, list(_offsets(zone)))
            return ids.last_id(connection) + 1

        next_id = self._write(prepare)
        added = updated = 0
        for batch in tables.batches():
            if rows := [row for row in batch if row["job_instance_id"] <= highest]:
                counters = tables.counters(rows)
                runs = [
                    _run(row, counters.get(row["job_instance_id"], {}), zone, ok_codes)
                    for row in rows
                ]
                new, changed = self._write(partial(_store, rows, runs))
                added, updated = added + new, updated + changed
        return Imported(added=added, updated=updated, next_id=next_id)

    def talend_handovers(self, timezone: str | tzinfo) -> Iterator[Handover]:
        """For each imported job and work item, the last successful run's range end."""
        zone, after = times.parse_zone(timezone), 0
        while ends := self._read(statements.last_range_ends, after_job=after):
            for end in ends:
                yield from _handovers(end, zone)
            after = ends[-1].job_id


def _refuse_taken(connection: Connection, rows: list[Row]) -> None:
    guids = {row["job_instance_id"]: row["job_guid"] for row in rows}
    if taken := statements.first_taken(connection, guids):
        id, holder = taken
        raise UsageError(
            f"Talend's instance {id} cannot keep its id, which here is {holder}. The import has "
            "stopped. Import into an empty control database, before any job runs on it."
        )


def _store(rows: list[Row], runs: list[Run], connection: Connection) -> tuple[int, int]:
    _refuse_taken(connection, rows)  # a job may have started before the counter was raised
    return statements.store(connection, runs)


def _run(row: Row, counters: Counters, zone: tzinfo, ok_codes: Collection[int]) -> Run:
    id, code = row["job_instance_id"], row["return_code"]
    ended = _instant(row.get("job_ended_at"), zone)
    started = _instant(row["job_started_at"], zone) or ended or _EPOCH
    if ended and ended < started:  # it ran through the change from summer time
        ended = _instant(row["job_ended_at"].replace(fold=1), zone)
    if ended is None:
        status = InstanceStatus.RUNNING
    elif code == 0 or code in ok_codes:
        status = InstanceStatus.SUCCEEDED
    else:
        status = InstanceStatus.DEAD if code == DEAD_CODE else InstanceStatus.FAILED
    root = row.get("process_instance_id") or id
    root_guid = row.get("root_job_guid") or row["job_guid"]
    counts = {f"count_{name}": row.get(f"count_{name}") for name in STANDARD_COUNTS}
    message = row.get("return_message")
    instance = {
        **{ours: row.get(theirs) for ours, theirs in _COPIED.items()},
        **{name: value or 0 for name, value in counts.items()},
        "id": id,
        "origin_id": id,
        "status": status.value,
        "message": message and safe_text(message, MAX_TRACEBACK // 4),
        "started_at": started,
        "ended_at": ended,
        "lease_expires_at": None if ended else started + _LONGEST_RUN,
        "root_id": root,
        "root_guid": root_guid,
        # Talend does not keep the direct parent, so the root stands in for it.
        "parent_id": None if root == id else root,
        "parent_guid": None if root == id else root_guid,
    }
    extra = {name: row.get(name) for name in statements.KEPT_AS_THEY_ARE}
    extra.update({name: _wall(extra[name]) for name in ("time_range_start", "time_range_end")})
    extra["counts_are_null"] = all(value is None for value in counts.values())
    return Run(row["job_name"], row.get("work_item") or None, instance, extra, counters)


def _wall(value: object) -> datetime | None:
    return value if isinstance(value, datetime) else None  # MySQL's zero date comes as text


def _instant(value: object, zone: tzinfo) -> datetime | None:
    wall = _wall(value)
    return wall and wall.replace(tzinfo=wall.tzinfo or zone).astimezone(UTC)


def _offsets(zone: tzinfo) -> Iterator[tuple[datetime, int]]:
    """From when on each offset holds, up to the year 2100."""

    def offset(moment: datetime) -> int:
        return int((moment.astimezone(zone).utcoffset() or timedelta(0)).total_seconds())

    yield datetime(1900, 1, 1, tzinfo=UTC), offset(_EPOCH)
    for day in (_EPOCH + timedelta(days=number) for number in range(130 * 365)):
        if offset(day + timedelta(days=1)) != offset(day):
            minutes = (day + timedelta(minutes=number) for number in range(1, 24 * 60 + 1))
            change = next(minute for minute in minutes if offset(minute) != offset(day))
            yield change, offset(change)


def _handovers(end: RangeEnd, zone: tzinfo) -> Iterator[Handover]:
    handover = partial(Handover, end.job, end.work_item, end.instance_id)
    if end.time:
        first, second = (end.time.replace(tzinfo=zone, fold=fold) for fold in (0, 1))
        if first.utcoffset() == second.utcoffset():
            yield handover(
                str(end.time), first.isoformat(), (first + timedelta.resolution).isoformat()
            )
        else:  # the clocks changed, and it names no instant
            yield handover(str(end.time), None, None)
    if end.value is not None:
        try:
            number = times.parse_offset(end.value, "The end")
            yield handover(end.value, number, number + 1)
        except UsageError:
            yield handover(end.value, None, None)
