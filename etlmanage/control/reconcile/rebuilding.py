"""The stages of rebuilding the ledger of one job and work item, with its steps."""

from __future__ import annotations

from collections import Counter

from sqlalchemy import Connection
from sqlalchemy.exc import IntegrityError

from etlmanage.control.reconcile import mismatches
from etlmanage.control.reconcile.increments import (
    add_from_receipt,
    align,
    believed_in_target,
    renumber,
    replace_evidence,
)
from etlmanage.control.reconcile.runs import close_finished_runs, reopen_unfinished_runs
from etlmanage.control.reconcile.sources import (
    fill_gaps,
    find_or_create_source,
    restore_source_names,
)
from etlmanage.ledger import ids, increments, jobs, sources
from etlmanage.ledger.compare import Difference, compare
from etlmanage.ledger.redo import taken_rows
from etlmanage.model.evidence import NO_EVIDENCE
from etlmanage.model.frozen import frozen
from etlmanage.model.places import Place, Places
from etlmanage.model.records import (
    Clearing,
    IncrementRecord,
    IncrementStatus,
    JobRecord,
    Label,
    Receipt,
    SourceKind,
    SourceRecord,
)


@frozen
class _Owner:
    """The job or step, and the source, that a receipt's label names, as the ledger has them."""

    job: JobRecord
    source: SourceRecord | None


