"""What a run or an increment looks like to a reader: one word, which is also its colour."""

from __future__ import annotations

from collections.abc import Iterable

from sqlalchemy import Connection

from etlmanage.ledger.rows import Values
from etlmanage.ledger.runs import instances, liveness
from etlmanage.model.frozen import frozen
from etlmanage.model.records import InstanceRecord

WORST_FIRST = (
    "failed",
    "missing",
    "queued",
    "running",
    "finding",
    "due",
    "refused",
    "retracted",
    "skipped",
    "replayed",
    "done",
)
"""The states of an increment, and two for what none covers.

`missing` is a stretch between two windows, and `due` the time that has passed since the last.
"""


@frozen
class States:
    """Judges recorded rows by what is known now of the runs that are on record as running."""

    alive: dict[int, InstanceRecord]
    dead: dict[int, InstanceRecord]

    @classmethod
    def read(cls, connection: Connection) -> States:
        alive = {}
        dead = {}
        for run in instances.running(connection):
            if liveness.seems_dead(run):
                dead[run.id] = run
            else:
                alive[run.id] = run
        return cls(alive=alive, dead=dead)

    def status(self, instance_id: int | None, recorded: str | None) -> str | None:
        """A run's true status, where the recorded one may be out of date."""
        if recorded not in ("running", "dead"):
            return recorded
        if instance_id in self.alive:
            return "running"
        return "dead" if instance_id in self.dead else recorded

    def misjudged(self) -> list[tuple[int, str]]:
        """Runs whose lease says otherwise than their process, with their true status.

        `check` puts that right, unless its role may only read.
        """
        gone = [(run, "dead") for run in self.dead.values() if not run.lease_expired]
        paused = [(run, "running") for run in self.alive.values() if run.lease_expired]
        return [(run.id, status) for run, status in gone + paused if run.scope_id is None]

    def runs(self, rows: Iterable[Values]) -> list[Values]:
        """Give runs their true `status`, and `seconds`.

        A dead run has no `seconds`, since its death was noticed late.
        """
        judged = [{**row, "status": self.status(row["id"], row["status"])} for row in rows]
        for row in judged:
            has_known_end = row["status"] not in ("running", "dead")
            row["seconds"] = _seconds(row) if has_known_end else None
        return judged

    def increments(self, rows: Iterable[Values]) -> list[Values]:
        """Give increments their `state` and `seconds`."""
        return [{**row, "state": self._state(row), "seconds": _seconds(row)} for row in rows]

    def _state(self, row: Values) -> str:
        status: str = row["status"]
        if status == "running" and row["instance_id"] in self.dead:
            return "failed"
        if row["is_refused"]:
            return "refused"
        if status in ("done", "skipped") and row["retracted"]:
            return "retracted"
        if status == "done" and (row["generation"] > 1 or row["action"] == "replay"):
            return "replayed"
        return status


def _seconds(row: Values) -> float | None:
    if row["started_at"] is None or row["ended_at"] is None:
        return None
    return float((row["ended_at"] - row["started_at"]).total_seconds())
