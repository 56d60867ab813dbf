"""`source_changed`: another `where=`, or for a plain copy another primary key or other columns."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import datetime
from typing import TYPE_CHECKING

from sqlalchemy import Connection

from etlmanage.checks.common import advice
from etlmanage.checks.common.base import Check, is_counted, is_windows
from etlmanage.checks.common.findings import Findings
from etlmanage.errors import DatabaseError, SourceError
from etlmanage.ledger import ids, increments, jobs, sources
from etlmanage.ledger.findings import Kind, accepting
from etlmanage.ledger.increments import c
from etlmanage.ledger.redo import losses
from etlmanage.model.frozen import frozen
from etlmanage.model.records import Cause, SourceRecord
from etlmanage.runtime.run import Run
from etlmanage.sources.base import Copy, Source
from etlmanage.sources.windows import counts
from etlmanage.sources.windows.recount import Recount
from etlmanage.targets.base import TableName

if TYPE_CHECKING:
    from etlmanage.sources.windows.base import Windows

log = logging.getLogger("etlmanage")


@frozen
class Shape:
    """What a plain copy last wrote into one table."""

    primary_key: Sequence[str]
    columns: Sequence[str]
    is_whole: bool
    gone: Sequence[str] = ()


class SourceChanged(Check):
    """A finding that stops is about the source. One about columns names the table too."""

    kind = Kind.SOURCE_CHANGED

    def __init__(self, run: Run, findings: Findings) -> None:
        super().__init__(run, findings)
        self._records: dict[int, SourceRecord] = {}
        self._to_count_anew: set[int] = set()

    def before_opening(self, source: Source) -> None:
        if not is_windows(source):
            return
        shapes = _shapes(source.record)
        key = source.tracked.primary_key if source.tracked and shapes else None
        old_filter = source.record.row_filter
        if old_filter is None:
            old_filter = self.ledger.read(_last_filter, source.record)
        self._stop_if_other(source, old_filter, shapes, key)
        if (old_filter or "") != source.filter_print:
            self.ledger.write_if_alive(counts.forget, source.record.id)
            self._to_count_anew.add(source.record.id)
        if key is not None:
            shapes = {table: replace(shape, primary_key=key) for table, shape in shapes.items()}
        source.keep(self.run, row_filter=source.filter_print, copies=_stored(shapes))
        self.findings.close(self.finding(source.record))
        self._records[source.record.id] = source.record
        for table, shape in shapes.items():
            if shape.is_whole and source.tracked:
                self._follow(
                    source.record.id, table, replace(shape, columns=source.tracked.columns)
                )

    def before_loading(self, source: Source) -> None:
        """Counts that were taken under another condition are taken anew, all at once."""
        if source.record.id in self._to_count_anew and is_counted(source):
            self._to_count_anew.remove(source.record.id)
            try:
                for _ in Recount(self.run, source).of_range():
                    self.run.check()
            except DatabaseError as error:
                log.warning("Later runs count the windows of %r anew. %s", source.name, error)

    def before_copy(self, source_id: int, table: TableName, copy: Copy) -> None:
        now = Shape(primary_key=copy.primary_key, columns=copy.columns, is_whole=copy.is_whole)
        copy.gone = self._follow(source_id, str(table).lower(), now).gone

    def before_end(self, source: Source) -> None:
        """A finding about columns ends once all rows have been loaded again."""
        for known in self.findings.of_kind(self.kind, source.record.id):
            if known.table_name and not known.accepted_at:
                since = datetime.fromisoformat(known.seen)
                if not self.ledger.read(_has_older_rows, source.record, since):
                    self.findings.close(known)

    def _stop_if_other(
        self,
        source: Windows,
        old_filter: str | None,
        shapes: dict[str, Shape],
        key: list[str] | None,
    ) -> None:
        changes, first = [], ""
        if old_filter not in (None, source.filter_print):
            changes.append(
                "has another where= than before, so the windows that are loaded may lack rows, or "
                "have too many"
            )
        old_key = next((shape.primary_key for shape in shapes.values()), ())
        if old_key and key is not None and _lower(key) != _lower(old_key):
            new_key = f"({', '.join(key)})" if key else "none"
            changes.append(
                f"had the primary key ({', '.join(old_key)}) and now has {new_key}, so one of its "
                "rows could be taken for another"
            )
            if self.run.output.keys:
                first = ", see that keys= and the target's unique index tell them apart, and run"
        if not changes:
            return
        if self.ledger.read(increments.has_any, source.record, c.attempts > 0):
            seen = self.finding(
                source.record,
                seen=json.dumps([source.filter_print, key]),
                message=f"Source {source.name!r} {'; and it '.join(changes)}.",
                move=f"Undo the change. Or, to keep what is loaded and go on{first}: "
                + accepting(self.ledger.job, source.name, kind=self.kind),
            )
            self.findings.stop(seen, SourceError)

    def _follow(self, source_id: int, table: str, now: Shape) -> Shape:
        """Put the shape on record, and report the columns that it has gained or lost."""
        if source_id not in self._records:  # in a worker
            self._records[source_id] = self.ledger.read(sources.get, source_id)
        record = self._records[source_id]
        shapes = _shapes(record)
        if before := shapes.get(table):
            gained = _without(now.columns, before.columns)
            lost = _without(before.columns, now.columns)
            now = replace(now, gone=_without([*before.gone, *lost], now.columns))
            if gained or lost:
                self._report_columns(record, table, gained, lost)
        if (stored := _stored({**shapes, table: now})) != record.copies:
            self.ledger.write_if_alive(sources.change, source_id, copies=stored)
            self._records[source_id] = replace(record, copies=stored)
        return now

    def _report_columns(
        self, record: SourceRecord, table: str, gained: list[str], lost: list[str]
    ) -> None:
        now = self.ledger.read(ids.clock)
        if not self.ledger.read(_has_older_rows, record, now):
            return
        about = self.finding(record, table_name=table)
        known = self.findings.get(about)
        sentences = [known.message] if known and not known.accepted_at else []
        rows = f"The rows of {table} that were loaded before {now:%Y-%m-%d %H:%M:%S} UTC"
        if gained:
            sentences.append(
                f"Source {record.name!r} has gained {_columns(gained)}. {rows} lack that."
            )
        if lost:
            sentences.append(
                f"Source {record.name!r} has lost {_columns(lost)}. {rows} still have that, and "
                "those that are written from now on have NULL."
            )
        job = self.ledger.read(jobs.get, record.job_id)
        move = f"To leave them as they are: {accepting(job, record.name, kind=self.kind)}"
        if gained and not self.ledger.read(losses.any_by_replay, job, record):
            replay = f"etlmanage replay {job.with_source(record.name)} --all"
            loaded = self.ledger.read(increments.ids_of, record)
            move += (
                ". If the source still has all the rows, load them again, and with them any that "
                "were removed from the target: "
                + self.ledger.read(advice.with_consumers, replay, loaded)
            )
        self.findings.report(
            replace(about, seen=now.isoformat(), message=" ".join(sentences), move=move)
        )


def _shapes(record: SourceRecord) -> dict[str, Shape]:
    return {table: Shape(**shape) for table, shape in json.loads(record.copies or "{}").items()}


def _stored(shapes: dict[str, Shape]) -> str | None:
    return json.dumps({table: asdict(shape) for table, shape in shapes.items()}) if shapes else None


def _lower(names: Sequence[str]) -> set[str]:
    return set(map(str.lower, names))


def _without(names: Sequence[str], others: Sequence[str]) -> list[str]:
    return [name for name in names if name.lower() not in _lower(others)]


def _columns(names: list[str]) -> str:
    return f"the column {names[0]}" if len(names) == 1 else f"the columns {', '.join(names)}"


def _last_filter(connection: Connection, record: SourceRecord) -> str | None:
    """For a ledger that was rebuilt from receipts. None if the last window does not say."""
    for window in counts.windows(connection, record, newest=True, limit=1):
        return increments.listed(connection, [window.id])[0].progress.evidence.row_filter
    return None


def _has_older_rows(connection: Connection, record: SourceRecord, time: datetime) -> bool:
    """A mending leaves the rows that a window had."""
    is_older = (c.receipted_at <= time) | c.cause.in_([Cause.MEND.value, Cause.MEND_AGAIN.value])
    return increments.has_any(connection, record, ~c.retracted, c.target_rows > 0, is_older)
