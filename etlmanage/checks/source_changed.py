"""`source_changed`: another `where=`, or for a copy another primary key or other columns."""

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
from etlmanage.ledger.findings import Kind, accept_command
from etlmanage.ledger.increments import c
from etlmanage.ledger.redo import losses
from etlmanage.model.frozen import frozen
from etlmanage.model.records import Cause, SourceRecord
from etlmanage.runtime.run import Run
from etlmanage.sources.base import Copy, Source
from etlmanage.sources.windows import counts
from etlmanage.sources.windows.recount import Recount
from etlmanage.targets.table_names import TableName

if TYPE_CHECKING:
    from etlmanage.sources.windows.base import Windows

log = logging.getLogger("etlmanage")


@frozen
class Shape:
    """What a plain copy last wrote into one table."""

    primary_key: Sequence[str]
    columns: Sequence[str]
    is_whole: bool
    """Whether it copies whichever columns the source's table has."""
    gone: Sequence[str] = ()
    """The columns that earlier copies had."""


class SourceChanged(Check):
    """A finding that stops is about the source. One about columns names the table too."""

    kind = Kind.SOURCE_CHANGED

    def __init__(self, run: Run, findings: Findings) -> None:
        super().__init__(run, findings)
        self._records: dict[int, SourceRecord] = {}
        """The sources' records by id, with the shapes as this check has last stored them."""
        self._to_count_anew: set[int] = set()
        """The ids of the sources whose `where=` has changed."""

    def before_opening(self, source: Source) -> None:
        """Stop if `where=` or the primary key has changed, and put the present ones on record."""
        if not is_windows(source):
            return
        shapes = _shapes(source.record)
        key = source.tracked.primary_key if source.tracked and shapes else None
        old_filter = source.record.row_filter
        if old_filter is None:
            old_filter = self.ledger.read(_last_filter, source.record)
        self._stop_if_changed(source, old_filter=old_filter, old_shapes=shapes, key=key)
        if (old_filter or "") != source.filter_fingerprint:
            self.ledger.write_if_alive(counts.forget, source.record.id)
            self._to_count_anew.add(source.record.id)
        if key is not None:
            shapes = {table: replace(shape, primary_key=key) for table, shape in shapes.items()}
        source.change_if_different(
            self.run, row_filter=source.filter_fingerprint, copies=_stored(shapes)
        )
        self.findings.close(self.finding(source.record))
        self._records[source.record.id] = source.record
        for table, shape in shapes.items():
            if shape.is_whole and source.tracked:
                new_shape = replace(shape, columns=source.tracked.columns)
                self._update_shape(source.record.id, table, new_shape)

    def before_loading(self, source: Source) -> None:
        """Take anew, all at once, the counts that were taken under another `where=`."""
        if source.record.id not in self._to_count_anew or not is_counted(source):
            return
        self._to_count_anew.remove(source.record.id)
        try:
            for _page in Recount(self.run, source).of_range():
                self.run.check()
        except DatabaseError as error:
            log.warning("Later runs count the windows of %r anew. %s", source.name, error)

    def before_copy(self, source_id: int, table: TableName, copy: Copy) -> None:
        """Put the copy's shape on record, and fill in the columns that it no longer has."""
        shape = Shape(primary_key=copy.primary_key, columns=copy.columns, is_whole=copy.is_whole)
        copy.dropped_columns = self._update_shape(source_id, str(table).lower(), shape).gone

    def after_looking(self, source: SourceRecord, dropped_columns: Sequence[str] | None) -> None:
        """Report the columns that a mirrored table has, and its source no longer."""
        about = self.finding(source, table_name=source.name.lower())
        if dropped_columns is None:
            return
        if not dropped_columns:
            self.findings.close(about)
            return
        accept = accept_command(self.ledger.job, source.name, kind=self.kind)
        finding = replace(
            about,
            seen=json.dumps(sorted(dropped_columns)),
            message=f"The source has lost {_columns_text(list(dropped_columns))}. In {source.name} "
            "that stays, as NULL.",
            move=f"Drop it there when nothing reads it any more. Or, to leave it: {accept}",
        )
        self.findings.report(finding)

    def before_end(self, source: Source) -> None:
        """Close a finding about columns once all rows have been loaded again."""
        for known in self.findings.of_kind(self.kind, source.record.id):
            if known.table_name and not known.accepted_at:
                changed_at = datetime.fromisoformat(known.seen)
                if not self.ledger.read(_has_older_rows, source.record, changed_at):
                    self.findings.close(known)

    def _stop_if_changed(
        self,
        source: Windows,
        *,
        old_filter: str | None,
        old_shapes: dict[str, Shape],
        key: list[str] | None,
    ) -> None:
        """Stop a source that has loaded windows under another `where=` or primary key."""
        changes = []
        precaution = ""
        if old_filter is not None and old_filter != source.filter_fingerprint:
            changes.append(
                "has another where= than before, so the windows that are loaded may lack rows, or "
                "have too many"
            )
        old_key = next((shape.primary_key for shape in old_shapes.values()), ())
        if old_key and key is not None and _lower(key) != _lower(old_key):
            new_key = f"({', '.join(key)})" if key else "none"
            changes.append(
                f"had the primary key ({', '.join(old_key)}) and now has {new_key}, so one of its "
                "rows could be taken for another"
            )
            if self.run.output.keys:
                precaution = (
                    ", see that keys= and the target's unique index tell them apart, and run"
                )
        if not changes or not self.ledger.read(increments.has_any, source.record, c.attempts > 0):
            return
        finding = self.finding(
            source.record,
            seen=json.dumps([source.filter_fingerprint, key]),
            message=f"Source {source.name!r} {'; and it '.join(changes)}.",
            move=f"Undo the change. Or, to keep what is loaded and go on{precaution}: "
            + accept_command(self.ledger.job, source.name, kind=self.kind),
        )
        self.findings.stop(finding, SourceError)

    def _update_shape(self, source_id: int, table: str, shape: Shape) -> Shape:
        """Put the shape on record, and report the columns that it has gained or lost.

        Returns it with `gone` filled in.
        """
        if source_id not in self._records:  # in a worker
            self._records[source_id] = self.ledger.read(sources.get, source_id)
        record = self._records[source_id]
        shapes = _shapes(record)
        if old_shape := shapes.get(table):
            gained = _without(shape.columns, old_shape.columns)
            lost = _without(old_shape.columns, shape.columns)
            shape = replace(shape, gone=_without([*old_shape.gone, *lost], shape.columns))
            if gained or lost:
                self._report_columns(record, table, gained=gained, lost=lost)
        shapes[table] = shape
        stored = _stored(shapes)
        if stored != record.copies:
            self.ledger.write_if_alive(sources.change, source_id, copies=stored)
            self._records[source_id] = replace(record, copies=stored)
        return shape

    def _report_columns(
        self, record: SourceRecord, table: str, *, gained: list[str], lost: list[str]
    ) -> None:
        now = self.ledger.read(ids.clock)
        if not self.ledger.read(_has_older_rows, record, now):
            return
        about = self.finding(record, table_name=table)
        known = self.findings.get(about)
        sentences = []
        if known and not known.accepted_at:  # the earlier change is still open
            sentences.append(known.message)
        old_rows = f"The rows of {table} that were loaded before {now:%Y-%m-%d %H:%M:%S} UTC"
        if gained:
            sentences.append(
                f"Source {record.name!r} has gained {_columns_text(gained)}. {old_rows} lack that."
            )
        if lost:
            sentences.append(
                f"Source {record.name!r} has lost {_columns_text(lost)}. {old_rows} still have "
                "that, and those that are written from now on have NULL."
            )
        move = self._advice_on_columns(record, has_gained=bool(gained))
        self.findings.report(
            replace(about, seen=now.isoformat(), message=" ".join(sentences), move=move)
        )

    def _advice_on_columns(self, record: SourceRecord, *, has_gained: bool) -> str:
        job = self.ledger.read(jobs.get, record.job_id)
        move = f"To leave them as they are: {accept_command(job, record.name, kind=self.kind)}"
        if has_gained and not self.ledger.read(losses.any_by_replay, job, record):
            replay = f"etlmanage replay {job.arguments_with_source(record.name)} --all"
            loaded_ids = self.ledger.read(increments.ids_of, record)
            move += (
                ". If the source still has all the rows, load them again, and with them any that "
                "were removed from the target: "
                + self.ledger.read(advice.with_consumers, replay, loaded_ids)
            )
        return move


