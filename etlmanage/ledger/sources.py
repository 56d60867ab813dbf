"""Sources, and for windows how far they have been handed out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, Connection, bindparam, select, update

from etlmanage.db.statements import Statement
from etlmanage.db.types import now
from etlmanage.ledger import jobs
from etlmanage.ledger.rows import typed_bound
from etlmanage.ledger.schema.tables import source
from etlmanage.model.records import Bound, IncrementRecord, Piece, SourceKind, SourceRecord
from etlmanage.model.times import cut_offsets, cut_time, parse_size, parse_zone
from etlmanage.secrets.masking import shown_if_other
from etlmanage.servers import server_of

c = source.c
LIVE = c.was_named.is_(None)
_ME = c.id == bindparam("me")
_GET = Statement(lambda: select(source).where(_ME))
_LOCK = Statement(lambda: select(source).where(_ME).with_for_update(key_share=True))


@cache
def _change(*times: str) -> Statement:
    return Statement(lambda: update(source).where(_ME).values(dict.fromkeys(times, now())))


@cache
def _advance(name: str) -> Statement:
    return Statement(lambda: update(source).where(_ME, c[name] == bindparam("old")))


def _record(row: Mapping[Any, Any]) -> SourceRecord:
    values: dict[str, Any] = {
        name: row[name] for name in SourceRecord.__dataclass_fields__ if name in c
    }
    values["kind"] = kind = SourceKind(row["kind"])
    unit = "time" if kind is SourceKind.TIME else "offset"
    values.update({name: row[f"{unit}_{name}"] for name in ("start", "frontier", "end")})
    return SourceRecord(**values)


def where(connection: Connection, *conditions: ColumnElement[bool]) -> list[SourceRecord]:
    found = connection.execute(select(source).where(*conditions).order_by(c.id))
    return [_record(row) for row in found.mappings()]


def get(connection: Connection, id: int, *, lock: bool = False) -> SourceRecord:
    return _record((_LOCK if lock else _GET).send(connection, {"me": id}).rows[0])


def of_job(connection: Connection, job_id: int) -> list[SourceRecord]:
    return where(connection, c.job_id == job_id, LIVE)


def find(connection: Connection, job_id: int, name: str) -> SourceRecord | None:
    return next(iter(where(connection, c.job_id == job_id, c.name == name)), None)


def create(
    connection: Connection, job_id: int, name: str, kind: SourceKind, **settings: Any
) -> SourceRecord:
    """The source's row, made with `settings` unless it is there."""
    mine = (c.job_id == job_id, c.name == name)
    if not (found := where(connection, *mine)):
        new = server_of(connection).insert_if_absent(source).values(created_at=now())
        names = {"name": name, "shown_name": shown_if_other(name)}
        connection.execute(new, {"job_id": job_id, "kind": kind.value, **names, **settings})
        found = where(connection, *mine)
    return found[0]


def change(
    connection: Connection,
    id: int,
    /,
    *,
    start: Bound | None = None,
    frontier: Bound | None = None,
    **values: Any,
) -> None:
    if "end" in values:
        values.update(
            {"time_end": None, "offset_end": None} | typed_bound("end", values.pop("end"))
        )
    values.update(typed_bound("start", start), **typed_bound("frontier", frontier))
    times = {name: values.pop(name) for name in list(values) if isinstance(values[name], now)}
    _change(*times).send(connection, {**values, "me": id})


def offer_again(connection: Connection, record: IncrementRecord) -> None:
    """Have the consumers look at an increment that is finished under an old epoch."""
    jobs.lock(connection, [record.family_id])  # as does each, while it moves past that epoch
    passed = (c.upstream_job.in_(jobs.with_owners(record.job)), c.scan_from > record.epoch)
    connection.execute(update(source).where(*passed).values(scan_from=record.epoch))


def advance(connection: Connection, id: int, old: Bound, new: Bound) -> bool:
    """Move the frontier. False if another instance has moved it since it was read."""
    name = "time_frontier" if isinstance(old, datetime) else "offset_frontier"
    return _advance(name).send(connection, {"me": id, "old": old, name: new}).changed


def cut(of: SourceRecord, start: Any, end: Any) -> Iterator[Piece]:
    """New windows over a stretch, of the size that the source last had."""
    cuts: Iterator[tuple[Any, Any]]
    if of.kind is SourceKind.OFFSET:
        cuts = cut_offsets(start, end, int(of.size) if of.size else None)
    else:
        size = parse_size(of.size) if of.size else None
        cuts = cut_time(start, end, size, parse_zone(of.timezone))
    return (Piece(start=start, end=end) for start, end in cuts)


def look_again(connection: Connection, job_id: int, name: str) -> None:
    """Have the source's next run make the checks of a first one."""
    named = update(source).where(c.job_id == job_id, c.name == name)
    connection.execute(named.values(has_loaded=False))
