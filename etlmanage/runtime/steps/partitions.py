"""The keys of a partitioned step: their names, and which of them a resumed run works on."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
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
from etlmanage.secrets import masking

log = logging.getLogger("etlmanage")

_DROPPED = "Its key is no longer given."


def keys_by_step_name(name: str, keys: Iterable[Any]) -> dict[str, Any]:
    """Each key under the full name of its step. `name` is the full name of them all."""
    what = f"A key of {name}"
    if not isinstance(keys, Iterable):
        raise UsageError(f"The keys of {name} must be a list or other iterable, not {keys!r}.")
    key_by_step: dict[str, Any] = {}
    for key in keys:
        text = encoding.key_text(key, what)
        shown = text if text.isprintable() and text == text.strip() else ascii(text)
        step = checked_name(f"{name}/{shown}", f"The name made of a key of {name}")
        if step in key_by_step:
            raise UsageError(
                f"The key {shown} comes twice in {name}, and a resumed run could not tell the two "
                "apart. Give each partition a key of its own."
            )
        key_by_step[step] = key
    return key_by_step


def shown_names(name: str, shown_name: str, key_by_step: Mapping[str, Any]) -> dict[str, str]:
    """The partitions' masked names, by their full ones. Messages have them from now on."""
    shown_by_step = {}
    for step, key in key_by_step.items():
        shown_key = masking.shown(step.removeprefix(f"{name}/"), key)
        shown_by_step[step] = f"{shown_name}/{shown_key}"
        masking.remember_name(step, shown_by_step[step])
    return shown_by_step


def choose_keys(run: Run, name: str, shown_name: str, keys: Iterable[Any]) -> dict[str, Any]:
    """Store and return the keys to work on, by step: `keys`, and those that are already begun.

    An earlier try's other partitions are dropped.
    """
    scope_id = run.scope_id
    given = keys_by_step_name(name, keys)

    def agree(connection: Connection) -> tuple[dict[str, Any], list[int]]:
        before = keys_by_step_name(
            name, map(encoding.decode, stored.partition_keys(connection, scope_id, name))
        )
        not_given = [step for step in before if step not in given]
        begun = {}
        ids_to_clear = []
        if not_given:
            earlier = _EarlierTries(connection, run, name, before)
            shown = shown_names(name, shown_name, before | given)
            shown_as_new = {shown[step] for step in given if step not in before}
            if shown_as_new:
                earlier.refuse_other_work(not_given)
            for step in not_given:
                # A key with another password may be this partition, so the two must not both
                # load. Its sources are left as they are, for `already_loaded` to ask about.
                may_be_renewed = shown[step] in shown_as_new
                if not earlier.has_begun(step):
                    ids_to_clear += earlier.drop(step)
                elif earlier.has_own_output(step) or not may_be_renewed:
                    begun[step] = before[step]
        chosen = given | begun
        if list(chosen) != list(before):
            what = f"A key of {name}"
            encoded = [encoding.encode(key, what, 4 * MAX_KEY) for key in chosen.values()]
            stored.keep_partitions(connection, scope_id, name, encoded)
        return chosen, ids_to_clear

    chosen, ids_to_clear = run.ledger.write_if_alive(agree)
    if ids_to_clear:
        run.clear_abandoned(run.ledger.read(lambda db: list(increments.by_ids(db, ids_to_clear))))
    return chosen


def hashable(key: Any) -> Any:
    """What a key's result is listed under: the key or, for a list or dict, its JSON."""
    try:
        hash(key)
    except TypeError:
        return encoding.key_text(key, "A key")
    return key


class _EarlierTries:
    """What earlier tries at the run have left of each partition, its own steps included."""

    def __init__(self, connection: Connection, run: Run, name: str, steps: Collection[str]) -> None:
        self._connection = connection
        self._run = run
        self._name = name
        family_id = run.ledger.job.family_id
        self._jobs: dict[str, list[JobRecord]] = defaultdict(list)
        for job in jobs.steps_of(connection, family_id):
            self._jobs[_partition_of(job.name, steps)].append(job)
        own = increments.in_scope(connection, family_id, run.scope_id)
        open_in_sources = increments.where(
            connection, increments.c.family_id == family_id, increments.OPEN, ~increments.NO_SOURCE
        )
        self._increments: dict[str, list[IncrementRecord]] = defaultdict(list)
        for record in (*own, *open_in_sources):
            self._increments[_partition_of(record.job, steps)].append(record)

    def has_begun(self, step: str) -> bool:
        """Whether it is finished, or has output that only a further try completes or clears."""
        return any(map(self._has_output, self._increments[step]))

    def has_own_output(self, step: str) -> bool:
        """Whether it has begun outside of any source."""
        return any(map(self._has_output, self._own_increments(step)))

    def refuse_other_work(self, not_given: list[str]) -> None:
        """Raise UnfinishedRun if it is not safe that new keys take the place of these.

        The new ones may be another day's, or the same rows cut otherwise. Partitions with a source
        are safe, because each has a ledger of its own.
        """
        scope_id = self._run.scope_id
        family_id = self._run.ledger.job.family_id
        origin = instances.get(self._connection, scope_id)
        was_resumed_unasked = origin and origin.resumed_by and not origin.resume_approved
        may_be_other_work = any(map(self.has_own_output, not_given)) or (
            was_resumed_unasked and not self._has_sources()
        )
        if not may_be_other_work:
            return
        tries = instances.tries(self._connection, family_id, scope_id)
        if not requests.has(self._connection, family_id, "resume", tries):
            raise UnfinishedRun(
                f"Instance {scope_id} left {self._name} unfinished, and this run has other keys "
                f"for it, without {not_given[0]}. They may be another day's, or cover the same "
                "rows again. Run it with the earlier keys. If the new ones are further work: "
                f"etlmanage resume {max(tries)}. To start afresh: etlmanage abandon {max(tries)}."
            )

    def drop(self, step: str) -> list[int]:
        """Retire a partition, and return the ids of its own increments, which are to be cleared.

        Its sources wait for the key to come back.
        """
        log.warning("%s is dropped: its key is no longer given, and nothing is half done.", step)
        actor = f"instance {self._run.ledger.id}"
        for job in self._jobs[step]:
            jobs.change(self._connection, job.id, retired_at=now())
            requests.add(self._connection, job.id, "retire", actor, _DROPPED)
        return resume.clear_later(self._connection, self._own_increments(step), _DROPPED)

    def _own_increments(self, step: str) -> list[IncrementRecord]:
        return [record for record in self._increments[step] if record.source_id is None]

    def _has_output(self, record: IncrementRecord) -> bool:
        if record.status is IncrementStatus.DONE:
            return record.is_finished_step
        if not record.is_open or record.is_abandoned:
            return False
        # Only a retry calls cleanup= for what a failed attempt has left outside the target.
        needs_cleanup = bool(self._run.output.cleanup and record.source_id and record.attempts)
        return needs_cleanup or record.progress.is_checkpoint or record.action is not Action.LOAD

    def _has_sources(self) -> bool:
        job_ids = []
        for partition, its_jobs in self._jobs.items():
            if partition:  # "" has the steps outside these partitions
                job_ids += [job.id for job in its_jobs]
        return any(
            sources.where(self._connection, sources.c.job_id.in_(batch))
            for batch in batches(job_ids)
        )


def _partition_of(name: str, steps: Collection[str]) -> str:
    """The nearest of `steps` at or above that name, or "". A key may itself hold a slash."""
    while name and name not in steps:
        name = name.rpartition("/")[0]
    return name
