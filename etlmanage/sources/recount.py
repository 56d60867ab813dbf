"""The recount, which finds rows that appear behind the mark. docs/checks.md has the rules."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

from sqlalchemy import Connection

from etlmanage.db.types import now
from etlmanage.ledger import counts, findings, ids, increments, replays, sources
from etlmanage.ledger.counts import Counted
from etlmanage.ledger.findings import Finding, Kind
from etlmanage.ledger.replays import Due
from etlmanage.ledger.rows import read_bound
from etlmanage.records import Cause, Clearing, IncrementRecord, Order, SourceRecord, bound_text
from etlmanage.sources.base import Run

WINDOWS, ROWS = 32, 20_000
"""A run recounts this much of the newest, and as much again in turn; and one window at least."""
SHARE = 0.05
"""Of a run's time: for counts as windows are loaded, and as much again for further turns."""
FREE, LEAST_LIMIT, MOST_SAVED = 0.1, 1.0, 600.0
"""Seconds: what any run may spend, what any count is given, and the most that runs save up."""
RESTATED = timedelta(days=35)

log = logging.getLogger("etlmanage")


@dataclass
class State:
    """What runs hand on to each other."""

    turn: str | None = None
    """Where the next turn begins."""
    saved: float = 0
    """Seconds. A slow count is paid for by the runs that then go without."""
    price: float = 0
    """What must be saved before a count that was cancelled is tried again."""
    is_indexed: bool | None = None

    @classmethod
    def of(cls, source: SourceRecord) -> State:
        return cls(**json.loads(source.recount or "{}"))

    def __str__(self) -> str:
        return json.dumps(asdict(self))


@dataclass(frozen=True)
class Table:
    """What a recount needs of the source."""

    count: Callable[[Sequence[Any], float | None], list[int] | None]
    """Of anything with a `start` and an `end`, within so many seconds."""
    begins_before_oldest_row: Callable[[Any], bool]
    lookback: timedelta


