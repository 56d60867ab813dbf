"""`late_rows`: a finished window has grown, and cannot be mended or replayed unasked."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from sqlalchemy import Connection

from etlmanage.checks.common import advice
from etlmanage.checks.common.base import Check, is_counted
from etlmanage.errors import DatabaseError, ReplayRefused
from etlmanage.ledger import ids, increments, jobs
from etlmanage.ledger.findings import Finding, Kind, accept_command
from etlmanage.ledger.redo import consumers, losses, replays
from etlmanage.ledger.redo.replays import Due
from etlmanage.model.records import Cause, Clearing, IncrementRecord, RedoRequest
from etlmanage.model.wording import counted
from etlmanage.runtime.run import Run
from etlmanage.secrets.error_text import describe
from etlmanage.sources.base import Source
from etlmanage.sources.windows import counts
from etlmanage.sources.windows.counts import CountedWindow
from etlmanage.sources.windows.recount import Recount
from etlmanage.targets.base_write import RowCounts
from etlmanage.targets.removed import removed_rows
from etlmanage.writing.mending import KeysHeld

if TYPE_CHECKING:
    from etlmanage.sources.windows.base import Windows

log = logging.getLogger("etlmanage")

_IF_COMPLETE = "If the source still has all that was loaded"


class LateRows(Check):
    """Recounts finished windows, and has those that have grown mended, replayed or reported."""

    kind = Kind.LATE_ROWS

    def before_loading(self, source: Source) -> None:
        """Make each accepted count its window's lowest, which may then fall like any other."""
        for known in self.findings.of_kind(self.kind, source.record.id):
            if known.accepted_at and is_counted(source):
                self.ledger.write_if_alive(_raise_lowest_count, known)
                self.findings.close(known)

    def after_loading(self, source: Source) -> None:
        """Recount the windows whose turn it is."""
        if not is_counted(source):
            return
        try:
            self.judge(source, Recount(self.run, source).in_turn())
        except DatabaseError as error:
            log.warning("The recount of %r waits for a later run. %s", source.name, error)

    def before_redoing(self, source: Source, records: Sequence[IncrementRecord]) -> None:
        """Withdraw what the recount has queued, if it has waited and is no longer safe."""
        if not is_counted(source):
            return
        for record in records:
            if not (record.is_open and record.is_for_late_rows):
                continue
            redo = _Redo(self.run, record)
            why = redo.obstacle(source, record.cause)
            if why and not self.ledger.read(increments.may_be_cleaned_up, record):
                self.ledger.write_if_alive(replays.withdraw, record, self.ledger.id, why)
                self._report(redo, record.tried_rows or 0, why)

    def before_replay(self, record: IncrementRecord, source_rows: int | None) -> None:
        """Report the late rows to each consumer that does not follow replays.

        The replay ends this window's finding, but not the gap in such a history of it.
        """
        if source_rows is None or record.expected_rows is None:
            return
        known = self.findings.get(self.about(record))
        reported_rows = int(known.seen) if known else 0
        late_rows = max(source_rows, reported_rows) - record.expected_rows
        if late_rows <= 0:
            return
        for consumer in self.ledger.read(_consumers, record):
            if consumer.follows:
                continue
            finding = self.about(
                consumer.record,
                seen=f"{record.generation} {source_rows}",
                message=f"{record.label} of {record.job} has gained "
                f"{counted(late_rows, 'late row')} since {consumer.job.label} took it as increment "
                f"{consumer.record.id}. That job has follow_replays=False, so it does not take it "
                "again.",
                move="Add them to its output by hand, or go on without them. Then: "
                + accept_command(consumer.job, consumer.record.source, kind=self.kind),
            )
            self.findings.report(finding)

    def after_refusal(self, record: IncrementRecord, refusal: BaseException) -> None:
        """Report a window whose mending or replay was refused or has failed."""
        if not record.is_for_late_rows:
            return
        is_stop = refusal is self.findings.last_stop
        if is_stop or isinstance(refusal, DatabaseError):  # neither uses up the try
            self.ledger.write_if_alive(_change_counts, record, tried_rows=0)
        redo = _Redo(self.run, record)
        rows = record.tried_rows or 0
        if isinstance(refusal, ReplayRefused):
            why = str(refusal) if record.is_mending else f"its replay was refused ({refusal})"
            keys_held = refusal if isinstance(refusal, KeysHeld) else None
            self._report(redo, rows, why, keys_held=keys_held)
        elif not is_stop:
            why = f"the script failed at it with {describe(refusal)}"
            self._report(redo, rows, why, has_failed=True)

    def judge(
        self, source: Windows, windows: Sequence[CountedWindow], *, retry: bool = False
    ) -> None:
        """Queue or report each of these recounted windows that may have late rows.

        A window is tried once at each count, unless `retry` is set.
        """
        for window in windows:
            known = self.findings.get(self.finding(source.record, increment_id=window.id))
            cause = self._cause(source, window)
            if not window.has_grown:
                if known:
                    self.findings.close(known)
                # An old row may have left, and so hide a late one. Only a mending can tell.
                may_hide_late_row = known is not None or window.may_have_grown
                if not (may_hide_late_row and cause is Cause.MEND):
                    continue
            is_reported = known is not None and known.seen == str(window.source_rows_now)
            can_only_report = cause is Cause.GROWN and source.replay_late is None
            if is_reported and can_only_report:
                continue  # which saves reading its record in every run
            self._queue_or_report(source, window, cause, is_reported=is_reported, retry=retry)

    def _cause(self, source: Windows, window: CountedWindow) -> Cause:
        """How the window would get its late rows: MEND, or GROWN for a replay."""
        if not window.knows_keys:
            return Cause.GROWN
        output = self.run.output
        never_mends = output.cleanup or output.upserts or output.transient
        if never_mends and source.replay_late is not None:
            return Cause.GROWN
        return Cause.MEND

    def _queue_or_report(
        self,
        source: Windows,
        window: CountedWindow,
        cause: Cause,
        *,
        is_reported: bool,
        retry: bool,
    ) -> None:
        record = self.ledger.read(increments.get, window.id)
        if record is None or record.generation != window.generation or not record.is_closed:
            return  # it has changed since the recount read it
        rows = window.source_rows_now or 0
        redo = _Redo(self.run, record)
        was_tried = record.tried_rows == rows and not retry
        why = "that was tried once" if was_tried else redo.obstacle(source, cause)
        if not why:
            self._queue(source, window, record, cause)
            return
        if not is_reported:
            self._report(redo, rows, why)
        if not window.has_grown:  # only a mending could have told, so this count becomes normal
            self.ledger.write_if_alive(
                _change_counts, record, lowest_with_moved=window.now_with_moved
            )

    def _queue(
        self, source: Windows, window: CountedWindow, record: IncrementRecord, cause: Cause
    ) -> None:
        rows = window.source_rows_now or 0
        if window.has_grown:
            more = counted(rows - (window.expected_rows or 0), "more row")
            reason = f"The source has {more} in it than it had."
        else:
            reason = "A late row may have taken the place of one that has left it."
        verb = "mended" if cause is Cause.MEND else "loaded again"
        log.warning("%s is %s. %s", record.label, verb, reason)
        due = Due(record=record, request=RedoRequest(cause=cause, reason=reason))
        upserts = self.run.output.upserts and cause is Cause.GROWN

        def queue_late(connection: Connection) -> None:
            _change_counts(connection, record, tried_rows=rows)
            replays.queue_due(connection, [due], self.ledger.id, upserts=upserts)

        self.ledger.write_if_alive(queue_late)
        source.has_queued = True

    def _report(
        self,
        redo: _Redo,
        rows: int,
        why: str,
        *,
        keys_held: KeysHeld | None = None,
        has_failed: bool = False,
    ) -> None:
        """Report why the window was not loaded again, if its `rows` are more than it had."""
        record = redo.record
        late_rows = rows - (record.expected_rows or 0)
        if late_rows <= 0:
            return
        move = redo.next_move(keys_held)
        if has_failed:
            verify = f"etlmanage verify {self.ledger.job.arguments_with_source(record.source)}"
            move = f"Once that is put right, have the next run try again: {verify}. {move}"
        more = counted(late_rows, "more row")
        finding = self.about(
            record,
            seen=str(rows),
            message=f"The source has {more} in {record.label} than it had. It was not loaded "
            f"again: {why.removesuffix('.')}.",
            move=move,
        )
        self.findings.report(finding)


