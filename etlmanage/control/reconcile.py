"""Bringing the ledger in line with a target's receipts, after either side was lost or restored."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass

from sqlalchemy import Connection

from etlmanage import values
from etlmanage.control.base import Base, find_jobs
from etlmanage.control.rebuilding import Rebuilding
from etlmanage.db import Database, DatabaseSpec, Role, open_database
from etlmanage.errors import AlreadyRunning, NotFound, UsageError
from etlmanage.instance import process
from etlmanage.records import JobRecord
from etlmanage.store import ids, instances, jobs, rebuild, requests
from etlmanage.target import access, receipts
from etlmanage.target.load import TAKEOVER_WAIT
from etlmanage.target.receipts import Found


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
        is running, and LedgerMismatch if the two sides hold different work under one id or key.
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
            database, lambda db: (_by_work_item(db, job, work_item), receipts.highest_id(db))
        )
        self._write(lambda db: ids.raise_counter(db, highest))
        done = self._write(lambda db: _reconcile(db, job, work_item, database, found))
        access.write(database, lambda db: receipts.adopt(db, guid, job, found), TAKEOVER_WAIT)
        return done


def _by_work_item(
    connection: Connection, job: str, work_item: object
) -> dict[str | None, list[Found]]:
    wanted = None if work_item in (None, "") else values.key_text(work_item, "work_item")
    found: dict[str | None, list[Found]] = {}
    for receipt, label in receipts.of_family(connection, job):
        if label.family == job and (work_item is None or label.work_item == wanted):
            found.setdefault(label.work_item, []).append((receipt, label))
    return found


def _reconcile(
    connection: Connection,
    name: str,
    work_item: object,
    target: Database,
    found: dict[str | None, list[Found]],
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
        if len(known) == 1 or job.work_item in found or job.target == target.name:
            _keep_from_starting(connection, job)
            Rebuilding(connection, job, target.name, changes).follow(found.get(job.work_item, []))
            requests.add(connection, job.id, "reconcile", process.actor(), f"With {target.name}")
    rebuild.rescan_upstreams(connection)
    return Reconciled(**changes)


def _keep_from_starting(connection: Connection, job: JobRecord) -> None:
    jobs.find(connection, job.name, job.work_item, lock=True)
    if live := instances.running(connection, job.id):
        raise AlreadyRunning(
            f"{job.label} is running as instance {live[-1].id}. Wait for it, or run: "
            f"etlmanage stop {live[-1].id}"
        )
