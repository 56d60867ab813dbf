"""Turning Talend's rows, whose times have no zone, into what the control database keeps."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from datetime import datetime, timedelta, timezone, tzinfo

from etlmanage.control.talend.reading import Counters, Row
from etlmanage.control.talend.statements import TALEND_ONLY_COLUMNS, ImportedRun
from etlmanage.ledger.rows import Values
from etlmanage.model.limits import MAX_TRACEBACK
from etlmanage.model.records import DEAD_CODE, STANDARD_COUNTS, InstanceStatus
from etlmanage.secrets.error_text import safe_text

_LONGEST_RUN = timedelta(days=1)  # Talend has no heartbeat; after this an unended run shows as dead
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_COUNT_COLUMNS = [f"count_{name}" for name in STANDARD_COUNTS]
_COPIED_COLUMNS = {
    "guid": "job_guid",
    "external_id": "job_ext_id",
    "return_code": "return_code",
    "host": "host_name",
    "pid": "host_pid",
    "os_user": "host_user",
}
"""Talend's name for a column, by etlmanage's."""


def to_run(
    row: Row, counters_by_id: Mapping[int, Counters], zone: tzinfo, ok_codes: Collection[int]
) -> ImportedRun:
    return ImportedRun(
        job=row["job_name"],
        work_item=row.get("work_item") or None,
        instance=_instance_values(row, zone, ok_codes),
        talend_only=_talend_only_values(row),
        counters=counters_by_id.get(row["job_instance_id"], {}),
    )


def _instance_values(row: Row, zone: tzinfo, ok_codes: Collection[int]) -> Values:
    id = row["job_instance_id"]
    ended = _in_utc(row.get("job_ended_at"), zone)
    started = _in_utc(row["job_started_at"], zone) or ended or _EPOCH
    if ended and ended < started:  # it ran through the change from summer time
        ended = _in_utc(row["job_ended_at"].replace(fold=1), zone)
    status = _final_status(row["return_code"], ok_codes) if ended else InstanceStatus.RUNNING
    root_id = row.get("process_instance_id") or id
    root_guid = row.get("root_job_guid") or row["job_guid"]
    is_root = root_id == id
    message = row.get("return_message")
    if message:
        message = safe_text(message, MAX_TRACEBACK // 4)
    return {
        **{ours: row.get(theirs) for ours, theirs in _COPIED_COLUMNS.items()},
        **{name: row.get(name) or 0 for name in _COUNT_COLUMNS},
        "id": id,
        "origin_id": id,
        "status": status.value,
        "message": message,
        "started_at": started,
        "ended_at": ended,
        "lease_expires_at": None if ended else started + _LONGEST_RUN,
        "root_id": root_id,
        "root_guid": root_guid,
        # Talend does not keep the direct parent, so the root stands in for it.
        "parent_id": None if is_root else root_id,
        "parent_guid": None if is_root else root_guid,
    }


def _final_status(return_code: int | None, ok_codes: Collection[int]) -> InstanceStatus:
    if return_code == 0 or return_code in ok_codes:
        return InstanceStatus.SUCCEEDED
    return InstanceStatus.DEAD if return_code == DEAD_CODE else InstanceStatus.FAILED


def _talend_only_values(row: Row) -> Values:
    values: Values = {name: row.get(name) for name in TALEND_ONLY_COLUMNS}
    for name in ("time_range_start", "time_range_end"):
        values[name] = _time_or_none(values[name])
    values["counts_are_null"] = all(row.get(name) is None for name in _COUNT_COLUMNS)
    return values


def _time_or_none(value: object) -> datetime | None:
    return value if isinstance(value, datetime) else None  # MySQL's zero date comes as text


def _in_utc(value: object, zone: tzinfo) -> datetime | None:
    """Convert one of Talend's times, which is in `zone` unless it has its own."""
    time = _time_or_none(value)
    if time is None:
        return None
    return time.replace(tzinfo=time.tzinfo or zone).astimezone(timezone.utc)


def zone_offsets(zone: tzinfo) -> Iterator[tuple[datetime, int]]:
    """Yield each of the zone's offsets in seconds, after the time from which it holds, to 2100."""

    def offset_at(moment: datetime) -> int:
        offset = moment.astimezone(zone).utcoffset() or timedelta(0)
        return int(offset.total_seconds())

    yield datetime(1900, 1, 1, tzinfo=timezone.utc), offset_at(_EPOCH)
    for days in range(130 * 365):
        day = _EPOCH + timedelta(days=days)
        if offset_at(day + timedelta(days=1)) != offset_at(day):
            change = day
            while offset_at(change) == offset_at(day):
                change += timedelta(minutes=1)
            yield change, offset_at(change)
