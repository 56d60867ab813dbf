"""Consulting a source for its horizon: the point before which no row can still be committed.

An end is noted first, then the transactions that are open. Once those have ended, the end is safe,
because whatever began later stamps a later time or draws a higher id.
docs/horizon.md has the argument.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from functools import partial
from typing import Any

from sqlalchemy import ColumnElement

from etlmanage.db import Database
from etlmanage.errors import SourceError
from etlmanage.ledger.rows import read_bound
from etlmanage.model.frozen import frozen
from etlmanage.model.records import Bound, SourceRecord, bound_text
from etlmanage.servers.probe import CannotTell, OpenWork, Probe

WAIT = 3.0
"""Seconds for which a run waits for open transactions."""


@frozen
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
        left = {
            one.token: one.stage
            for one in work
            if one.token in self.waits_for or (ended and one.stage > min(ended))
        }
        return Candidate(end=self.end, waits_for=left, ripe_at=self.ripe_at)

    def is_safe(self, now: datetime) -> bool:
        return not self.waits_for and now >= self.ripe_at


@frozen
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
        yield database.server.probe(connection)


def find(
    probe: Probe,
    column: ColumnElement[Any],
    record: SourceRecord,
    end: Bound,
    now: datetime,
    lag: timedelta,
    *,
    lag_given: bool,
) -> Horizon:
    """As `wait`, for what the source shows. Where it cannot tell, a given lag alone decides."""
    ids = isinstance(end, int)
    try:
        probe.check(column, ids=ids)
        return wait(record, end, now, lag, partial(probe.open_work, ids=ids))
    except CannotTell as reason:
        if not lag_given:
            raise _cannot_tell(record, reason) from None
        return wait(record, end, now, lag)


def wait(
    record: SourceRecord,
    end: Any,
    now: datetime,
    lag: timedelta,
    look: Callable[[], list[OpenWork]] = list,
) -> Horizon:
    """How much up to `end` is safe, after a bounded wait for the work that `look` shows first.

    `end` was read before this call, at `now`. A time has `lag` taken off already; ids wait for it.
    """
    if record.frontier != record.start and end <= record.frontier:
        return Horizon()
    ids, began, limit = isinstance(end, int), time.monotonic(), now + timedelta(seconds=WAIT)

    def first_stamp(one: OpenWork) -> Any:
        return None if ids or not one.began else one.began.astimezone(timezone.utc) - lag

    work = look()
    waits_for = {
        one.token: one.stage for one in work if not first_stamp(one) or first_stamp(one) < end
    }
    new = Candidate(end=end, waits_for=waits_for, ripe_at=now + lag if ids else now)
    old = Candidate.stored_in(record)
    while True:
        new, old = new.after(work), old and old.after(work)
        waited = time.monotonic() - began
        clock = now + timedelta(seconds=waited)
        if new.is_safe(clock):
            return Horizon(end=end)
        if max(clock, new.ripe_at) > limit:
            break
        time.sleep(min(0.02 + waited / 4, 0.25))
        work = look()

    # The older one is kept until it is safe, or a busy source would never move.
    safe, kept = ([old.end], new) if old and old.is_safe(clock) else ([], old or new)
    stamps = [first_stamp(one) for one in work if one.token in new.waits_for]
    if stamps and all(stamps):
        safe.append(min(stamps))
    overdue = {token for one in (kept, new) if one.ripe_at <= clock for token in one.waits_for}
    return Horizon(
        end=min(end, max(safe)) if safe else None,
        candidate=kept,
        held_by=_name([one for one in work if one.token in overdue]) or None,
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
