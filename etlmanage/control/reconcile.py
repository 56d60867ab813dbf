"""Bringing the ledger in line with a target's receipts, after either side was lost or restored."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any

from sqlalchemy import Connection

from etlmanage import windows
from etlmanage.control.base import Base, find_jobs
from etlmanage.control.replay import cut
from etlmanage.db import Database, DatabaseSpec, Role, open_database
from etlmanage.errors import AlreadyRunning, LedgerMismatch, NotFound, UsageError
from etlmanage.increment.claims import settle
from etlmanage.instance import process
from etlmanage.records import (
    Action,
    Clearing,
    IncrementRecord,
    IncrementStatus,
    JobRecord,
    Receipt,
    SourceKind,
    SourceRecord,
)
from etlmanage.store import ids, instances, jobs, ledger, moves, rebuild, requests, sources
from etlmanage.target import access, receipts
from etlmanage.target.load import TAKEOVER_WAIT
from etlmanage.target.receipts import Found, Label


@dataclass(frozen=True, kw_only=True)
class Reconciled:
    """How many increments were changed in each way."""

    added: int = 0
    """The target had them, and the ledger did not."""
    finished: int = 0
    """The target had them further along."""
    reopened: int = 0
    """The target lacks them or their last replay, so the next run loads them."""
    renumbered: int = 0
    """Jobs without a target had drawn ids that this target already holds."""


class Reconciling(Base):
    def reconcile(self, job: str, target: DatabaseSpec, *, work_item: object = None) -> Reconciled:
        """Make the ledger of a job and its steps say what the receipts in `target` say.

        The target is adopted, and the counter is raised above every id in it. Its other jobs stay
        mismatched until they are reconciled too. Safe to repeat. Raises AlreadyRunning if the job
        is running.
        """
        database = open_database(target, Role.TARGET)
        if database.path and not os.path.exists(database.path):
            raise NotFound(
                f"{database.path} does not exist. Check the URL. If the target is lost, run the "
                "job once: it makes an empty one."
            )
        guid = self._database(create=True).transact(ids.control_guid, write=False)
        self._see_deaths()
        access.owner(database, guid)
        found, highest = access.read(
            database, lambda db: (list(receipts.of_family(db, job)), receipts.highest_id(db))
        )
        self._write(lambda db: ids.raise_counter(db, highest))
        done = self._write(lambda db: _reconcile(db, job, work_item, database, found))
        items = {label.work_item for _, label in found if _is_wanted(label, work_item)}
        access.write(database, lambda db: receipts.adopt(db, guid, job, items), TAKEOVER_WAIT)
        return done


def _is_wanted(label: Label, work_item: object) -> bool:
    return work_item is None or (label.work_item or "") == str(work_item)


def _reconcile(
    connection: Connection, name: str, work_item: object, target: Database, found: list[Found]
) -> Reconciled:
    found = [one for one in found if _is_wanted(one[1], work_item)]
    for item in {label.work_item for _, label in found}:
        jobs.create(connection, name, item)
    known = find_jobs(connection, name, work_item)
    if known[0].owner_id is not None:
        raise UsageError(f"{name} is a step. Reconcile its job, which includes it.")
    # A work item may have a target of its own, whose receipts are not here.
    items = {label.work_item for _, label in found}
    mine = [
        job
        for job in known
        if len(known) == 1 or job.work_item in items or job.target == target.name
    ]
    changes: Counter[str] = Counter()
    for job in mine:
        jobs.find(connection, job.name, job.work_item, lock=True)
        if live := instances.running(connection, job.id):
            raise AlreadyRunning(
                f"{job.label} is running as instance {live[-1].id}. Wait for it, or run: "
                f"etlmanage stop {live[-1].id}"
            )
        _Family(connection, job, changes).follow(
            [one for one in found if one[1].work_item == job.work_item]
        )
        requests.add(connection, job.id, "reconcile", process.actor(), f"With {target.name}")
    rebuild.rescan_upstreams(connection)
    return Reconciled(**changes)


class _Family:
    """One job and work item, with its steps."""

    def __init__(self, connection: Connection, job: JobRecord, changes: Counter[str]) -> None:
        self.connection = connection
        self.job = job
        self.changes = changes
        self._owners: dict[tuple[str, str | None], tuple[JobRecord, SourceRecord | None]] = {}

    def follow(self, found: list[Found]) -> None:
        db = self.connection
        known = {
            one.id: one for one in ledger.by_ids(db, [receipt.increment_id for receipt, _ in found])
        }
        for receipt, label in found:
            job, source = self._owner(label)
            record = known.get(receipt.increment_id)
            if record and not _is_same(record, receipt, job, source):
                self._make_room(record)
                record = None
            if record is None:
                rebuild.add(db, job, source.id if source else None, receipt)
                self.changes["added"] += 1
            else:
                self._align(record, receipt)
        in_target = {receipt.increment_id for receipt, _ in found}
        for record in ledger.where(
            db, ledger.c.family_id == self.job.id, ledger.c.receipted_at.is_not(None)
        ):
            if record.id not in in_target:
                self._align(record, Receipt(increment_id=record.id, epoch=0, piece=record.piece))
        for job, source in self._owners.values():
            if source and source.kind in (SourceKind.TIME, SourceKind.OFFSET):
                self._close_gaps(job, sources.get(db, source.id))
        self._reopen_runs()
        rebuild.close_foreign_runs(db, self.job.id)

    def _owner(self, label: Label) -> tuple[JobRecord, SourceRecord | None]:
        key = (label.job, label.source.name if label.source else None)
        if key not in self._owners:
            owner_id = None if label.job == self.job.name else self.job.id
            job = jobs.create(self.connection, label.job, label.work_item, owner_id)
            source = None
            if said := label.source:
                settings = {
                    "tracked_by": said.tracked_by,
                    "timezone": said.timezone,
                    "size": said.size,
                }
                source = sources.create(self.connection, job.id, said.name, said.kind, **settings)
                if said.start is not None:
                    sources.change(self.connection, source.id, start=said.start)
            self._owners[key] = job, source
        return self._owners[key]

    def _make_room(self, record: IncrementRecord) -> None:
        holder = jobs.get(self.connection, record.job_id)
        if (
            holder.target
            or holder.clearing is Clearing.CLEANUP
            or record.status is IncrementStatus.RUNNING
        ):
            raise LedgerMismatch(
                f"The target's increment {record.id} belongs to {self.job.label}, but "
                f"{holder.label} has since written its own output under that id. Nothing was "
                "changed. Reconcile into an empty control database before any job runs on it."
            )
        rebuild.renumber(self.connection, record.id)
        self.changes["renumbered"] += 1

    def _align(self, record: IncrementRecord, receipt: Receipt) -> None:
        db = self.connection
        if receipt.epoch > record.epoch:
            rebuild.raise_epoch(db, record.id, receipt.epoch)
            record = replace(record, epoch=receipt.epoch)
        if receipt.is_ahead_of(record):
            settle(db, record.id, replace(receipt, instance_id=None))
            self.changes["finished"] += 1
        elif receipt.generation >= record.generation or record.is_loading:
            if record.is_open:
                rebuild.doubt(db, record.id)
        elif receipt.outcome is None and record.status is IncrementStatus.SKIPPED:
            rebuild.doubt(db, record.id)  # the next run notes the skip in the target again
        else:
            self.changes["reopened"] += 1
            rebuild.doubt(db, record.id)
            if receipt.outcome is None:
                rebuild.reopen(db, record.id, receipt.progress)
            elif not record.is_open:
                action = Action.RETRACT if record.retracted else Action.REPLAY
                shrank = record.shrink_generation > receipt.generation
                reason = "The target was restored to before this."
                moves.queue(
                    db, record, action, reason, allow_shrink=shrank, keep_rows=record.keep_rows
                )

    def _close_gaps(self, job: JobRecord, source: SourceRecord) -> None:
        """A window that failed before its first commit left no receipt, only a gap."""
        spans: list[Any] = [
            (one.start, one.end)
            for one in ledger.where(self.connection, ledger.c.source_id == source.id)
        ]
        if any(before[1] > after[0] for before, after in pairwise(sorted(spans))):
            raise LedgerMismatch(
                f"The ledger of {job.label} has other windows of {source.name!r} than the target, "
                "so it has loaded another target. Nothing was changed. Reconcile into an empty "
                "control database."
            )
        frontier = max(
            end
            for end in (source.start, source.frontier, *(end for _, end in spans))
            if end is not None
        )
        sources.change(self.connection, source.id, frontier=frontier)
        for hole in windows.uncovered(source.start, frontier, spans):
            for piece in cut(source, *hole):
                rebuild.add_gap(self.connection, job, source.id, piece)
                self.changes["reopened"] += 1

    def _reopen_runs(self) -> None:
        """Work without a source is resumed through an unresolved run, so each needs one."""
        db = self.connection
        has_sources = bool(sources.of_job(db, self.job.id))
        own = ledger.where(db, ledger.c.family_id == self.job.id, ledger.NO_SOURCE)
        own.sort(key=lambda one: one.piece.scope_id or 0)
        for scope, group in groupby(own, key=lambda one: one.piece.scope_id or 0):
            parts = list(group)
            only_steps = not has_sources and all(one.id != scope for one in parts)
            if only_steps or any(one.is_loading for one in parts):
                rebuild.reopen_run(
                    db,
                    self.job.id,
                    scope,
                    parts[0].piece.params_hash,
                    unless_known=not any(one.is_loading for one in parts),
                )


def _is_same(
    record: IncrementRecord, receipt: Receipt, job: JobRecord, source: SourceRecord | None
) -> bool:
    ours, theirs = record.piece, receipt.piece
    same_owner = (record.job_id, record.source_id) == (job.id, source.id if source else None)
    return same_owner and (ours.start, ours.end, ours.key_hash) == (
        theirs.start,
        theirs.end,
        theirs.key_hash,
    )