def _shapes(record: SourceRecord) -> dict[str, Shape]:
    """The shapes on record, by table."""
    return {table: Shape(**shape) for table, shape in json.loads(record.copies or "{}").items()}


def _stored(shapes: dict[str, Shape]) -> str | None:
    if not shapes:
        return None
    return json.dumps({table: asdict(shape) for table, shape in shapes.items()})


def _lower(names: Sequence[str]) -> set[str]:
    return set(map(str.lower, names))


def _without(names: Sequence[str], others: Sequence[str]) -> list[str]:
    """The names that are not among the others, in any case."""
    left_out = _lower(others)
    return [name for name in names if name.lower() not in left_out]


def _columns_text(names: list[str]) -> str:
    return f"the column {names[0]}" if len(names) == 1 else f"the columns {', '.join(names)}"


def _last_filter(connection: Connection, record: SourceRecord) -> str | None:
    """The digest of `where=` that the last window has, if any.

    A ledger that was rebuilt from receipts has it only there.
    """
    newest = counts.done_windows(connection, record, newest=True, limit=1)
    if not newest:
        return None
    window = increments.listed(connection, [newest[0].id])[0]
    return window.progress.evidence.row_filter


def _has_older_rows(connection: Connection, record: SourceRecord, time: datetime) -> bool:
    """Whether the target has rows of that source that were loaded by that time."""
    # A mending leaves the rows that a window had.
    was_mended = c.cause.in_([Cause.MEND.value, Cause.MEND_AGAIN.value])
    is_older = (c.receipted_at <= time) | was_mended
    return increments.has_any(connection, record, ~c.retracted, c.target_rows > 0, is_older)
