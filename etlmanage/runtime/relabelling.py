"""Giving receipts the names that the ledger has after a rename or a reset."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import cache

from sqlalchemy import Connection

from etlmanage.ledger import former_names, increments, jobs, sources
from etlmanage.ledger.compare import Difference, compare
from etlmanage.ledger.ledger import Ledger
from etlmanage.model.records import IncrementRecord, JobRecord, Label, SourceRecord
from etlmanage.targets.base import Target


def relabel(ledger: Ledger, target: Target, family_id: int, wait: float | None = None) -> None:
    """Give a job's receipts the names that the ledger has now, after a rename or a reset."""
    job = ledger.read(jobs.get, family_id)
    labels: dict[int, Label] = {}
    if target.promises.receipts:
        family_ids = json.loads(job.relabel) if job.relabel else [family_id]
        for id in family_ids:
            family = ledger.read(jobs.get, id)
            labels |= _new_labels(ledger, target, family, wait, is_due=bool(job.relabel))
    if labels:
        target.relabel(labels, wait)
    if target.promises.checkpoints:  # an atomic job may yet roll back
        ledger.write(jobs.change, family_id, relabel=None)


def _new_labels(
    ledger: Ledger, target: Target, family: JobRecord, wait: float | None, *, is_due: bool
) -> dict[int, Label]:
    """The labels that must change, by increment.

    Unless a relabelling `is_due`, the receipts may be newer than the ledger.
    """
    records = ledger.read(increments.where, increments.c.family_id == family.id)
    receipts = target.receipts([record.id for record in records], wait)
    source_by_id = cache(lambda id: ledger.read(sources.get, id))
    labels = {}
    for record in records:
        receipt = receipts.get(record.id)
        if receipt is None or Difference.OTHER_WORK in compare(record, receipt, by_name=False):
            continue
        old = receipt.label
        source = source_by_id(record.source_id) if record.source_id else None
        new = replace(old, family=family.name, job=record.job, work_item=record.work_item)
        if old.source and source:
            renamed = replace(old.source, name=source.name, was_named=source.was_named)
            new = replace(new, source=renamed)
        if new != old and (is_due or not ledger.read(_is_newer, old, record, source)):
            labels[record.id] = new
    return labels


def _is_newer(
    connection: Connection, label: Label, record: IncrementRecord, source: SourceRecord | None
) -> bool:
    """Whether the receipt's source was renamed or reset in a time that the ledger has lost."""
    is_same_job = (label.job, label.work_item) == (record.job, record.work_item)
    if not label.source or not source or not is_same_job:
        return False
    if source.was_named and label.source.name != source.name:
        return False
    key = former_names.source_key(record.job_id, label.source.name)
    return former_names.rename_message(connection, key) is None
