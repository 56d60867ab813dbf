"""Sources, and for windows how far they have been handed out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, Connection, bindparam, select, update

from etlmanage.db.statements import Statement
from etlmanage.db.types import now
from etlmanage.ledger import jobs
from etlmanage.ledger.rows import bound_column, bound_values
from etlmanage.ledger.schema import tables
from etlmanage.model.records import Bound, IncrementRecord, Piece, SourceKind, SourceRecord
from etlmanage.model.times import cut_offsets, cut_time, parse_size, parse_zone
from etlmanage.secrets.masking import remember_name, shown_if_masked
from etlmanage.servers import server_of

c = tables.source.c
LIVE = c.was_named.is_(None)
"""The source has not been reset."""

_BY_ID = c.id == bindparam("wanted_id")
_GET = Statement(lambda: select(tables.source).where(_BY_ID))
_LOCK = Statement(lambda: select(tables.source).where(_BY_ID).with_for_update(key_share=True))


@cache
def _update(set_to_now: tuple[str, ...]) -> Statement:
    times = dict.fromkeys(set_to_now, now())
    return Statement(lambda: update(tables.source).where(_BY_ID).values(times))


@cache
def _update_frontier(column: str) -> Statement:
    is_unchanged = c[column] == bindparam("old_frontier")
    return Statement(lambda: update(tables.source).where(_BY_ID, is_unchanged))


def _from_row(row: Mapping[Any, Any]) -> SourceRecord:
    values: dict[str, Any] = {
        name: row[name] for name in SourceRecord.__dataclass_fields__ if name in c
    }
    values["kind"] = SourceKind(row["kind"])
    unit = "time" if values["kind"] is SourceKind.TIME else "offset"
    for bound in ("start", "frontier", "end"):
        values[bound] = row[f"{unit}_{bound}"]
    remember_name(row["name"], row["shown_name"])
    return SourceRecord(**values)


def where(connection: Connection, *conditions: ColumnElement[bool]) -> list[SourceRecord]:
    query = select(tables.source).where(*conditions).order_by(c.id)
    return [_from_row(row) for row in connection.execute(query).mappings()]


def get(connection: Connection, id: int, *, lock: bool = False) -> SourceRecord:
    statement = _LOCK if lock else _GET
    return _from_row(statement.send(connection, {"wanted_id": id}).rows[0])


def of_job(connection: Connection, job_id: int) -> list[SourceRecord]:
    """The job's sources, without those that were reset."""
    return where(connection, c.job_id == job_id, LIVE)


def find(connection: Connection, job_id: int, name: str) -> SourceRecord | None:
    records = where(connection, c.job_id == job_id, c.name == name)
    return records[0] if records else None


def create(
    connection: Connection, job_id: int, name: str, kind: SourceKind, **settings: Any
) -> SourceRecord:
    """Make the source's row with `settings` unless it is there, and return it."""
    if existing := find(connection, job_id, name):
        return existing
    connection.execute(
        server_of(connection).insert_if_absent(tables.source).values(created_at=now()),
        {
            "job_id": job_id,
            "kind": kind.value,
            "name": name,
            "shown_name": shown_if_masked(name),
            **settings,
        },
    )
    source = find(connection, job_id, name)
    assert source
    return source


def change(
    connection: Connection,
    id: int,
    /,
    *,
    start: Bound | None = None,
    frontier: Bound | None = None,
    **values: Any,
) -> None:
    """Set columns of the source. A value may be `now()`.

    `start`, `frontier` and `end` go to the column for their type. Only `end` can be set to None.
    """
    if "end" in values:
        end = values.pop("end")
        values.update(time_end=None, offset_end=None)
        values.update(bound_values("end", end))
    values.update(bound_values("start", start))
    values.update(bound_values("frontier", frontier))
    set_to_now = tuple(name for name, value in values.items() if isinstance(value, now))
    parameters = {name: value for name, value in values.items() if name not in set_to_now}
    _update(set_to_now).send(connection, {**parameters, "wanted_id": id})


def offer_again(connection: Connection, record: IncrementRecord) -> None:
    """Have the consumers scan back to an increment that is finished under an old epoch."""
    # Each consumer holds this lock too, while it moves its `scan_from` past that epoch.
    jobs.lock(connection, [record.family_id])
    has_passed_it = (c.upstream_job.in_(jobs.with_owners(record.job)), c.scan_from > record.epoch)
    connection.execute(update(tables.source).where(*has_passed_it).values(scan_from=record.epoch))


def advance(connection: Connection, id: int, old: Bound, new: Bound) -> bool:
    """Move the frontier. False if another instance has moved it since it was read."""
    column = bound_column("frontier", old)
    parameters = {"wanted_id": id, "old_frontier": old, column: new}
    return _update_frontier(column).send(connection, parameters).changed


def cut(source: SourceRecord, start: Any, end: Any) -> Iterator[Piece]:
    """Cut a stretch into new windows, of the size that the source last had."""
    ranges: Iterator[tuple[Any, Any]]
    if source.kind is SourceKind.OFFSET:
        offsets = int(source.size) if source.size else None
        ranges = cut_offsets(start, end, offsets)
    else:
        size = parse_size(source.size) if source.size else None
        ranges = cut_time(start, end, size, parse_zone(source.timezone))
    return (Piece(start=low, end=high) for low, high in ranges)


def check_as_new(connection: Connection, job_id: int, name: str) -> None:
    """Have the source's next run make the checks of a first one."""
    statement = update(tables.source).where(c.job_id == job_id, c.name == name)
    connection.execute(statement.values(has_loaded=False))
