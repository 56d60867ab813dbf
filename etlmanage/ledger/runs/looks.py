"""What a run has seen of its sources, from which the views work out as-of times.

It goes on record with the run's end, so it costs no commit. A killed run leaves the earlier times.
"""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from sqlalchemy import BigInteger, Connection, Update, bindparam, case, exists, select, update

from etlmanage.db.statements import Statement
from etlmanage.db.types import UtcTime, now
from etlmanage.ledger.schema.tables import increment, instance, source

_NO_LIMIT = datetime(9000, 1, 1, tzinfo=timezone.utc)


@dataclass(kw_only=True)
class _Look:
    limit: datetime | None = _NO_LIMIT
    """None if it is unknown how fresh the input is."""
    is_through: bool = False
    as_of_run: int | None = None
    """The run whose start becomes the as-of time. None leaves that time as it is."""


class Looks:
    """One run's looks at its sources, by source. `job_run_id` is that of its job, for a step."""

    def __init__(self, *, run_id: int, job_run_id: int, family_id: int) -> None:
        self.job_run_id = job_run_id
        self._run_id = run_id
        self._family_id = family_id
        self._looks: dict[int, _Look] = {}

    def date_back(self, run_id: int) -> None:
        """Count the job as begun with this earlier run. Call it before the first look."""
        self.job_run_id = min(self.job_run_id, run_id)

    def begin(self, source_id: int) -> None:
        """Note that the source is in use. An earlier look of this run no longer counts."""
        self._looks[source_id] = _Look()

    def limit(self, source_id: int, moment: datetime | None) -> None:
        """Keep the source's as-of time from passing this moment. None makes it unknown."""
        look = self._looks.setdefault(source_id, _Look())
        look.limit = min(look.limit, moment) if look.limit and moment else None

    def finish(self, source_id: int, *, as_of_run: int | None) -> None:
        """Note that all has been handed out that the source had when that run began.

        `as_of_run` is None if something was held back. This has no effect on a source that still
        has open increments at the run's end.
        """
        look = self._looks.setdefault(source_id, _Look())
        look.is_through = True
        look.as_of_run = as_of_run or look.as_of_run

    def is_finished(self, source_id: int) -> bool:
        """Whether all has been handed out that the source had when this run's job began."""
        look = self._looks.get(source_id)
        return look is not None and look.as_of_run == self.job_run_id

    def limit_of(self, source_id: int) -> datetime | None:
        """What `limit` has left for a source in use. Without a call, that is far in the future."""
        return self._looks[source_id].limit

    def roll_back(self) -> None:
        """Keep only which sources are in use, because the run's work is undone."""
        self._looks = {source_id: _Look() for source_id in self._looks}

    def store(self, connection: Connection) -> None:
        """Write the looks, after all else that the run does to its increments."""
        for source_id, look in sorted(self._looks.items()):
            values: dict[str, Any] = {"wanted_id": source_id, "run": self._run_id}
            if not look.is_through:
                _note_use.send(connection, values)
            elif look.as_of_run is None:
                _note_pass.send(connection, {**values, "family": self._family_id})
            else:
                values.update(family=self._family_id, as_of_run=look.as_of_run, latest=look.limit)
                _note_as_of.send(connection, values)


def _use() -> Update:
    run_id = bindparam("run", type_=BigInteger)
    newest_run = case((source.c.asked_by > run_id, source.c.asked_by), else_=run_id)
    of_source = update(source).where(source.c.id == bindparam("wanted_id"))
    return of_source.values(used_at=now(), asked_by=newest_run)


def _unless_work_is_left(**values: Any) -> Update:
    """Note the use, and set these columns too if the source has no increment to do or redo."""
    c = increment.c
    is_work_left = exists().where(
        c.family_id == bindparam("family"),
        c.open_since.is_not(None),
        c.source_id + 0 == bindparam("wanted_id"),  # the sum keeps the planner to the open rows
        (c.status != "skipped") & ((c.status != "done") | c.stale.is_not(None)),
    )
    return _use().values(
        {name: case((is_work_left, source.c[name]), else_=value) for name, value in values.items()}
    )


_note_use = Statement(_use)
_note_pass = Statement(lambda: _unless_work_is_left(caught_up_at=now()))


@Statement
def _note_as_of() -> Update:
    limit = bindparam("latest", type_=UtcTime)
    earlier = case((instance.c.started_at < limit, instance.c.started_at), else_=limit)
    as_of = select(earlier).where(instance.c.id == bindparam("as_of_run")).scalar_subquery()
    return _unless_work_is_left(caught_up_at=now(), as_of=as_of)