class Recount:
    def __init__(self, run: Run, source: SourceRecord, table: Table) -> None:
        self._run, self._me, self._source, self._table = run, run.ledger, source, table
        self._seen: dict[int, tuple[Counted, int]] = {}
        self.has_queued = False

    def in_turn(self, began: float) -> None:
        """The newest windows, and the next of the older ones. `began` is the run's start."""
        state, start = State.of(self._source), time.monotonic()
        state.saved = min(state.saved + 2 * SHARE * max(start - began, 0.4), MOST_SAVED)
        progress: dict[str, Any] = {}
        if state.saved >= state.price:
            limit = max(LEAST_LIMIT, state.saved)
            newest, older = self._me.read(self._next, state.turn, None)
            if not newest:
                return
            has_counted = self._count([*older, *newest], limit)
            until = newest[-1].start
            while has_counted and older and time.monotonic() - start < SHARE * (start - began):
                after = bound_text(older[-1].end)
                if not (more := self._me.read(self._next, after, until)[1]):
                    break
                has_counted, older = self._count(more, limit), more
            state.price = 0 if has_counted or limit >= MOST_SAVED else min(2 * limit, MOST_SAVED)
            if not state.price:
                progress = self._advance(state, older, until)
            state.saved = max(state.saved - max(time.monotonic() - start - FREE, 0), -MOST_SAVED)
            state.saved *= bool(state.price) or state.saved < 0 or limit > LEAST_LIMIT
        self._judge(recount=str(state), **progress)

    def all_of(self, since: Any = None, until: Any = None) -> bool:
        """Whatever it costs. False if the source could not be counted."""
        if has_counted := self._count_all(since, until):
            is_whole = {"recounted_at": now(), "recount_percent": 100} if since is None else {}
            self._judge(**is_whole)
        return has_counted

    def matches_from(self, since: Any) -> bool:
        """Whether the windows that reach past that point have as many rows as they had."""
        found = self._me.read(counts.windows, self._source)
        reaching = [one for one in found if one.end > since]
        return self._table.count(reaching, None) == [one.expected for one in reaching]

    def _next(
        self, connection: Connection, turn: str | None, until: Any
    ) -> tuple[list[Counted], list[Counted]]:
        newest = []
        if until is None:
            newest = _portion(counts.windows(connection, self._source, newest=True, limit=WINDOWS))
            until = newest[-1].start if newest else None
        older = counts.windows(connection, self._source, read_bound(turn), until, limit=WINDOWS)
        return newest, _portion(older)

    def _advance(self, state: State, older: list[Counted], until: Any) -> dict[str, Any]:
        first: Any = self._source.start
        if not older or older[-1].end >= until:
            state.turn = None
            return {"recounted_at": now(), "recount_percent": 100}
        state.turn = bound_text(older[-1].end)
        share = (older[-1].end - first) / (until - first) if older[-1].end > first else 0
        return {"recount_percent": min(int(100 * share), 99)}

    def _count_all(self, since: Any = None, until: Any = None) -> bool:
        found = self._me.read(counts.windows, self._source, None, until)
        return self._count([one for one in found if since is None or one.end > since], None)

    def _count(self, windows: list[Counted], seconds: float | None) -> bool:
        """The ledger is read first, so a row that it has as moved has left before it is counted."""
        if seconds:  # what this run has loaded, it has just counted
            windows = [one for one in windows if one.instance_id != self._me.id]
        found = self._table.count(windows, seconds) if windows else []
        self._seen |= {one.id: (one, n) for one, n in zip(windows, found or (), strict=False)}
        return found is not None

    def _judge(self, **of_source: Any) -> None:
        dues, late, is_whole = [], [], False
        for window, rows in self._grown():
            record = self._me.read(increments.get, window.id)
            assert record
            known = self._run.findings.get(self._about(window.id))
            if record.generation != window.generation or (known and known.seen == str(rows)):
                continue
            why, shrunk = self._hindrance(record, rows), None
            if not why and not self._run.output.overwrites:
                is_whole = is_whole or self._count_all()
                shrunk = self._shrunk() if is_whole else None
                why = None if is_whole else "the source could not be counted whole"
                if shrunk:
                    why = (
                        f"increment {shrunk} has fewer rows than it had, so a row may have moved "
                        "from there, and would be loaded twice"
                    )
            if not why:
                more = rows - (window.expected or 0)
                reason = f"The source has {more:,} more rows in it than were loaded."
                log.warning("%s is loaded again. %s", record.label, reason)
                dues.append((Due(record, Order(cause=Cause.GROWN, reason=reason)), rows))
            elif not self._is_looked_back_at(window):
                late.append(findings.late_rows(self._me.job, record, rows, why, shrunk))
        self._me.write_if_alive(self._note_counts, dues, of_source)
        self.has_queued = bool(dues)
        for one in late:
            self._run.findings.report(one)
        for window, rows in self._seen.values():
            if rows <= (window.expected or 0):
                self._run.findings.close(self._about(window.id))

    def _grown(self) -> list[tuple[Counted, int]]:
        found = self._seen.values()
        return [
            (one, rows) for one, rows in found if one.expected is not None and rows > one.expected
        ]

    def _note_counts(
        self, connection: Connection, dues: list[tuple[Due, int]], of_source: dict[str, Any]
    ) -> None:
        if of_source:
            sources.change(connection, self._source.id, **of_source)

        def row(one: Counted | IncrementRecord, **values: int) -> dict[str, int]:
            return {"id": one.id, "generation": one.generation, **values}

        seen, queued = self._seen.values(), {due.record.id for due, _ in dues}
        fresh = [
            row(one, source_rows=rows, rows_kept=one.moved)
            for one, rows in seen
            if one.expected is None
            or (rows > one.expected and one.id not in queued and self._is_looked_back_at(one))
        ]
        counts.change(connection, fresh)
        changed = ((one, rows) for one, rows in seen if rows != one.source_rows_now)
        counts.change(connection, [row(one, source_rows_now=rows) for one, rows in changed])
        counts.change(connection, [row(due.record, tried_rows=rows) for due, rows in dues])
        upserts = self._run.output.upserts
        replays.queue_due(connection, [due for due, _ in dues], self._me.id, upserts=upserts)

    def _hindrance(self, record: IncrementRecord, rows: int) -> str | None:
        output = self._run.output
        if record.tried_rows == rows:
            return "that was tried once"
        if record.ended_at and self._me.read(ids.clock) - record.ended_at > RESTATED:
            return f"it was loaded more than {RESTATED.days} days ago"
        if output.clearing is Clearing.NONE:
            return "the job declares no way to take its output back"
        if output.transient:
            return "others delete from the job's tables"
        return self._me.read(lambda db: next(counts.hindrances(db, record.id), None))

    def _shrunk(self) -> int | None:
        """Not by retention, which has emptied a window before it eats into the next."""
        has_emptied = False
        for one, rows in sorted(self._seen.values(), key=lambda seen: seen[0].start):
            if rows < (one.expected or 0):
                if (rows and not has_emptied) or not self._table.begins_before_oldest_row(one):
                    return one.id
                has_emptied = True
        return None

    def _is_looked_back_at(self, window: Counted) -> bool:
        """Whether the next window reads all of it again."""
        back: Any = self._table.lookback
        return bool(back and self._source.frontier and window.start >= self._source.frontier - back)

    def _about(self, id: int) -> Finding:
        mine: Any = {"job_id": self._source.job_id, "source_id": self._source.id}
        return Finding(kind=Kind.LATE_ROWS, increment_id=id, **mine)


def _portion(windows: list[Counted]) -> list[Counted]:
    rows = 0
    for place, one in enumerate(windows):
        if (rows := rows + (one.source_rows or 0)) > ROWS:
            return windows[: place or 1]
    return windows
