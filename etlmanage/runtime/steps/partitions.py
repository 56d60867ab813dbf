"""The keys of a partitioned step: their names, and which of them a resumed run works on."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from sqlalchemy import Connection

from etlmanage.db.types import now
from etlmanage.errors import UnfinishedRun, UsageError
from etlmanage.ledger import increments, jobs, requests, sources
from etlmanage.ledger.runs import instances, resume
from etlmanage.model import encoding
from etlmanage.model.batches import batches
from etlmanage.model.limits import MAX_KEY, checked_name
from etlmanage.model.records import Action, IncrementRecord, IncrementStatus, JobRecord
from etlmanage.runtime.run import Run
from etlmanage.runtime.steps import stored

log = logging.getLogger("etlmanage")

_DROPPED = "Its key is no longer given."


def names(name: str, keys: Iterable[Any]) -> dict[str, Any]:
    """Each key under the full name of its step. `name` is the full name of them all."""
    what = f"A key of {name}"
    if not isinstance(keys, Iterable):
        raise UsageError(f"The keys of {name} must be a list or other iterable, not {keys!r}.")
    found: dict[str, Any] = {}
    for key in keys:
        text = encoding.key_text(key, what)
        shown = text if text.isprintable() and text == text.strip() else ascii(text)
        step = checked_name(f"{name}/{shown}", f"The name made of a key of {name}")
        if step in found:
            raise UsageError(
                f"The key {shown} comes twice in {name}, and a resumed run could not tell the two "
                "apart. Give each partition a key of its own."
            )
        found[step] = key
    return found


def agreed(run: Run, name: str, keys: Iterable[Any]) -> dict[str, Any]:
    """The keys to work on, by step: `keys`, and those of an earlier try that it has begun."""
    me, scope_id, given = run.ledger, run.scope_id, names(name, keys)

    def agree(connection: Connection) -> tuple[dict[str, Any], list[int]]:
        before = names(name, map(encoding.decode, stored.partitions(connection, scope_id, name)))
        kept, to_clear = {}, []
        if gone := [step for step in before if step not in given]:
            earlier = _Earlier(connection, run, name, before)
            kept = {step: before[step] for step in gone if earlier.has_begun(step)}
            if given.keys() - before.keys():
                earlier.refuse_other_work(gone)
            to_clear = [id for step in gone if step not in kept for id in earlier.drop(step)]
        found = given | kept
        if list(found) != list(before):
            what, limit = f"A key of {name}", 4 * MAX_KEY
            encoded = [encoding.encode(key, what, limit) for key in found.values()]
            stored.keep_partitions(connection, scope_id, name, encoded)
        return found, to_clear

    found, to_clear = me.write_if_alive(agree)
    if to_clear:
        run.clear_abandoned(me.read(lambda db: list(increments.by_ids(db, to_clear))))
    return found


def hashable(key: Any) -> Any:
    """What a key's result is listed under: the key or, for a list or dict, its JSON."""
    try:
        hash(key)
    except TypeError:
        return encoding.key_text(key, "A key")
    return key


class _Earlier:
    """What earlier tries at the run have left of each partition, its own steps included."""

    def __init__(self, connection: Connection, run: Run, name: str, steps: Collection[str]) -> None:
        self._db, self._run, self._scope_id, self._name = connection, run, run.scope_id, name
        self._family_id = family_id = run.ledger.job.family_id
        self._jobs: dict[str, list[JobRecord]] = defaultdict(list)
        self._increments: dict[str, list[IncrementRecord]] = defaultdict(list)
        for job in jobs.steps_of(connection, family_id):
            self._jobs[_partition_of(job.name, steps)].append(job)
        of_sources = (increments.c.family_id == family_id, increments.OPEN, ~increments.NO_SOURCE)
        own = increments.in_scope(connection, family_id, run.scope_id)
        for one in (*own, *increments.where(connection, *of_sources)):
            self._increments[_partition_of(one.job, steps)].append(one)

    def has_begun(self, step: str) -> bool:
        """Whether it is finished, or has output that only a further try completes or clears."""
        return any(map(self._has_output, self._increments[step]))

    def refuse_other_work(self, gone: list[str]) -> None:
        """New keys in place of old ones may be another day's, or the same rows cut otherwise.

        Partitions with a source are safe, because each has a ledger of its own.
        """
        db, scope_id = self._db, self._scope_id
        origin = instances.get(db, scope_id)
        unasked = bool(origin and origin.resumed_by and not origin.resume_approved)
        own = (one for step in gone for one in self._increments[step] if one.source_id is None)
        if not any(map(self._has_output, own)) and not (unasked and not self._has_sources()):
            return
        tries = instances.tries(db, self._family_id, scope_id)
        if not requests.has(db, self._family_id, "resume", tries):
            raise UnfinishedRun(
                f"Instance {scope_id} left {self._name} unfinished, and this run has other keys "
                f"for it, without {gone[0]}. They may be another day's, or cover the same rows "
                "again. Run it with the earlier keys. If the new ones are further work: etlmanage "
                f"resume {max(tries)}. To start afresh: etlmanage abandon {max(tries)}."
            )

    def drop(self, step: str) -> list[int]:
        """Returns its own increments, to be cleared. Its sources wait for the key to come back."""
        me = self._run.ledger
        log.warning("%s is dropped: its key is no longer given, and nothing is half done.", step)
        for job in self._jobs[step]:
            jobs.change(self._db, job.id, retired_at=now())
            requests.add(self._db, job.id, "retire", f"instance {me.id}", _DROPPED)
        own = [one for one in self._increments[step] if one.source_id is None]
        return resume.clear_later(self._db, own, _DROPPED)

    def _has_output(self, one: IncrementRecord) -> bool:
        if one.status is IncrementStatus.DONE:
            return one.is_finished_step
        if not one.is_open or one.is_abandoned:
            return False
        # Only a retry calls cleanup= for what a failed attempt has left outside the target.
        outside = bool(self._run.output.cleanup and one.source_id and one.attempts)
        return outside or one.progress.is_checkpoint or one.action is not Action.LOAD

    def _has_sources(self) -> bool:
        ids = (job.id for step, found in self._jobs.items() if step for job in found)
        return any(sources.where(self._db, sources.c.job_id.in_(some)) for some in batches(ids))


def _partition_of(name: str, steps: Collection[str]) -> str:
    """The nearest of `steps` at or above that name, or "". A key may itself hold a slash."""
    while name and name not in steps:
        name = name.rpartition("/")[0]
    return name
