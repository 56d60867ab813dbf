"""Reading a target's receipts, rebuilding each work item's ledger, and adopting the target."""

from __future__ import annotations

from collections import Counter
from functools import partial

from sqlalchemy import Connection

from etlmanage.control.base import Base
from etlmanage.control.locks import keep_from_starting
from etlmanage.control.lookup import find_jobs, work_item_text
from etlmanage.control.reconcile.rebuilding import Rebuilding
from etlmanage.control.reconcile.sources import rescan_upstreams
from etlmanage.db import DatabaseSpec
from etlmanage.errors import AlreadyRunning, LedgerMismatch, NotFound, UsageError, WorkFailed
from etlmanage.ledger import findings, ids, increments, jobs, requests
from etlmanage.ledger.ledger import Ledger
from etlmanage.model.batches import batches
from etlmanage.model.frozen import frozen
from etlmanage.model.places import Places
from etlmanage.model.records import JobRecord, Receipt
from etlmanage.model.wording import counted
from etlmanage.runtime.relabelling import relabel
from etlmanage.system import process
from etlmanage.targets import open_target
from etlmanage.targets.base import Target


@frozen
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


class ReconcileCommand(Base):
    def reconcile(self, job: str, target: DatabaseSpec, *, work_item: object = None) -> Reconciled:
        """Make the ledger of a job and its steps say what the receipts in `target` say.

        The target is adopted, and the counter is raised above every id in it. Its other jobs stay
        mismatched until they are reconciled too. Safe to repeat. Raises AlreadyRunning if the job
        is running, and LedgerMismatch if the two sides hold different work under one id or key.
        """
        opened = self._open_for_reconcile(target)
        self._relabel_renamed(opened, self._read(jobs.named, job))
        return self._reconcile(opened, job, work_item)

    def reconcile_all(self, target: DatabaseSpec) -> dict[str, Reconciled]:
        """Reconcile every job that has receipts in `target`, and return the changes by its name.

        A job that is refused stops no other. WorkFailed then has each error in its `failures`.
        """
        opened = self._open_for_reconcile(target)
        renamed = self._read(jobs.where, jobs.c.was_renamed)
        self._relabel_renamed(opened, [job for job in renamed if self._has_receipts(opened, job)])
        names = sorted(opened.families())
        if not names:
            raise NotFound(f"No job has receipts in {opened}. Check the URL.")
        changes = {}
        failures = {}
        for name in names:
            try:
                changes[name] = self._reconcile(opened, name, work_item=None)
            except (AlreadyRunning, LedgerMismatch, UsageError) as error:
                failures[name] = error
        if failures:
            causes = " ".join(map(str, failures.values()))
            raise WorkFailed(
                f"Reconciled {len(changes):,} of {counted(len(names), 'job')}, and not "
                f"{', '.join(failures)}. {causes}",
                failures,
            )
        return changes

    def _open_for_reconcile(self, target: DatabaseSpec) -> Target:
        opened = open_target(target)
        if not opened.promises.receipts:
            raise UsageError("reconcile reads a target's receipts. Give it the target's URL.")
        opened.require_exists()
        self._database(create=True)
        self._refresh_liveness()
        opened.owner(self._read(ids.control_guid))  # makes or upgrades its receipt tables
        return opened

    def _has_receipts(self, opened: Target, job: JobRecord) -> bool:
        """Whether the target has receipts of the job's increments, under whatever name."""
        records = self._read(increments.where, increments.c.family_id == job.id)
        return any(opened.receipts(batch) for batch in batches(record.id for record in records))

    def _relabel_renamed(self, opened: Target, records: list[JobRecord]) -> None:
        """A backup may have the receipts of these jobs under their old names."""
        for record in records:
            if record.was_renamed:
                relabel(Ledger(self._database()), opened, record.family_id)

    def _reconcile(self, opened: Target, job: str, work_item: object) -> Reconciled:
        wanted_item = work_item_text(work_item)
        receipts_by_item: dict[str | None, list[Receipt]] = {}
        for receipt in opened.receipts_of(job):
            if work_item is None or receipt.label.work_item == wanted_item:
                receipts_by_item.setdefault(receipt.label.work_item, []).append(receipt)

        self._write(partial(ids.raise_counter, to=opened.highest_id()))
        place = opened.place()
        rebuild = partial(
            _rebuild_ledgers,
            name=job,
            work_item=work_item,
            places=str(Places().with_place(place)) if place else None,
            target_name=str(opened.name),
            receipts_by_item=receipts_by_item,
        )
        reconciled = self._write(rebuild)
        opened.adopt(self._read(ids.control_guid), job, receipts_by_item)
        return reconciled


def _rebuild_ledgers(
    connection: Connection,
    *,
    name: str,
    work_item: object,
    target_name: str,
    places: str | None,
    receipts_by_item: dict[str | None, list[Receipt]],
) -> Reconciled:
    """Rebuild the ledger of the job under each work item that writes to this target."""
    for item in receipts_by_item:
        jobs.create(connection, name, item)
    matches = find_jobs(connection, name, work_item)
    if matches[0].owner_id is not None:
        owner = jobs.get(connection, matches[0].owner_id)
        raise UsageError(f"{name} is a step. Reconcile {owner.name}, which includes it.")
    changes: Counter[str] = Counter()
    for job in matches:
        # A work item may have a target of its own, whose receipts are not here.
        writes_here = job.work_item in receipts_by_item or job.target == target_name
        if writes_here or len(matches) == 1:
            keep_from_starting(connection, job)
            receipts = receipts_by_item.get(job.work_item, [])
            changes += Rebuilding(connection, job, target_name, receipts).rebuild()
            _note_target(connection, job, places)
            requests.add(connection, job.id, "reconcile", process.actor(), f"With {target_name}")
    rescan_upstreams(connection)
    return Reconciled(**changes)


def _note_target(connection: Connection, job: JobRecord, places: str | None) -> None:
    """Record where the job's target is now, and close any finding that it is another database."""
    jobs.change(connection, job.id, places=places)
    findings.close(
        connection,
        findings.c.job_id == job.id,
        findings.c.kind == findings.Kind.OTHER_DATABASE.value,
        findings.c.source_id.is_(None),
    )