class Rebuilding:
    """The rebuilding of one job's ledger from its receipts, within one transaction."""

    def __init__(
        self, connection: Connection, job: JobRecord, target_name: str, receipts: list[Receipt]
    ) -> None:
        self._connection = connection
        self._job = job
        self._target_name = target_name
        self._receipts = receipts
        self._owners: dict[tuple[str, str | None], _Owner] = {}  # by the names of job and source
        self._added_ids: set[int] = set()
        self._changes: Counter[str] = Counter()

    def rebuild(self) -> Counter[str]:
        """Go through the stages. Returns the numbers of changes, by the fields of `Reconciled`."""
        connection = self._connection
        restore_source_names(connection, self._receipts)
        self._restore_jobs_and_sources()
        self._note_first_release()
        self._free_consumed_ids()

        # Both are read before the increments change, for the count of taken rows below.
        evidence = [receipt.progress.evidence for receipt in self._receipts]
        taken_from = taken_rows.others_taken_from(connection, self._job.id, evidence)
        receipt_ids = {receipt.increment_id for receipt in self._receipts}
        in_ledger = {record.id: record for record in increments.by_ids(connection, receipt_ids)}

        # In the order of their commits: a run checks the target for the one recorded last.
        for receipt in sorted(self._receipts, key=lambda receipt: receipt.finished_epoch):
            self._apply_receipt(receipt, in_ledger.get(receipt.increment_id))
        for record in believed_in_target(connection, self._job.id):
            if record.id not in receipt_ids:
                self._align(record, None)
        self._fill_gaps()
        self._recheck_after_resets()

        self._note_taken_rows(in_ledger)
        taken_rows.count_anew(connection, self._job.id, evidence, taken_from)
        taken_rows.mark_consumers_of_losers(connection, self._added_ids)

        reopen_unfinished_runs(connection, self._job.id, self._added_ids)
        close_finished_runs(connection, self._job.id)
        return self._changes

    def _restore_jobs_and_sources(self) -> None:
        """Create each step and source that the ledger lacks, and say where each source is."""
        placed_ids: set[int] = set()
        # Newest first: a source's settings are those of its newest receipt.
        for receipt in reversed(self._receipts):
            source = self._owner_of(receipt.label).source
            place = receipt.progress.evidence.place
            if source and place and source.id not in placed_ids:
                placed_ids.add(source.id)
                if not source.places:
                    places = Places().with_place(Place(*place))
                    sources.change(self._connection, source.id, places=str(places))

    def _owner_of(self, label: Label) -> _Owner:
        """Return the job and the source that a label names. They are created when first met."""
        key = (label.job, label.source.name if label.source else None)
        if key not in self._owners:
            self._owners[key] = self._find_or_create_owner(label)
        return self._owners[key]

    def _find_or_create_owner(self, label: Label) -> _Owner:
        owner_id = None if label.job == self._job.name else self._job.id
        job = jobs.create(self._connection, label.job, label.work_item, owner_id)
        if job.target is None:
            jobs.change(self._connection, job.id, target=self._target_name)
        if label.source is None:
            return _Owner(job=job, source=None)
        source = find_or_create_source(self._connection, job, label.source, family=self._job)
        return _Owner(job=job, source=source)

    def _note_first_release(self) -> None:
        """Note if version 0.1.0 began this ledger: its receipts have no counts of rows."""
        done = [receipt for receipt in self._receipts if receipt.outcome is IncrementStatus.DONE]
        if any(receipt.progress.evidence.target_rows is None for receipt in done):
            jobs.change(self._connection, self._job.id, is_from_release=True)

    def _free_consumed_ids(self) -> None:
        """Free each upstream id in the receipts that a job without a target has drawn anew."""
        guid = ids.control_guid(self._connection)
        consumed_ids = {
            receipt.piece.upstream_id
            for receipt in self._receipts
            if receipt.label.control_guid != guid and receipt.piece.upstream_id
        }
        for record in list(increments.by_ids(self._connection, consumed_ids)):
            if jobs.get(self._connection, record.job_id).target is None:
                self._free_id(record)

    def _free_id(self, record: IncrementRecord) -> None:
        """Renumber an increment whose id the receipts use for other work, or refuse."""
        if any(owner.job.id == record.job_id for owner in self._owners.values()):
            raise mismatches.diverged(self._job, f"different work under the id {record.id}")
        other_job = jobs.get(self._connection, record.job_id)
        has_output = other_job.target or other_job.clearing is Clearing.CLEANUP
        if has_output or record.status is IncrementStatus.RUNNING:
            raise mismatches.id_in_use(self._job, record.id, other_job)
        renumber(self._connection, record.id, other_job.family_id)
        self._changes["renumbered"] += 1

    def _apply_receipt(self, receipt: Receipt, record: IncrementRecord | None) -> None:
        """Align or add a receipt's increment. `record` is what the ledger has under its id."""
        if record is None:
            self._add(receipt)
        elif Difference.OTHER_WORK in compare(record, receipt):
            self._free_id(record)
            self._add(receipt)
        else:
            self._align(record, receipt)

    def _add(self, receipt: Receipt) -> None:
        owner = self._owner_of(receipt.label)
        source_id = owner.source.id if owner.source else None
        try:
            add_from_receipt(self._connection, owner.job, source_id, receipt)
        except IntegrityError:
            piece = receipt.piece.item_key or "a cursor's read"
            raise mismatches.diverged(self._job, f"{piece} under different ids") from None
        self._added_ids.add(receipt.increment_id)
        self._changes["added"] += 1

    def _align(self, record: IncrementRecord, receipt: Receipt | None) -> None:
        if change := align(self._connection, record, receipt):
            self._changes[change] += 1

    def _fill_gaps(self) -> None:
        """Queue the windows that are missing between those of each source that is in use."""
        for owner in self._owners.values():
            source = owner.source
            if source is None or source.was_named:
                continue
            if source.kind in (SourceKind.TIME, SourceKind.OFFSET):
                queued = fill_gaps(self._connection, owner.job, source.id, family=self._job)
                self._changes["reopened"] += queued

    def _recheck_after_resets(self) -> None:
        """Have the next run of a reset source's successor see to the old one's retractions."""
        for owner in self._owners.values():
            if owner.source and owner.source.was_named:
                sources.check_as_new(self._connection, owner.source.job_id, owner.source.was_named)

    def _note_taken_rows(self, in_ledger: dict[int, IncrementRecord]) -> None:
        """Note the rows that the receipts have taken from others, where the ledger differs."""
        connection = self._connection
        for receipt in self._receipts:
            id = receipt.increment_id
            evidence = receipt.progress.evidence
            if id in self._added_ids and evidence != NO_EVIDENCE:
                taken_rows.note_taken(connection, NO_EVIDENCE, evidence)
                added = next(increments.by_ids(connection, [id]))
                taken_rows.uncover(connection, added, evidence)
            elif id in in_ledger and in_ledger[id].progress.evidence != evidence:
                taken_rows.note_taken(connection, in_ledger[id].progress.evidence, evidence)
                replace_evidence(connection, id, evidence)
