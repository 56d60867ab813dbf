"""`target_changed` under `etlmanage verify`, which counts every increment's rows on both sides."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from sqlalchemy import ColumnElement, Connection

from etlmanage.checks.common import advice
from etlmanage.checks.common.base import Check, is_counted
from etlmanage.checks.common.findings import Findings
from etlmanage.checks.late_rows import LateRows
from etlmanage.errors import DatabaseError
from etlmanage.ledger import increments, jobs, sources
from etlmanage.ledger.compare import Difference, compare
from etlmanage.ledger.findings import Kind, accept_command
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
from etlmanage.model.wording import counted
from etlmanage.runtime import resets
from etlmanage.runtime.recovery import reconcile_command
from etlmanage.runtime.run import Run
from etlmanage.sources.base import Source
from etlmanage.sources.windows import counts
from etlmanage.sources.windows.recount import Recount
from etlmanage.targets.base import Unreadable
from etlmanage.targets.base_write import RowCounts
from etlmanage.targets.removed import with_rows_taken_in_receipts
from etlmanage.targets.table_names import TableName

PAGE = 2000
"""How many increments are held in memory at a time."""

log = logging.getLogger("etlmanage")


class Verify(Check):
    """Carries out an `etlmanage verify` that waits for a run."""

    kind = Kind.TARGET_CHANGED

    def __init__(self, run: Run, findings: Findings) -> None:
        super().__init__(run, findings)
        self._to_verify_in_target: set[Source] = set()
        """The sources whose own side is done."""

    def before_work(self) -> None:
        """Verify the increments without a source, which the job's runs and steps are themselves."""
        job = self.ledger.job
        if not job.verify:
            return
        if job.verify_begun:
            self._warn_of_unfinished_verify()
            return
        change_job = partial(self.ledger.write, jobs.change, job.id)
        with _marked_as_begun(change_job):
            if self._verify_in_target(c.family_id == job.id, increments.NO_SOURCE):
                change_job(verify=False)

    def after_loading(self, source: Source) -> None:
        """Verify the source's side. It comes first, so that this run can mend what it finds."""
        if source.record.verify is None:
            return
        if source.record.verify_begun:
            self._warn_of_unfinished_verify()
            return
        if is_counted(source):
            late_rows = LateRows(self.run, self.findings)
            with _marked_as_begun(partial(source.change, self.run)):
                try:
                    for page in Recount(self.run, source).of_range(*_asked_range(source.record)):
                        self.run.check()
                        late_rows.judge(source, page, retry=True)
                except DatabaseError as error:
                    log.warning("verify waits for a run that can count the source. %s", error)
                    return
        self._to_verify_in_target.add(source)

    def before_end(self, source: Source) -> None:
        """Verify the target's side of a source."""
        if source not in self._to_verify_in_target:
            return
        conditions = self._asked_increments(source.record)
        with _marked_as_begun(partial(source.change, self.run)):
            if self._verify_in_target(*conditions):
                source.change(self.run, verify=None)

    def _warn_of_unfinished_verify(self) -> None:
        """Say why it is left undone: it may have ended that run, and must not end every other."""
        log.warning(
            "A run ended during a verify, so that is not tried again. Ask for it anew, perhaps "
            "for a shorter range, or withdraw it: %s --cancel",
            self._verify_command(),
        )

    def _asked_increments(self, source: SourceRecord) -> Sequence[ColumnElement[bool]]:
        """Conditions for the asked range or, without one, for all, also from before a reset."""
        bounds = _asked_range(source)
        if bounds:
            return increments.within(source.id, *bounds)
        source_ids = [source.id, *(old.id for old in resets.former_sources(self.run, source))]
        return [c.job_id == source.job_id, c.source_id.in_(source_ids)]

    # Counting in the target.

    def _verify_in_target(self, *conditions: ColumnElement[bool]) -> bool:
        """Verify these increments, a page at a time. False if a table could not be read."""
        last_id = 0
        try:
            while page := self.ledger.read(increments.page, *conditions, after=last_id, size=PAGE):
                self.run.check()
                self._verify_page(page)
                last_id = max(record.id for record in page)
        except Unreadable:
            log.warning("verify waits for a run whose user may read increment_id in each table.")
            return False
        return True

    def _verify_page(self, records: list[IncrementRecord]) -> None:
        target = self.run.output.target
        wait = self.run.lock_wait()
        done = [record for record in records if record.status is IncrementStatus.DONE]
        retracted = [record for record in records if _must_have_no_rows(record)]
        done_ids = [record.id for record in done]
        rows = self._count_rows([*done_ids, *(record.id for record in retracted)])
        receipts = target.receipts(done_ids, wait) if target.promises.receipts else None
        if self.run.output.keys:
            family_id = self.ledger.job.family_id
            done = with_rows_taken_in_receipts(self.ledger, target, done_ids, family_id, wait)
        changes = [self._new_counts(record, rows[record.id]) for record in done if rows[record.id]]

        def note_audit(connection: Connection) -> None:
            counts.change(connection, changes)
            counts.note_verified(connection, done_ids)

        self.ledger.write_if_alive(note_audit)
        for record in done:
            self._judge_done(record, rows[record.id], receipts)
        for record in retracted:
            self._judge_retracted(record, rows[record.id])

    def _count_rows(self, ids: list[int]) -> dict[int, dict[str, int]]:
        """Count the target's rows by increment and table, with one query for each table."""
        if not ids:
            return {}
        output = self.run.output
        rows: dict[int, dict[str, int]] = {id: {} for id in ids}
        for table in output.tables:
            in_table = output.target.rows_by_increment(table, min(ids), max(ids))
            for id in ids:
                rows[id][str(table).lower()] = in_table.get(id, 0)
        return rows

    def _new_counts(self, record: IncrementRecord, rows_now: RowCounts) -> dict[str, Any]:
        """The increment's new values in the ledger.

        A count that was not taken at the load is filled in: the rows now, and those taken since.
        """
        evidence = record.progress.evidence
        rows_at_load = dict(rows_now)
        # The rows taken are on record for all tables together, so the first with a key gets them.
        first_keyed_table = next(iter(self.run.output.keys), None)
        if first_keyed_table is not None:
            rows_at_load[str(first_keyed_table).lower()] += record.rows_taken
        rows_at_load.update(evidence.target_rows or {})
        return {
            "id": record.id,
            "generation": record.generation,
            "evidence": evidence_text(replace(evidence, target_rows=rows_at_load)),
            "target_rows": sum(rows_at_load.values()),
            "target_rows_now": sum(rows_now.values()),
        }

    # Judging the counts.

    def _judge_done(
        self, record: IncrementRecord, rows_now: RowCounts, receipts: dict[int, Receipt] | None
    ) -> None:
        if _lacks_receipt(record, receipts):
            way_back = f"If the target was restored: {reconcile_command(self.run.claims)}"
            self._report(record, "has no receipt of its last load", way_back)
        elif difference := self._difference(record, rows_now):
            self._report(record, difference, self._way_back(record, rows_now))
        else:
            self.findings.close(self.about(record))

    def _judge_retracted(self, record: IncrementRecord, rows_now: RowCounts) -> None:
        rows = ", ".join(f"{number:,} in {name}" for name, number in rows_now.items() if number)
        if not rows:
            self.findings.close(self.about(record))
            return
        way_back = (
            f"Or delete the rows whose increment_id is {record.id}, and then: "
            f"{self._verify_command()}"
        )
        self._report(record, f"was retracted, and has rows again: {rows}", way_back)

    def _difference(self, record: IncrementRecord, rows_now: RowCounts) -> str:
        """Say how its rows differ from those it left. Empty if later increments explain that."""
        output = self.run.output
        rows_left = record.progress.evidence.target_rows or {}
        keyed = _lower_names(output.keys)
        # Others take rows from these, and nothing says how many.
        may_shrink = _lower_names(output.tables if output.upserts else output.transient)

        missing: dict[str, int] = {}  # by table, and negative where there are more rows
        for name, rows in rows_now.items():
            if name not in rows_left:
                continue
            has_more = rows > rows_left[name]
            has_fewer = rows < rows_left[name]
            if has_more or (has_fewer and name not in may_shrink):
                missing[name] = rows_left[name] - rows

        unexplained = sum(missing.values()) - record.rows_taken
        has_more_in_a_table = any(rows < 0 for rows in missing.values())
        must_add_up = keyed and keyed.isdisjoint(may_shrink) and keyed <= rows_left.keys()
        has_taken_rows_back = unexplained < 0 and must_add_up
        if not (unexplained > 0 or has_more_in_a_table or has_taken_rows_back):
            return ""
        taken = ""
        if record.rows_taken:
            taken = f", of which later increments took {record.rows_taken:,}"
        names = list(missing) or sorted(keyed)
        return "; ".join(
            f"has {counted(rows_now[name], 'row')} in {name}, and left {rows_left[name]:,}{taken}"
            for name in names
        )

    # The message.

    def _report(self, record: IncrementRecord, problem: str, way_back: str) -> None:
        finding = self.about(
            record,
            # As 0.2 spelt it, or a finding that was accepted there would come back.
            seen=problem.replace("has 1 row in ", "has 1 rows in "),
            message=f"In the target, {record.label} {problem}.",
            move=f"If that is right: {accept_command(self.ledger.job, kind=self.kind)}. {way_back}",
        )
        self.findings.report(finding)

    def _way_back(self, record: IncrementRecord, rows_now: RowCounts) -> str:
        """Advise how to give a done increment its right rows again."""
        output = self.run.output
        job = self.ledger.job
        if record.source_id:
            source = self.ledger.read(sources.get, record.source_id)
            if source.kind is SourceKind.CURSOR:
                return "A cursor's increment cannot be loaded again."
        rows_left = record.progress.evidence.target_rows or {}

        def lacks_rows(table: TableName) -> bool:
            name = str(table).lower()
            return rows_now[name] < rows_left.get(name, 0)

        if table := advice.table_with_rows_without_id(output, filter(lacks_rows, output.tables)):
            return advice.about_rows_without_id(table)
        has_extra_rows = any(rows > rows_left.get(name, rows) for name, rows in rows_now.items())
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

    def _verify_command(self) -> str:
        return f"etlmanage verify {self.ledger.job.arguments}"


@contextmanager
def _marked_as_begun(change: Callable[..., object]) -> Iterator[None]:
    """Set `verify_begun` during the block. It stays set if the block ends the run."""
    change(verify_begun=True)
    yield
    change(verify_begun=False)


def _asked_range(source: SourceRecord) -> list[Any]:
    """The two bounds that `verify` was given. Empty for the whole source."""
    return [read_bound(bound) for bound in json.loads(source.verify or "[]")]


def _must_have_no_rows(record: IncrementRecord) -> bool:
    return record.retracted and record.is_closed and not record.keep_rows


def _lacks_receipt(record: IncrementRecord, receipts: dict[int, Receipt] | None) -> bool:
    """Whether its last load had a receipt, and the target no longer has that."""
    if receipts is None or not record.receipted_at:
        return False
    differences = compare(record, receipts.get(record.id))
    return bool(differences & {Difference.FINISH_LOST, Difference.OTHER_WORK})


def _lower_names(tables: Iterable[TableName]) -> set[str]:
    return {str(table).lower() for table in tables}
