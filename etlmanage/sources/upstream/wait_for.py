"""Holding an upstream increment back until other jobs have loaded its time window."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime

from sqlalchemy import Connection

from etlmanage.errors import SourceError, UsageError
from etlmanage.ledger import increments, sources
from etlmanage.ledger.redo import waits
from etlmanage.model.limits import checked_name
from etlmanage.model.records import SourceKind, SourceRecord
from etlmanage.sources.base import Run

Window = tuple[datetime, datetime]


class AwaitedJobs:
    """The jobs that a consumer names in `wait_for=`. There may be none."""

    def __init__(self, wait_for: Iterable[str] | str) -> None:
        if not isinstance(wait_for, Iterable):
            raise UsageError(f"wait_for= takes the names of jobs, not {wait_for!r}. Pass a list.")
        names = [wait_for] if isinstance(wait_for, str) else wait_for
        self._names = sorted({checked_name(name, "A name in wait_for=") for name in names})
        self._waits_until: datetime | None = None
        """The earliest end of a window that the last call of `ready` held back."""

    def put_on_record(self, run: Run, consumer: SourceRecord) -> SourceRecord:
        """Store the names in the consumer's row if they have changed, and return that row."""
        stored_names = json.dumps(self._names) if self._names else None
        if consumer.wait_for == stored_names:
            return consumer

        def begin_waiting(connection: Connection) -> SourceRecord:
            waits.store_names(connection, consumer.id, self._names)
            sources.change(connection, consumer.id, waits_until=None, waits_for=None)
            changed = sources.get(connection, consumer.id)
            if stored_names:
                waits.catch_up(connection, changed)
            return changed

        return run.ledger.write_if_alive(begin_waiting)

    def record_wait(self, run: Run, consumer: SourceRecord) -> SourceRecord:
        """Store how far the awaited jobs must load if that has changed, and return the row."""
        until = self._waits_until
        if consumer.waits_until == until:
            return consumer
        text = f"{until:%Y-%m-%d %H:%M} UTC" if until else None
        run.ledger.write_if_alive(sources.change, consumer.id, waits_until=until, waits_for=text)
        return replace(consumer, waits_until=until)

    def ready(self, run: Run, consumer: SourceRecord, ids: list[int]) -> dict[int, Window | None]:
        """Choose the upstream increments that need wait no longer.

        Each comes with the time window that it stems from, or with None if no job is awaited.
        """
        self._waits_until = None
        if not self._names or not ids:
            return dict.fromkeys(ids)
        before = run.output.target.snapshot_time()
        windows = _stem_windows(run, consumer, ids)
        marks = [run.ledger.read(_mark, name, consumer, before) for name in self._names]
        ready: dict[int, Window | None] = {}
        held_ends = []
        for increment_id, (start, end) in windows.items():
            if any(mark is None or mark < end for mark in marks):
                held_ends.append(end)
                run.ledger.looks.limit(consumer.id, start)
            else:
                ready[increment_id] = (start, end)
        self._waits_until = min(held_ends, default=None)
        return ready


def _stem_windows(run: Run, consumer: SourceRecord, ids: list[int]) -> dict[int, Window]:
    """By id, the time window that each of these upstream increments stems from."""
    windows = {}
    for increment_id, stem in run.ledger.read(increments.stems, ids).items():
        if not isinstance(stem.start, datetime):
            raise SourceError(
                f"Increment {increment_id} of {consumer.name} stems from no time window, so "
                "nothing says how long to wait for other jobs. Leave out wait_for=, or narrow "
                "upstream() with source=."
            )
        windows[increment_id] = (stem.start, stem.end)
    return windows


def _mark(
    connection: Connection, name: str, consumer: SourceRecord, before: datetime | None
) -> datetime | None:
    """How far the job of this name has loaded its time windows."""
    awaited = waits.awaited(connection, name, consumer)
    time_source_ids = [source.id for source in awaited if source.kind is SourceKind.TIME]
    if awaited and not time_source_ids:
        raise SourceError(
            f"wait_for= names {name}, which has no time windows, and so no mark to wait for. Name "
            "a job that loads by time_windows()."
        )
    return waits.mark(connection, time_source_ids, before)
