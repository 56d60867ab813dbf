"""Holding an upstream increment back until other jobs have loaded its time window."""

from __future__ import annotations

import json
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from sqlalchemy import Connection

from etlmanage.errors import SourceError, UsageError
from etlmanage.ledger import increments, sources
from etlmanage.ledger.redo import waits
from etlmanage.model.limits import checked_name
from etlmanage.model.records import SourceKind, SourceRecord
from etlmanage.secrets.masking import shown
from etlmanage.sources.base import Run


class Gate:
    def __init__(self, wait_for: Iterable[str] | str) -> None:
        if not isinstance(wait_for, Iterable):
            raise UsageError(f"wait_for= takes the names of jobs, not {wait_for!r}. Pass a list.")
        given = [wait_for] if isinstance(wait_for, str) else wait_for
        self._names = sorted({checked_name(one, "A name in wait_for=") for one in given})
        self.waits_for: str | None = None
        """As of the last look, for people."""

    def open(self, run: Run, consumer: SourceRecord) -> SourceRecord:
        wanted = json.dumps(self._names) if self._names else None

        def begin_waiting(connection: Connection) -> SourceRecord:
            sources.change(connection, consumer.id, wait_for=wanted, waits_for=None)
            changed = sources.get(connection, consumer.id)
            if wanted:
                waits.catch_up(connection, changed)
            return changed

        return consumer if consumer.wait_for == wanted else run.ledger.write_if_alive(begin_waiting)

    def passing(self, run: Run, consumer: SourceRecord, ids: list[int]) -> dict[int, Any]:
        """Those that may be offered, each with the range of its window if that matters."""
        self.waits_for = None
        if not self._names or not ids:
            return dict.fromkeys(ids)
        before = run.output.target.sees_until()
        stems = run.ledger.read(increments.stems, ids)
        for id, stem in stems.items():
            if not isinstance(stem.start, datetime):
                raise SourceError(
                    f"Increment {id} of {consumer.name} stems from no time window, so nothing says "
                    "how long to wait for other jobs. Leave out wait_for=, or narrow upstream() "
                    "with source=."
                )
        marks = {name: run.ledger.read(_mark, name, consumer, before) for name in self._names}

        def behind(end: datetime) -> list[str]:
            return [name for name, mark in marks.items() if mark is None or mark < end]

        if held := [stem.end for stem in stems.values() if behind(stem.end)]:
            end = min(held)
            self.waits_for = shown(f"{', '.join(behind(end))} to reach {end:%Y-%m-%d %H:%M} UTC")
        return {id: (one.start, one.end) for id, one in stems.items() if not behind(one.end)}


def _mark(
    connection: Connection, name: str, consumer: SourceRecord, before: datetime | None
) -> datetime | None:
    found = waits.awaited(connection, name, consumer)
    timed = [one.id for one in found if one.kind is SourceKind.TIME]
    if found and not timed:
        raise SourceError(
            f"wait_for= names {name}, which has no time windows, and so no mark to wait for. Name "
            "a job that loads by time_windows()."
        )
    return waits.mark(connection, timed, before)
