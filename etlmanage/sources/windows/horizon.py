"""Consulting a source for its horizon: the point before which no row can still be committed.

An end is noted first, then the transactions that are open. Once those have ended, the end is safe,
because whatever began later stamps a later time or draws a higher id.
docs/internals/horizon.md has the argument.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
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
_MOST_NAMED = 5
"""How many of the transactions that hold a source back are named."""


@frozen
class Candidate:
    """An end that is safe once some transactions have ended and, for ids, a lag has passed."""

    end: Bound
    waits_for: dict[str, int]
    """By its token, the stage of each transaction that has yet to end. See `OpenWork`."""
    ripe_at: datetime
    """When the lag has passed."""
    seen_by: int | None = None
    """For ids, the run that found this end. It is 0 if that is unknown."""

    @classmethod
    def stored_in(cls, record: SourceRecord) -> Candidate | None:
        """The candidate that an earlier run has left in the source's row, if any."""
        end = read_bound(record.candidate_end)
        if end is None or record.candidate_waits_for is None:
            return None
        stored = json.loads(record.candidate_waits_for)
        ripe_at = datetime.fromisoformat(stored["ripe_at"])
        seen_by = stored.get("seen_by", 0)
        return cls(end=end, waits_for=stored["open"], ripe_at=ripe_at, seen_by=seen_by)

    def updated(self, open_work: list[OpenWork]) -> Candidate:
        """This candidate with what it still waits for, now that only `open_work` is open."""
        open_tokens = {work.token for work in open_work}
        ended_stages = [
            stage for token, stage in self.waits_for.items() if token not in open_tokens
        ]
        waits_for = {}
        for work in open_work:
            may_continue_ended_work = bool(ended_stages) and work.stage > min(ended_stages)
            if work.token in self.waits_for or may_continue_ended_work:
                waits_for[work.token] = work.stage
        return replace(self, waits_for=waits_for)

    def is_safe(self, now: datetime) -> bool:
        return not self.waits_for and now >= self.ripe_at


@frozen
class Horizon:
    """How far a run may load, and what keeps it from going further."""

    end: Any = None
    """None if nothing new is safe."""
    candidate: Candidate | None = None
    """A later end, for a later run."""
    held_by: str | None = None
    """For people: the transactions that are in the way."""

    def stored_values(self) -> dict[str, Any]:
        """What the source's row remembers for the next run."""
        if self.candidate is None:
            return {"candidate_end": None, "candidate_waits_for": None, "held_by": self.held_by}
        waits = {
            "open": self.candidate.waits_for,
            "ripe_at": self.candidate.ripe_at.isoformat(),
            "seen_by": self.candidate.seen_by,
        }
        return {
            "candidate_end": bound_text(self.candidate.end),
            "candidate_waits_for": json.dumps(waits),
            "held_by": self.held_by,
        }


@contextmanager
def consult(database: Database) -> Iterator[Probe]:
    """A probe of the source, in a new transaction."""
    with database.connection() as connection:
        connection.rollback()
        yield database.server.probe(connection)


def find(
    probe: Probe,
    column: ColumnElement[Any],
    record: SourceRecord,
    *,
    end: Bound,
    now: datetime,
    lag: timedelta,
    is_lag_given: bool,
) -> Horizon:
    """Find how much up to `end` is safe, by waiting for the transactions that the source shows.

    Where it cannot show them, the lag alone decides, provided that the script has given one.
    """
    is_for_ids = isinstance(end, int)
    try:
        probe.check_horizon_is_visible(column, ids=is_for_ids)
        list_open_work = partial(probe.open_work, ids=is_for_ids)
        return wait(record, end=end, now=now, lag=lag, list_open_work=list_open_work)
    except CannotTell as reason:
        if not is_lag_given:
            raise _cannot_tell(record, reason) from None
        return wait(record, end=end, now=now, lag=lag)


def wait(
    record: SourceRecord,
    *,
    end: Any,
    now: datetime,
    lag: timedelta,
    list_open_work: Callable[[], list[OpenWork]] = list,
) -> Horizon:
    """Wait, for at most `WAIT`, for the work that is open now. Return how much up to `end` is safe.

    `end` was read before this call, at `now`. A time has `lag` taken off already; ids wait for it.
    """
    has_handed_out = record.frontier != record.start
    if has_handed_out and end <= record.frontier:
        return Horizon()
    is_for_ids = isinstance(end, int)
    began = time.monotonic()
    deadline = now + timedelta(seconds=WAIT)

    def earliest_stamp(work: OpenWork) -> datetime | None:
        """The earliest time that a row of this work can have. None if it is unknown, or for ids."""
        if is_for_ids or not work.began:
            return None
        return work.began.astimezone(timezone.utc) - lag

    open_work = list_open_work()
    waits_for = {}
    for work in open_work:
        stamp = earliest_stamp(work)
        if stamp is None or stamp < end:
            waits_for[work.token] = work.stage
    new = Candidate(end=end, waits_for=waits_for, ripe_at=now + lag if is_for_ids else now)
    old = Candidate.stored_in(record)

    while True:
        new = new.updated(open_work)
        if old:
            old = old.updated(open_work)
        waited = time.monotonic() - began
        clock = now + timedelta(seconds=waited)
        if new.is_safe(clock):
            return Horizon(end=end)
        if max(clock, new.ripe_at) > deadline:
            stamps = [earliest_stamp(work) for work in open_work if work.token in new.waits_for]
            return _held_back(new=new, old=old, open_work=open_work, stamps=stamps, now=clock)
        time.sleep(min(0.02 + waited / 4, 0.25))
        open_work = list_open_work()


def _held_back(
    *,
    new: Candidate,
    old: Candidate | None,
    open_work: list[OpenWork],
    stamps: list[Any],
    now: datetime,
) -> Horizon:
    """The horizon of a run that stops waiting for its own candidate, `new`.

    `old` is that of an earlier run. `stamps` has the earliest time, or None, of each transaction
    that `new` still waits for.
    """
    safe_ends: list[Any] = []
    # The older candidate is kept until it is safe, or a busy source would never move.
    kept = old or new
    if old and old.is_safe(now):
        safe_ends.append(old.end)
        kept = new
    if stamps and None not in stamps:
        safe_ends.append(min(stamps))

    overdue_tokens: set[str] = set()
    for candidate in (kept, new):
        if candidate.ripe_at <= now:
            overdue_tokens.update(candidate.waits_for)
    holders = [work for work in open_work if work.token in overdue_tokens]
    return Horizon(
        end=min(new.end, max(safe_ends)) if safe_ends else None,
        candidate=kept,
        held_by=_describe(holders) or None,
    )


def _describe(holders: list[OpenWork]) -> str:
    names = sorted({work.description for work in holders})
    if len(names) > _MOST_NAMED:
        names = [*names[:_MOST_NAMED], f"and {len(names) - _MOST_NAMED} more"]
    return "; ".join(names)


def _cannot_tell(record: SourceRecord, reason: CannotTell) -> SourceError:
    return SourceError(
        f"Source {record.name!r} cannot show its open transactions: {reason}. A row that commits "
        "late could be missed. Mend that, or pass lag= with the longest time that a row may take "
        "to become visible."
    )
