"""Consulting a source for its horizon: the point before which no row can still be committed.

An end is noted first, then the transactions that are open. Once those have ended, the end is safe,
because whatever began later stamps a later time or draws a higher id.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import Any

from sqlalchemy import ColumnElement, literal, select

from etlmanage.db import Database
from etlmanage.db.probes import CannotTell, OpenWork, Probe, probe_for
from etlmanage.errors import SourceError
from etlmanage.records import Bound, SourceRecord, bound_text
from etlmanage.store.rows import read_bound

WAIT = 3.0
"""Seconds for which a run waits for open transactions."""


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """An end that is safe once some transactions have ended and, for ids, a lag has passed."""

    end: Bound
    waits_for: dict[str, int]
    """Tokens, with their stages."""
    ripe_at: datetime

    @classmethod
    def stored_in(cls, record: SourceRecord) -> Candidate | None:
        end = read_bound(record.candidate_end)
        if end is None or record.candidate_waits_for is None:
            return None
        found = json.loads(record.candidate_waits_for)
        return cls(
            end=end, waits_for=found["open"], ripe_at=datetime.fromisoformat(found["ripe_at"])
        )

    def after(self, work: list[OpenWork]) -> Candidate:
        """With what it still waits for, now that only `work` is open."""
        tokens = {one.token for one in work}
        ended = [stage for token, stage in self.waits_for.items() if token not in tokens]
        heirs_from = min(ended, default=99)
        left = {
            one.token: one.stage
            for one in work
            if one.token in self.waits_for or one.stage > heirs_from
        }
        return Candidate(end=self.end, waits_for=left, ripe_at=self.ripe_at)

    def is_safe(self, now: datetime) -> bool:
        return not self.waits_for and now >= self.ripe_at


@dataclass(frozen=True, kw_only=True)
class Horizon:
    end: Any = None
    """None if nothing new is safe."""
    candidate: Candidate | None = None
    held_by: str | None = None

    def values(self) -> dict[str, Any]:
        """What the source's row remembers for the next run."""
        if self.candidate is None:
            return {"candidate_end": None, "candidate_waits_for": None, "held_by": self.held_by}
        waits = {"open": self.candidate.waits_for, "ripe_at": self.candidate.ripe_at.isoformat()}
        return {
            "candidate_end": bound_text(self.candidate.end),
            "candidate_waits_for": json.dumps(waits),
            "held_by": self.held_by,
        }


@contextmanager
def consult(database: Database) -> Iterator[Probe]:
    with database.connection() as connection:
        connection.rollback()
        yield probe_for(connection)


def refuse_nulls(probe: Probe, column: ColumnElement[Any], name: str) -> None:
    if probe.value(select(literal(1)).where(column.is_(None)).limit(1)):
        raise SourceError(
            f"{name} is NULL in at least one row, which no window would ever hold. Fill it in, or "
            "track an expression such as coalesce(updated_at, created_at) under a new source name."
        )


def find(
    probe: Probe | None,
    column: ColumnElement[Any] | None,
    record: SourceRecord,
    end: Bound,
    now: datetime,
    lag: timedelta,
    *,
    lag_given: bool,
) -> Horizon:
    """`end` was read before this call, by the clock `now`. A time has `lag` taken off already.

    Without a probe, or with one that cannot tell, the lag alone decides.
    """
    ids = isinstance(end, int)
    began = time.monotonic()

    def clock() -> datetime:
        return now + timedelta(seconds=time.monotonic() - began)

    def look() -> list[OpenWork]:
        return probe.open_work(ids=ids) if probe else []

    try:
        if probe and column is not None:
            probe.check(column, ids=ids)
        work = look()
    except CannotTell as reason:
        if not lag_given:
            raise _cannot_tell(record, reason) from None
        probe, work = None, []
    ripe_at = (now + lag if ids else now).astimezone(timezone.utc)
    new = Candidate(end=end, waits_for={one.token: one.stage for one in work}, ripe_at=ripe_at)
    old = Candidate.stored_in(record)
    old = old and old.after(work)
    limit = now + timedelta(seconds=WAIT)
    while not new.is_safe(clock()) and clock() < limit and ripe_at <= limit:
        time.sleep(min(0.02 + (time.monotonic() - began) / 4, 0.25))
        try:
            work = look()
        except CannotTell as reason:
            raise _cannot_tell(record, reason) from None
        new, old = new.after(work), old and old.after(work)
    if new.is_safe(clock()):
        return Horizon(end=end)
    holders = [one for one in work if one.token in new.waits_for]
    safe: list[Any] = [old.end] if old and old.is_safe(clock()) else []
    starts = [one.began for one in holders if one.began]
    if not ids and len(starts) == len(holders):  # none of them can stamp a time before it began
        safe.append(min(end, min(starts).astimezone(timezone.utc) - lag))
    keeps = old if old and not old.is_safe(clock()) else new  # or a busy source would never move
    return Horizon(
        end=max(safe, default=None),
        candidate=keeps if not keeps.waits_for or (probe and probe.remembers) else None,
        held_by=_name(holders) if holders and ripe_at <= limit else None,
    )


def _name(holders: list[OpenWork]) -> str:
    names = sorted({one.description for one in holders})
    return "; ".join(names[:5]) + (f"; and {len(names) - 5} more" if len(names) > 5 else "")


def _cannot_tell(record: SourceRecord, reason: CannotTell) -> SourceError:
    return SourceError(
        f"Source {record.name!r} cannot show its open transactions: {reason}. A row that commits "
        "late could be missed. Mend that, or pass lag= with the longest time that a row may take "
        "to become visible."
    )
