"""`target_changed` under `etlmanage verify`, which counts every increment's rows on both sides."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from sqlalchemy import Connection

from etlmanage.checks.common import advice
from etlmanage.checks.common.base import Check, is_counted
from etlmanage.checks.common.findings import Findings
from etlmanage.checks.late_rows import LateRows
from etlmanage.errors import DatabaseError
from etlmanage.ledger import increments, jobs, sources
from etlmanage.ledger.compare import Difference, compare
from etlmanage.ledger.findings import Kind, accepting
from etlmanage.ledger.increments import c
from etlmanage.ledger.redo import losses
from etlmanage.ledger.rows import evidence_text, read_bound
from etlmanage.model.records import (
    IncrementRecord,
    IncrementStatus,
    Receipt,
    SourceKind,
    SourceRecord,
)
from etlmanage.runtime import resets
from etlmanage.runtime.recovery import reconciling
from etlmanage.runtime.run import Run
from etlmanage.sources.base import Source
from etlmanage.sources.windows import counts
from etlmanage.sources.windows.recount import Recount
from etlmanage.targets.base import RowCounts, Unreadable
from etlmanage.targets.removed import with_untold_takings

PAGE = 2000
"""How many increments are held in memory at a time."""

log = logging.getLogger("etlmanage")


class Verify(Check):
    kind = Kind.TARGET_CHANGED

    def __init__(self, run: Run, findings: Findings) -> None:
        super().__init__(run, findings)
        self._counted: set[Source] = set()

    def before_work(self) -> None:
        """The increments that the job's runs and steps are themselves."""
        job = self.ledger.job
        if not job.verify or self._is_given_up(job.verify_begun):
            return
        change = partial(self.ledger.write, jobs.change, job.id)
        with _begun(change):
            if self._count_in_target(self._pages(c.family_id == job.id, increments.NO_SOURCE)):
                change(verify=False)

    def after_loading(self, source: Source) -> None:
        """The source's side comes first, so that this run can still mend what it finds."""
        if source.record.verify is None or self._is_given_up(source.record.verify_begun):
            return
        if is_counted(source):
            with _begun(partial(source.change, self.run)):
                try:
                    for page in Recount(self.run, source).of_range(*_range(source.record)):
                        self.run.check()
                        LateRows(self.run, self.findings).judge(source, page, retry=True)
                except DatabaseError as error:
                    log.warning("verify waits for a run that can count the source. %s", error)
                    return
        self._counted.add(source)

    def before_end(self, source: Source) -> None:
        if source not in self._counted:
            return
        record = source.record
        if bounds := _range(record):
            pages = self._pages(*increments.within(record.id, *bounds))
        else:
            ids = [record.id, *(old.id for old in resets.before(self.run, record))]
            pages = self._pages(c.job_id == record.job_id, c.source_id.in_(ids))
        with _begun(partial(source.change, self.run)):
            if self._count_in_target(pages):
                source.change(self.run, verify=None)

    def _is_given_up(self, was_begun: bool) -> bool:
        """It may be what ended that run, and must not end every further one."""
        if was_begun:
            command = f"etlmanage verify {self.ledger.job.arguments}"
            log.warning(
                "A run ended during a verify, so that is not tried again. Ask for it anew, perhaps "
                "for a shorter range, or withdraw it: %s --cancel",
                command,
            )
        return was_begun

    def _pages(self, *conditions: Any) -> Iterator[list[IncrementRecord]]:
        after = 0
        while page := self.ledger.read(increments.page, *conditions, after=after, size=PAGE):
            self.run.check()
            yield page
            after = max(record.id for record in page)

    def _count_in_target(self, pages: Iterable[list[IncrementRecord]]) -> bool:
        """False if it could not."""
        try:
            for records in pages:
                self._compare(records)
        except Unreadable:
            log.warning("verify waits for a run whose user may read increment_id in each table.")
            return False
        return True

    def _compare(self, records: list[IncrementRecord]) -> None:
        output, wait = self.run.output, self.run.lock_wait()
        target = output.target
        done = [record for record in records if record.status is IncrementStatus.DONE]
        gone = [r for r in records if r.retracted and r.is_closed and not r.keep_rows]
        ids = [record.id for record in done]
        rows = self._rows_of([*ids, *(record.id for record in gone)])
        receipts = target.receipts(ids, wait) if target.promises.receipts else None
        if output.keys:
            done = with_untold_takings(self.ledger, target, ids, self.ledger.job.family_id, wait)
        changes = [self._counts(record, rows[record.id]) for record in done if rows[record.id]]

        def note_audit(connection: Connection) -> None:
            counts.change(connection, changes)
            counts.note_verified(connection, ids)

        self.ledger.write_if_alive(note_audit)
        for record in done:
            if _lacks_receipt(record, receipts):
                self._tell(record, "has no receipt of its last load", self._reconciling)
            else:
                what = self._difference(record, rows[record.id])
                self._tell(record, what, partial(self._way_back, record, rows[record.id]))
        for record in gone:
            back = ", ".join(f"{n:,} in {name}" for name, n in rows[record.id].items() if n)
            what = back and f"was retracted, and has rows again: {back}"
            self._tell(record, what, partial(self._deleting, record))

    def _rows_of(self, ids: list[int]) -> dict[int, dict[str, int]]:
        """By increment and table, with one query for each table."""
        found: dict[int, dict[str, int]] = {id: {} for id in ids}
        for table in self.run.output.tables if ids else ():
            rows = self.run.output.target.rows_by_increment(table, min(ids), max(ids))
            for id in ids:
                found[id][str(table).lower()] = rows.get(id, 0)
        return found

    def _tell(self, record: IncrementRecord, what: str, way_back: Callable[[], str]) -> None:
        about = self.about(record)
        if not what:
            self.findings.close(about)
            return
        move = f"If that is right: {accepting(self.ledger.job, kind=self.kind)}. {way_back()}"
        message = f"In the target, {record.label} {what}."
        self.findings.report(replace(about, seen=what, message=message, move=move))

    def _reconciling(self) -> str:
        return f"If the target was restored: {reconciling(self.run.claims)}"

    def _deleting(self, record: IncrementRecord) -> str:
        verify = f"etlmanage verify {self.ledger.job.arguments}"
        return f"Or delete the rows whose increment_id is {record.id}, and then: {verify}"

    def _way_back(self, record: IncrementRecord, now: RowCounts) -> str:
        output, job = self.run.output, self.ledger.job
        source = record.source_id and self.ledger.read(sources.get, record.source_id)
        if source and source.kind is SourceKind.CURSOR:
            return "A cursor's increment cannot be loaded again."
        left = record.progress.evidence.target_rows or {}
        fewer = (t for t in output.tables if now[str(t).lower()] < left.get(str(t).lower(), 0))
        if table := advice.may_hold_copies(output, fewer):
            return advice.about_copies(table)
        has_extra_rows = any(rows > left.get(table, rows) for table, rows in now.items())
        shrinks = has_extra_rows or bool(losses.by_reset(job, record))
        replay = self.ledger.read(advice.replaying, job, [record.id], allow_shrink=shrinks)
        # Without keys, a row that has moved would stay in its old window too.
        may_double = record.start is not None and not output.overwrites
        if_safe = ", if none has moved in from another window" if may_double else ""
        if shrinks:
            return (
                f"To have just what the source has now{if_safe}, and lose its other rows: {replay}"
            )
        return f"If the source still has its rows, load them again{if_safe}: {replay}"

    def _counts(self, record: IncrementRecord, now: RowCounts) -> dict[str, Any]:
        """A count that was not taken at the load is filled in, with the rows taken since."""
        evidence, then = record.progress.evidence, dict(now)
        for name in list(self.run.output.keys)[:1]:
            then[str(name).lower()] += record.rows_taken
        filled = replace(evidence, target_rows={**then, **(evidence.target_rows or {})})
        return {
            "id": record.id,
            "generation": record.generation,
            "evidence": evidence_text(filled),
            "target_rows": sum((filled.target_rows or {}).values()),
            "target_rows_now": sum(now.values()),
        }

    def _difference(self, record: IncrementRecord, now: RowCounts) -> str:
        """Empty if the job's own later increments explain it."""
        output, left = self.run.output, record.progress.evidence.target_rows or {}
        # Others take rows from these, and nothing says how many.
        loose = {str(t).lower() for t in (output.tables if output.upserts else output.transient)}
        fewer = {name: left[name] - now[name] for name in now if name in left}
        fewer = {name: n for name, n in fewer.items() if n < 0 or (n and name not in loose)}
        keyed = {str(table).lower() for table in output.keys}
        unexplained = sum(fewer.values()) - record.rows_taken
        is_exact = keyed and not keyed & loose and keyed <= left.keys()
        has_extra_rows = min(fewer.values(), default=0) < 0 or (unexplained < 0 and is_exact)
        if not has_extra_rows and unexplained <= 0:
            return ""
        taken = (
            f", of which later increments took {record.rows_taken:,}" if record.rows_taken else ""
        )
        return "; ".join(
            f"has {now[name]:,} rows in {name}, and left {left[name]:,}{taken}"
            for name in fewer or sorted(keyed)
        )


@contextmanager
def _begun(change: Callable[..., object]) -> Iterator[None]:
    """Around work that may end the run. If it does, the mark stays."""
    change(verify_begun=True)
    yield
    change(verify_begun=False)


def _range(source: SourceRecord) -> list[Any]:
    """Empty for all."""
    return list(map(read_bound, json.loads(source.verify or "[]")))


def _lacks_receipt(record: IncrementRecord, receipts: dict[int, Receipt] | None) -> bool:
    if receipts is None or not record.receipted_at:
        return False
    differences = compare(record, receipts.get(record.id))
    return bool(differences & {Difference.FINISH_LOST, Difference.OTHER_WORK})
