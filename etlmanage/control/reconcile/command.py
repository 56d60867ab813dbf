"""Bringing the ledger in line with a target's receipts, after either side was lost or restored."""

from __future__ import annotations

from collections import Counter
from functools import partial

from sqlalchemy import Connection

from etlmanage.control.base import Base, find_jobs, item_named, keep_from_starting
from etlmanage.control.reconcile import statements
from etlmanage.control.reconcile.rebuilding import Rebuilding
from etlmanage.db import DatabaseSpec
from etlmanage.errors import UsageError
from etlmanage.ledger import findings, ids, jobs, requests
from etlmanage.ledger.ledger import Ledger
from etlmanage.model.frozen import frozen
from etlmanage.model.places import Places
from etlmanage.model.records import Receipt
from etlmanage.runtime.relabelling import relabel
from etlmanage.system import process
from etlmanage.targets import open_target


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


class Reconciling(Base):
    def reconcile(self, job: str, target: DatabaseSpec, *, work_item: object = None) -> Reconciled:
        """Make the ledger of a job and its steps say what the receipts in `target` say.

        The target is adopted, and the counter is raised above every id in it. Its other jobs stay
        mismatched until they are reconciled too. Safe to repeat. Raises AlreadyRunning if the job
        is running, and LedgerMismatch if the two sides hold different work under one id or key.
        """
        place = open_target(target)
        if not place.promises.receipts:
            raise UsageError("reconcile reads a target's receipts. Give it the target's URL.")
        place.require_there()
        self._database(create=True)
        self._see_deaths()
        place.owner(guid := self._read(ids.control_guid))
        wanted = item_named(work_item)
        for known in self._read(jobs.named, job):
            if known.was_renamed:  # a backup may have the receipts under their old names
                relabel(Ledger(self._database()), place, known.family_id)
        found: dict[str | None, list[Receipt]] = {}
        for receipt in place.receipts_of(job):
            if work_item is None or receipt.label.work_item == wanted:
                found.setdefault(receipt.label.work_item, []).append(receipt)
        self._write(partial(ids.raise_counter, to=place.highest_id()))
        places = str(Places().with_(here)) if (here := place.place()) else None
        named = (job, work_item, str(place.name), places)
        done = self._write(lambda db: _reconcile(db, *named, found))
        place.adopt(guid, job, found)
        return done


def _reconcile(
    connection: Connection,
    name: str,
    work_item: object,
    target: str,
    places: str | None,
    found: dict[str | None, list[Receipt]],
) -> Reconciled:
    for item in found:
        jobs.create(connection, name, item)
    known = find_jobs(connection, name, work_item)
    if known[0].owner_id is not None:
        owner = jobs.get(connection, known[0].owner_id)
        raise UsageError(f"{name} is a step. Reconcile {owner.name}, which includes it.")
    changes: Counter[str] = Counter()
    for job in known:
        # A work item may have a target of its own, whose receipts are not here.
        if len(known) == 1 or job.work_item in found or job.target == target:
            keep_from_starting(connection, job)
            Rebuilding(connection, job, target, changes).follow(found.get(job.work_item, []))
            jobs.change(connection, job.id, places=places)
            moved = (
                findings.c.kind == findings.Kind.OTHER_DATABASE.value,
                findings.c.source_id.is_(None),
            )
            findings.close(connection, findings.c.job_id == job.id, *moved)
            requests.add(connection, job.id, "reconcile", process.actor(), f"With {target}")
    statements.rescan_upstreams(connection)
    return Reconciled(**changes)
