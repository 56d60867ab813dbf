"""Giving receipts the names that the ledger has after a rename or a reset."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection

from etlmanage.ledger import former_names, increments, jobs, renames
from etlmanage.ledger.compare import compare
from etlmanage.ledger.ledger import Ledger
from etlmanage.model.records import IncrementRecord, Label
from etlmanage.targets.base import Target


def relabel(ledger: Ledger, target: Target, family_id: int, wait: float | None = None) -> None:
    """Give a job's receipts the names that the ledger has now, after a rename or a reset."""
    job, labels = ledger.read(jobs.get, family_id), {}
    families = json.loads(job.relabel or f"[{family_id}]") if target.promises.receipts else []
    for family in (ledger.read(jobs.get, id) for id in families):
        records = ledger.read(increments.where, increments.c.family_id == family.id)
        receipts = target.receipts([one.id for one in records], wait)
        for one in records:
            receipt = receipts.get(one.id)
            if receipt and compare(one, receipt) != compare(one, receipt, by_name=False):
                old = receipt.label
                if not job.relabel and ledger.read(_has_newer_name, one, old):
                    continue
                source = old.source and replace(old.source, name=str(one.source))
                names: Any = {"family": family.name, "job": one.job, "work_item": one.work_item}
                labels[one.id] = replace(old, source=source, **names)
    if labels:
        target.relabel(labels, wait)
    if target.promises.checkpoints:  # an atomic job may yet roll back
        ledger.write(jobs.change, family_id, relabel=None)


def _has_newer_name(connection: Connection, record: IncrementRecord, label: Label) -> bool:
    """Whether the receipt's source was renamed or reset in a time that the ledger has lost."""
    if not label.source or (label.job, label.work_item) != (record.job, record.work_item):
        return False
    name = label.source.name
    is_reset = renames.name_before_reset(str(record.source))
    return not (
        is_reset or former_names.successor(connection, former_names.source_key(record.job_id, name))
    )
