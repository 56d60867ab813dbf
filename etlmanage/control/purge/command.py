"""Going through the old instances in batches, each in a short transaction of its own."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime
from functools import partial

from etlmanage.control.base import Base
from etlmanage.control.purge import statements, texts
from etlmanage.errors import UsageError
from etlmanage.ledger import ids
from etlmanage.model import times
from etlmanage.model.frozen import frozen
from etlmanage.model.limits import MAX_INTEGER

BATCH = 500


@frozen
class Purged:
    cutoff: datetime
    dropped: int
    """Instances of jobs and steps."""


class PurgeCommand(Base):
    def purge(self, older_than: times.Duration, *, dry_run: bool = False) -> Purged:
        """Drop instances that ended longer ago than this, in short transactions, while jobs run.

        These stay: every increment, the daily trend, open runs with their earlier tries and steps,
        each job's latest run of each status, imported instances, and the parents of all of them.
        A partition keeps its latest runs only while a run that stays has its key. A closed
        run that stays loses its message, traceback and log, which may quote the values of rows.
        """
        _refuse_bare_number(older_than)
        cutoff = self._read(ids.clock) - times.parse_duration(older_than, "--older-than")
        unneeded = self._unneeded_batches(cutoff)
        if dry_run:
            return Purged(cutoff=cutoff, dropped=sum(len(batch) for batch in unneeded))
        dropped = 0
        for batch in unneeded:
            dropped += self._write(partial(statements.drop_instances, ids=batch))
        self._erase_texts(cutoff)
        while used_ids := self._read(statements.used_ids, limit=BATCH):
            self._write(partial(statements.forget_ids, ids=used_ids))
        return Purged(cutoff=cutoff, dropped=dropped)

    def _erase_texts(self, cutoff: datetime) -> None:
        for of_table in texts.ALL:
            above = -MAX_INTEGER
            while found := self._read(texts.find, of_table, cutoff, above=above, limit=BATCH):
                self._write(partial(texts.erase, texts=of_table, cutoff=cutoff, ids=found))
                above = found[-1]

    def _unneeded_batches(self, cutoff: datetime) -> Iterator[list[int]]:
        """Yield the ids of the instances to drop. A parent goes only if all of its children do."""
        needed = self._read(statements.find_needed, cutoff)
        dropped_children: set[int] = set()  # only those whose parent is yet to come
        below = MAX_INTEGER
        while runs := self._read(statements.old_runs, cutoff=cutoff, below=below, limit=BATCH):
            below = runs[-1].id
            children = self._read(statements.children_of, ids=[run.id for run in runs])
            batch = []
            for run in runs:
                if not needed.includes(run) and children[run.id].issubset(dropped_children):
                    batch.append(run.id)
                    if run.parent_id:
                        dropped_children.add(run.id)
                dropped_children -= children[run.id]
            if batch:
                yield batch


def _refuse_bare_number(older_than: times.Duration) -> None:
    """Refuse "90", which would be read as seconds where days are surely meant."""
    if not isinstance(older_than, str):
        return
    number = older_than.strip()
    if number.isdecimal() and int(older_than) != 0:
        raise UsageError(f"--older-than {number} has no unit. For days, write {number}d.")