class _Redo:
    """The mending or replay of one window: what stands against it, and what to advise instead."""

    def __init__(self, run: Run, record: IncrementRecord) -> None:
        self.record = record
        self._run = run
        self._ledger = run.ledger
        self._output = run.output

    @cached_property
    def _removed_rows(self) -> RowCounts | None:
        """By table, the window's rows that someone has removed. None if they cannot be counted."""
        id = self.record.id
        return removed_rows(self._ledger, self._output.target, [id], self._run.lock_wait()).get(id)

    def obstacle(self, source: Windows, cause: Cause | None) -> str | None:
        """Why the run must leave the window as it is. None if it may go ahead."""
        is_mending = cause is Cause.MEND
        why = self._obstacle_to_mending(source) if is_mending else self._obstacle_to_replay(source)
        if why:
            return why
        for consumer in self._ledger.read(_consumers, self.record):
            if consumer.follows and not consumer.can_clear:
                return f"its consumer {consumer.job.label} cannot take its output back"
            if is_mending and not consumer.follows:
                return f"its consumer {consumer.job.label} does not follow replays"
        return None

    def _obstacle_to_mending(self, source: Windows) -> str | None:
        if self._output.cleanup or self._output.upserts:
            return "with cleanup= or upserts=, the job has output that etlmanage does not see"
        if self._output.transient:
            return "others delete from the job's tables"
        assert source.tracked
        primary_key = set(map(str.lower, source.tracked.primary_key))
        if primary_key != set(self.record.progress.evidence.key):
            return "the source had another primary key when it was loaded"
        removed = self._removed_rows
        if removed is None:
            return "this role cannot count its rows in the target"
        if removed:
            parts = [f"{counted(rows, 'row')} from {table}" for table, rows in removed.items()]
            return f"someone has removed {', '.join(parts)} that it left, perhaps on purpose"
        return None

    def _obstacle_to_replay(self, source: Windows) -> str | None:
        if source.replay_late is None:
            return "it is not known to be a plain copy that has the source's primary key"
        now = self._ledger.read(ids.clock)
        loaded_at = self.record.receipted_at or self.record.ended_at or now
        if now - loaded_at > source.replay_late:
            return "it was loaded longer ago than replay_late="
        if self._output.clearing is Clearing.NONE:
            return "the job declares no way to take its output back"
        if lost_rows := losses.by_replay(self._ledger.job, self.record):
            return f"the source has also lost {counted(lost_rows, 'row')} there"
        return None

    def next_move(self, keys_held: KeysHeld | None) -> str:
        """How a person can load the late rows, or go on without them."""
        record = self.record
        output = self._output
        job = self._ledger.read(jobs.get, record.job_id)
        accept = f"To go on without them: {accept_command(job, record.source, kind=Kind.LATE_ROWS)}"
        if output.clearing is Clearing.NONE:
            return f"{accept}. To load them, first declare tables= or cleanup=. {_hints(record)}"
        if keys_held and not keys_held.holders:  # no replay of this job removes those rows
            return accept
        # Without keys, a row that has moved would stay in its old window too.
        if_safe = "" if output.overwrites else ", if none has moved in from another window"
        if keys_held or losses.by_replay(job, record):
            window_ids = [record.id]
            if keys_held:
                window_ids += keys_held.holders
            replay = self._ledger.read(advice.replaying, job, window_ids, allow_shrink=True)
            return (
                f"{accept}. To have the rows that the source has now{if_safe}, and lose those that "
                f"it no longer has there: {replay}"
            )
        replay = self._ledger.read(advice.replaying, job, [record.id])
        if removed := self._removed_rows:
            pruned_tables = [table for table in output.tables if str(table).lower() in removed]
            if table := advice.table_with_rows_without_id(output, pruned_tables):
                return f"{accept}. {advice.about_rows_without_id(table)}"
            return (
                f"{accept}. {_IF_COMPLETE}{if_safe}, load them and bring the "
                f"removed rows back: {replay}"
            )
        if not output.overwrites:
            when = "If rows were only added there, and none has moved in or gone"
        elif self._ledger.read(consumers.has_followers, [record.id]):
            # A consumer would lose a row that is gone from both sides by then.
            when = f"{_IF_COMPLETE}, load them"
        else:
            when = "To load them"
        return f"{when}: {replay}. {accept}. {_hints(record)}".strip()


def _hints(record: IncrementRecord) -> str:
    """Advice for a window that cannot be mended."""
    if record.knows_keys:
        return ""
    return (
        "If the script leaves such rows out, give its condition as where=. To have runs replay "
        'by themselves, use replay_late="35d".'
    )


def _consumers(connection: Connection, record: IncrementRecord) -> list[consumers.Consumer]:
    return list(consumers.below(connection, [record.id]))


def _change_counts(connection: Connection, /, record: IncrementRecord, **values: int) -> None:
    counts.change(connection, [{"id": record.id, "generation": record.generation, **values}])


def _raise_lowest_count(connection: Connection, accepted: Finding) -> None:
    """Raise the window's lowest count to the one that was accepted."""
    window = increments.get(connection, accepted.increment_id or 0)
    if window is None or window.expected_rows is None:
        return
    rows = int(accepted.seen)
    late_rows = rows - window.expected_rows
    if late_rows > 0:
        _change_counts(
            connection,
            window,
            lowest_rows=rows,
            rows_kept=window.rows_kept + late_rows,
            lowest_with_moved=rows + window.moved,
        )
