"""`late_rows`: a finished window has grown, and cannot be mended or replayed unasked."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from sqlalchemy import Connection

from etlmanage.checks.common import advice
from etlmanage.checks.common.base import Check, is_counted
from etlmanage.errors import DatabaseError, ReplayRefused
from etlmanage.ledger import ids, increments, jobs
from etlmanage.ledger.findings import Finding, Kind, accepting
from etlmanage.ledger.redo import consumers, losses, replays
from etlmanage.ledger.redo.replays import Due
from etlmanage.model.records import Cause, Clearing, IncrementRecord, Order
from etlmanage.model.wording import counted
from etlmanage.secrets.error_text import describe
from etlmanage.sources.base import Source
from etlmanage.sources.windows import counts
from etlmanage.sources.windows.counts import Counted
from etlmanage.sources.windows.recount import Recount
from etlmanage.targets.base import RowCounts
from etlmanage.targets.removed import removed_rows
from etlmanage.writing.mending import KeysHeld

if TYPE_CHECKING:
    from etlmanage.sources.windows.base import Windows

log = logging.getLogger("etlmanage")

_IF_COMPLETE = "If the source still has all that was loaded"
_MAY_HAVE_GROWN = "A late row may have taken the place of one that has left it."


class LateRows(Check):
    kind = Kind.LATE_ROWS

    def before_loading(self, source: Source) -> None:
        """An accepted count is the window's lowest from now on, and may fall like any other."""
        for known in self.findings.of_kind(self.kind, source.record.id):
            if known.accepted_at and is_counted(source):
                self.ledger.write_if_alive(_take_as_normal, known)
                self.findings.close(known)

    def after_loading(self, source: Source) -> None:
        if is_counted(source):
            try:
                self.judge(source, Recount(self.run, source).in_turn())
            except DatabaseError as error:
                log.warning("The recount of %r waits for a later run. %s", source.name, error)

    def before_redoing(self, source: Source, records: Sequence[IncrementRecord]) -> None:
        """What the recount has queued may have waited, and much can change meanwhile."""
        for record in records:
            if not (record.is_open and record.is_for_late_rows and is_counted(source)):
                continue
            why = self._hindrance(source, record, record.cause)
            if why and not self.ledger.read(increments.may_be_cleaned_up, record):
                self.ledger.write_if_alive(replays.withdraw, record, self.ledger.id, why)
                self._report(record, record.tried_rows or 0, why)

    def before_replay(self, record: IncrementRecord, source_rows: int | None) -> None:
        """The replay ends this window's finding, but not the gap in a history of it."""
        if source_rows is None or record.expected_rows is None:
            return
        known = self.findings.get(self.about(record))
        most = max(source_rows, int(known.seen) if known else 0)
        if (late := most - record.expected_rows) <= 0:
            return
        for taken, job, follows in self.ledger.read(_consumers, record):
            if not follows:
                gap = self.about(
                    taken,
                    seen=f"{record.generation} {source_rows}",
                    message=f"{record.label} of {record.job} has gained "
                    f"{counted(late, 'late row')} since {job.label} took it as increment "
                    f"{taken.id}. That job has follow_replays=False, so it does not take it again.",
                    move="Add them to its output by hand, or go on without them. Then: "
                    + accepting(job, taken.source, kind=self.kind),
                )
                self.findings.report(gap)

    def after_refusal(self, record: IncrementRecord, refusal: BaseException) -> None:
        if not record.is_for_late_rows:
            return
        rows, is_stop = record.tried_rows or 0, refusal is self.findings.last_stop
        if is_stop or isinstance(refusal, DatabaseError):  # neither uses up the try
            self.ledger.write_if_alive(_note, record, tried_rows=0)
        if isinstance(refusal, ReplayRefused):
            why = str(refusal) if record.is_mending else f"its replay was refused ({refusal})"
            self._report(record, rows, why, refusal if isinstance(refusal, KeysHeld) else None)
        elif not is_stop:
            why = f"the script failed at it with {describe(refusal)}"
            self._report(record, rows, why, failed=True)

    def judge(self, source: Windows, windows: Sequence[Counted], *, retry: bool = False) -> None:
        """Queue or report each of these that has grown.

        If the count has fallen again, an old row may be the one that has left. A mending tells.
        """
        for window in windows:
            known = self.findings.get(self.finding(source.record, increment_id=window.id))
            cause = self._cause(source, window)
            if known and not window.has_grown:
                self.findings.close(known)
            if window.has_grown or (cause is Cause.MEND and (known or window.may_have_grown)):
                is_reported = known is not None and known.seen == str(window.source_rows_now)
                if not (is_reported and cause is Cause.GROWN and source.replay_late is None):
                    self._act_on(source, window, cause, is_reported=is_reported, retry=retry)

    def _cause(self, source: Windows, window: Counted) -> Cause:
        output = self.run.output
        never_mends = output.cleanup or output.upserts or output.transient
        if not window.knows_keys or (never_mends and source.replay_late is not None):
            return Cause.GROWN
        return Cause.MEND

    def _act_on(
        self, source: Windows, window: Counted, cause: Cause, *, is_reported: bool, retry: bool
    ) -> None:
        rows, record = window.source_rows_now or 0, self.ledger.read(increments.get, window.id)
        if record is None or record.generation != window.generation or not record.is_closed:
            return
        was_tried = record.tried_rows == rows and not retry
        why = "that was tried once" if was_tried else self._hindrance(source, record, cause)
        if why:
            if not is_reported:
                self._report(record, rows, why)
            if not window.has_grown:  # only a mending could have told
                self.ledger.write_if_alive(_note, record, lowest_with_moved=window.now_with_moved)
            return
        more = counted(rows - (window.expected_rows or 0), "more row")
        reason = f"The source has {more} in it than it had."
        order = Order(cause=cause, reason=reason if window.has_grown else _MAY_HAVE_GROWN)
        verb = "mended" if cause is Cause.MEND else "loaded again"
        log.warning("%s is %s. %s", record.label, verb, order.reason)

        def queue_late(connection: Connection) -> None:
            _note(connection, record, tried_rows=rows)
            upserts = self.run.output.upserts and cause is Cause.GROWN
            replays.queue_due(connection, [Due(record, order)], self.ledger.id, upserts=upserts)

        self.ledger.write_if_alive(queue_late)
        source.has_queued = True

    def _hindrance(
        self, source: Windows, record: IncrementRecord, cause: Cause | None
    ) -> str | None:
        """Why the run must leave the window as it is."""
        is_mending = cause is Cause.MEND
        against = self._against_mending if is_mending else self._against_replay
        if why := against(source, record):
            return why
        for consumer in self.ledger.read(_consumers, record):
            if consumer.follows and not consumer.can_clear:
                return f"its consumer {consumer.job.label} cannot take its output back"
            if is_mending and not consumer.follows:
                return f"its consumer {consumer.job.label} does not follow replays"
        return None

    def _against_mending(self, source: Windows, record: IncrementRecord) -> str | None:
        output = self.run.output
        if output.cleanup or output.upserts:
            return "with cleanup= or upserts=, the job has output that etlmanage does not see"
        if output.transient:
            return "others delete from the job's tables"
        assert source.tracked
        if set(map(str.lower, source.tracked.primary_key)) != set(record.progress.evidence.key):
            return "the source had another primary key when it was loaded"
        removed = self._removed(record)
        if removed is None:
            return "this role cannot count its rows in the target"
        if removed:
            lost = ", ".join(f"{counted(n, 'row')} from {name}" for name, n in removed.items())
            return f"someone has removed {lost} that it left, perhaps on purpose"
        return None

    def _against_replay(self, source: Windows, record: IncrementRecord) -> str | None:
        if source.replay_late is None:
            return "it is not known to be a plain copy that has the source's primary key"
        now = self.ledger.read(ids.clock)
        if now - (record.receipted_at or record.ended_at or now) > source.replay_late:
            return "it was loaded longer ago than replay_late="
        if self.run.output.clearing is Clearing.NONE:
            return "the job declares no way to take its output back"
        if lost := losses.by_replay(self.ledger.job, record):
            return f"the source has also lost {counted(lost, 'row')} there"
        return None

    def _removed(self, record: IncrementRecord) -> RowCounts | None:
        target, wait = self.run.output.target, self.run.lock_wait()
        return removed_rows(self.ledger, target, [record.id], wait).get(record.id)

    def _report(
        self,
        record: IncrementRecord,
        rows: int,
        why: str,
        keys_held: KeysHeld | None = None,
        *,
        failed: bool = False,
    ) -> None:
        if rows <= (record.expected_rows or 0):
            return
        move = self._advice(record, keys_held)
        if failed:
            verify = f"etlmanage verify {self.ledger.job.with_source(record.source)}"
            move = f"Once that is put right, have the next run try again: {verify}. {move}"
        more = counted(rows - (record.expected_rows or 0), "more row")
        seen = self.about(
            record,
            seen=str(rows),
            message=f"The source has {more} in {record.label} than it had. It was not loaded "
            f"again: {why.removesuffix('.')}.",
            move=move,
        )
        self.findings.report(seen)

    def _advice(self, record: IncrementRecord, keys_held: KeysHeld | None) -> str:
        output = self.run.output
        job = self.ledger.read(jobs.get, record.job_id)
        accept = f"To go on without them: {accepting(job, record.source, kind=self.kind)}"
        if output.clearing is Clearing.NONE:
            return f"{accept}. To load them, first declare tables= or cleanup=. {_hints(record)}"
        if keys_held and not keys_held.holders:
            return accept
        # Without keys, a row that has moved would stay in its old window too.
        if_safe = "" if output.overwrites else ", if none has moved in from another window"
        if keys_held or losses.by_replay(job, record):
            windows = [record.id, *(keys_held.holders if keys_held else ())]
            replay = self.ledger.read(advice.replaying, job, windows, allow_shrink=True)
            return (
                f"{accept}. To have the rows that the source has now{if_safe}, and lose those that "
                f"it no longer has there: {replay}"
            )
        replay = self.ledger.read(advice.replaying, job, [record.id])
        if removed := self._removed(record):
            pruned = (table for table in output.tables if str(table).lower() in removed)
            if table := advice.may_hold_copies(output, pruned):
                return f"{accept}. {advice.about_copies(table)}"
            return (
                f"{accept}. {_IF_COMPLETE}{if_safe}, load them and bring the "
                f"removed rows back: {replay}"
            )
        if output.overwrites:
            # A consumer would lose a row that is gone from both sides by then.
            is_followed = self.ledger.read(consumers.has_followers, [record.id])
            load = f"{_IF_COMPLETE}, load them" if is_followed else "To load them"
            return f"{load}: {replay}. {accept}. {_hints(record)}".strip()
        return (
            f"If rows were only added there, and none has moved in or gone: {replay}. {accept}. "
            + _hints(record)
        ).strip()


def _hints(record: IncrementRecord) -> str:
    if record.knows_keys:
        return ""
    return (
        "If the script leaves such rows out, give its condition as where=. To have runs replay "
        'by themselves, use replay_late="35d".'
    )


def _consumers(connection: Connection, record: IncrementRecord) -> list[consumers.Consumer]:
    return list(consumers.below(connection, [record.id]))


def _note(connection: Connection, /, record: IncrementRecord, **values: int) -> None:
    counts.change(connection, [{"id": record.id, "generation": record.generation, **values}])


def _take_as_normal(connection: Connection, accepted: Finding) -> None:
    """Raise the window's lowest count to the one that was accepted."""
    window = increments.get(connection, accepted.increment_id or 0)
    if window is None or window.expected_rows is None:
        return
    rows = int(accepted.seen)
    if (more := rows - window.expected_rows) > 0:
        kept, with_moved = window.rows_kept + more, rows + window.moved
        _note(connection, window, lowest_rows=rows, rows_kept=kept, lowest_with_moved=with_moved)
