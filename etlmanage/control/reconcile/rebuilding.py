"""Rewriting the ledger of one job and work item, with its steps, from their receipts."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.exc import IntegrityError

from etlmanage.control.reconcile import statements
from etlmanage.db.types import now
from etlmanage.errors import LedgerMismatch
from etlmanage.ledger import ids, increments, jobs, moves, renames, sources
from etlmanage.ledger.compare import Difference, compare
from etlmanage.ledger.entries import settle
from etlmanage.ledger.redo import taken_rows
from etlmanage.ledger.rows import evidence_values
from etlmanage.model import times
from etlmanage.model.evidence import NONE
from etlmanage.model.places import Place, Places
from etlmanage.model.records import (
    Action,
    Cause,
    Clearing,
    IncrementRecord,
    IncrementStatus,
    JobRecord,
    Label,
    Piece,
    Progress,
    Receipt,
    SourceKind,
    SourceRecord,
)

_MAX_GAP = 10_000
"""A gap of more windows than this was one wide window, over an empty stretch of ids."""

Owner = tuple[JobRecord, SourceRecord | None]


class Rebuilding:
    """One job in one `reconcile`. It counts what it does in `changes`."""

    def __init__(
        self, connection: Connection, job: JobRecord, target: str, changes: Counter[str]
    ) -> None:
        self._db = connection
        self._job = job
        self._target = target
        self._changes = changes
        self._owners: dict[tuple[str, str | None], Owner] = {}
        self._added: set[int] = set()

    def follow(self, found: list[Receipt]) -> None:
        self._follow_names(found)
        placed: set[int] = set()
        for receipt in reversed(found):  # a source's settings are those of its newest receipt
            source = self._owner(receipt.label)[1]
            if source and source.id not in placed and (place := receipt.progress.evidence.place):
                placed.add(source.id)
                if not source.places:
                    sources.change(self._db, source.id, places=str(Places().with_(Place(*place))))
        done = (one for one in found if one.outcome is IncrementStatus.DONE)
        if any(one.progress.evidence.target_rows is None for one in done):
            jobs.change(self._db, self._job.id, is_from_release=True)
        self._free_consumed_ids(found)
        evidence = [receipt.progress.evidence for receipt in found]
        taken_from = taken_rows.others_taken_from(self._db, self._job.id, evidence)
        in_target = {receipt.increment_id for receipt in found}
        known = {one.id: one for one in increments.by_ids(self._db, in_target)}
        # In the order of their commits: a run checks the target for the one recorded last.
        for receipt in sorted(found, key=lambda one: one.finished_epoch):
            self._take(receipt, known.get(receipt.increment_id))
        for record in statements.once_in_target(self._db, self._job.id):
            if record.id not in in_target:
                self._align(record, None)
        for job, source in self._owners.values():
            if (
                source
                and source.kind in (SourceKind.TIME, SourceKind.OFFSET)
                and not source.was_named
            ):
                self._close_gaps(job, sources.get(self._db, source.id))
        for _, source in self._owners.values():
            if source and source.was_named:  # its successor's next run sees to its retractions
                sources.look_again(self._db, source.job_id, source.was_named)
        self._follow_takings(found, known)
        taken_rows.count_anew(self._db, self._job.id, evidence, taken_from)
        taken_rows.mark_takers_of_losers(self._db, self._added)
        self._reopen_runs()
        statements.close_runs(self._db, self._job.id)

    def _follow_names(self, found: list[Receipt]) -> None:
        """For a ledger from before a source was renamed or reset."""
        by_id = {one.increment_id: one for one in found}
        in_target: dict[int, SourceRecord] = {}
        for record in increments.by_ids(self._db, by_id):
            label = (receipt := by_id[record.id]).label
            is_same = Difference.OTHER_WORK not in compare(record, receipt, by_name=False)
            is_mine = (label.job, label.work_item) == (record.job, record.work_item)
            if is_same and is_mine and record.source_id and label.source:
                in_target[record.source_id] = label.source
        for id, said in sorted(in_target.items()):
            source = sources.get(self._db, id)
            if not sources.find(self._db, source.job_id, said.name):
                reset = None if said.was_named else source.reset
                renames.rename_source(
                    self._db, source, said.name, was_named=said.was_named, reset=reset
                )

    def _follow_takings(self, found: list[Receipt], known: dict[int, IncrementRecord]) -> None:
        db = self._db
        for receipt in found:
            id, evidence = receipt.increment_id, receipt.progress.evidence
            if id in self._added and evidence != NONE:
                taken_rows.note_taken(db, NONE, evidence)
                taken_rows.uncover(db, next(increments.by_ids(db, [id])), evidence)
            elif id in known and known[id].progress.evidence != evidence:
                taken_rows.note_taken(db, known[id].progress.evidence, evidence)
                statements.overrule(db, id, **evidence_values(evidence))

    def _owner(self, label: Label) -> Owner:
        key = (label.job, label.source.name if label.source else None)
        if key not in self._owners:
            owner_id = None if label.job == self._job.name else self._job.id
            job = jobs.create(self._db, label.job, label.work_item, owner_id)
            if job.target is None:
                jobs.change(self._db, job.id, target=self._target)
            source = None
            if said := label.source:
                kept = ("tracked_by", "timezone", "size", "was_named")
                settings = {name: getattr(said, name) for name in kept}
                source = sources.create(self._db, job.id, said.name, said.kind, **settings)
                if source.kind is not said.kind:
                    raise self._diverged(f"different kinds of source under the name {said.name!r}")
                if said.start is not None:
                    sources.change(self._db, source.id, start=said.start)
            self._owners[key] = job, source
        return self._owners[key]

    def _free_consumed_ids(self, found: list[Receipt]) -> None:
        """A job without a target may have drawn anew an id that a receipt says it has consumed."""
        guid = ids.control_guid(self._db)
        taken = {one.piece.upstream_id for one in found if one.label.control_guid != guid}
        for record in list(increments.by_ids(self._db, filter(None, taken))):
            if jobs.get(self._db, record.job_id).target is None:
                self._make_room(record)

    def _take(self, receipt: Receipt, record: IncrementRecord | None) -> None:
        job, source = self._owner(receipt.label)
        if record and Difference.OTHER_WORK not in compare(record, receipt):
            self._align(record, receipt)
            return
        if record:
            self._make_room(record)
        try:
            statements.add(self._db, job, source.id if source else None, receipt)
        except IntegrityError:
            what = receipt.piece.item_key or "a cursor's read"
            raise self._diverged(f"{what} under different ids") from None
        self._added.add(receipt.increment_id)
        self._changes["added"] += 1

    def _make_room(self, record: IncrementRecord) -> None:
        """Renumber an increment whose id the receipts use for other work, or refuse."""
        if record.job_id in {job.id for job, _ in self._owners.values()}:
            raise self._diverged(f"different work under the id {record.id}")
        holder = jobs.get(self._db, record.job_id)
        has_output = holder.target or holder.clearing is Clearing.CLEANUP
        if has_output or record.status is IncrementStatus.RUNNING:
            raise LedgerMismatch(
                f"The receipts of {self._job.label} use the id {record.id}, but {holder.label} has "
                "since drawn that id for output of its own. Nothing was changed. If it is running, "
                "try again when it has ended. If it is this job under an earlier name, rename it "
                "first. Otherwise the two cannot share a control database: "
                f"reconcile {self._job.name} into an empty one."
            )
        statements.renumber(self._db, record.id, holder.family_id)
        self._changes["renumbered"] += 1

    def _align(self, record: IncrementRecord, receipt: Receipt | None) -> None:
        differences = compare(record, receipt)
        if receipt and Difference.LATER_ATTEMPT in differences:
            statements.overrule(self._db, record.id, epoch=receipt.epoch)
            record = replace(record, epoch=receipt.epoch)
        if receipt and Difference.FINISH_UNHEARD in differences:
            settle(self._db, record, replace(receipt, instance_id=None))
            self._changes["finished"] += 1
        elif Difference.FINISH_LOST in differences:
            self._redo(record, receipt)
        elif record.is_open:
            statements.overrule(self._db, record.id, in_doubt=True)  # so that the next run looks

    def _redo(self, record: IncrementRecord, receipt: Receipt | None) -> None:
        """The target lacks its last finish, so have the next run do that again."""
        db, has_finished = self._db, receipt and receipt.outcome
        progress = receipt.progress if receipt else Progress()
        if record.progress.evidence.only_deletes and record.is_closed and receipt is None:
            statements.overrule(db, record.id, receipted_at=None)  # the next run deletes them again
            return
        statements.overrule(db, record.id, in_doubt=True, receipted_at=None, open_since=now())
        is_unwanted = record.action is Action.RETRACT if record.is_open else record.retracted
        if not has_finished and not is_unwanted:
            if (record.prior_status or record.status) is IncrementStatus.DONE:
                moves.reopen(db, record, progress, statements.RESTORED)
                self._changes["reopened"] += 1
            # Else it was skipped, which the next run notes in the target again.
        elif record.is_open:
            if not has_finished:  # so that cancelling cannot say "done" of what is not there
                statements.overrule(db, record.id, prior_status=moves.SKIPPED)
        elif receipt and (has_finished or progress.is_checkpoint):
            order = replace(
                statements.RESTORED,
                action=Action.RETRACT if is_unwanted else Action.REPLAY,
                allow_shrink=record.shrink_generation > receipt.generation,
                keep_rows=record.keep_rows,
            )
            must_keep_rows = has_finished and not is_unwanted and not order.allow_shrink
            if must_keep_rows and self._needs_mending(record, receipt):
                order = replace(order, cause=Cause.MEND_AGAIN)
            moves.queue(db, record, order)
            self._changes["reopened"] += 1

    def _needs_mending(self, record: IncrementRecord, receipt: Receipt) -> bool:
        """Whether the target lacks only a mending, or one kept rows that a replay would drop."""
        # A mending that was refused leaves its cause too, but only a finish ends `tried_rows`.
        was_mended = record.cause is Cause.MEND and record.tried_rows is None
        if was_mended and record.generation == receipt.generation + 1:
            return True
        evidence = record.progress.evidence
        keyed = {name.lower() for name in jobs.get(self._db, record.job_id).keyed_tables}
        return evidence.kept > 0 and not set(evidence.copied) <= keyed

    def _close_gaps(self, job: JobRecord, source: SourceRecord) -> None:
        """A window that failed before its first commit left no receipt, only a gap."""
        mine = increments.where(
            self._db, increments.c.job_id == job.id, increments.c.source_id == source.id
        )
        spans: list[Any] = sorted((one.start, one.end) for one in mine)
        if any(before[1] > after[0] for before, after in pairwise(spans)):
            raise self._diverged(f"different windows of {source.name!r}")
        ends = (source.start, source.frontier, *(end for _, end in spans))
        frontier = max(end for end in ends if end is not None)
        sources.change(self._db, source.id, frontier=frontier)
        for start, end in times.uncovered(source.start, frontier, spans):
            pieces = list(islice(sources.cut(source, start, end), _MAX_GAP + 1))
            if len(pieces) > _MAX_GAP:
                pieces = [Piece(start=start, end=end)]
            for piece in pieces:
                statements.add_gap(self._db, job, source.id, piece)
            self._changes["reopened"] += len(pieces)

    def _reopen_runs(self) -> None:
        """Work without a source is resumed through an unresolved run, so each needs one."""
        has_sources = bool(sources.of_job(self._db, self._job.id))
        scopes: dict[int, list[IncrementRecord]] = {}
        for one in increments.where(
            self._db, increments.c.family_id == self._job.id, increments.NO_SOURCE
        ):
            scopes.setdefault(one.piece.scope_id or 0, []).append(one)
        for scope, parts in scopes.items():
            # A run's own increment commits last, so steps without it are those of a failed run.
            only_steps = not any(one.id == scope or one.retracted for one in parts)
            cut_short = only_steps and any(one.id in self._added for one in parts)
            failed = any(one.is_loading for one in parts) or (cut_short and not has_sources)
            # A job with a source has no such increment. Its latest run may have ended either way.
            if failed or (cut_short and scope == max(scopes)):
                params_hash = parts[0].piece.params_hash
                statements.reopen_run(
                    self._db, self._job.id, scope, params_hash, in_doubt=not failed
                )

    def _diverged(self, what: str) -> LedgerMismatch:
        return LedgerMismatch(
            f"The ledger of {self._job.label} and the target have {what}, so each has a history "
            "that the other lacks. Nothing was changed. If this target is the right one, "
            "reconcile it into an empty control database."
        )
