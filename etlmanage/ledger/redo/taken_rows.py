"""What follows when one increment, the taker, takes rows over from another, the loser.

The increments that must then be done again are marked `stale` by whoever causes it, and their own
job's next run queues them.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain

from sqlalchemy import ColumnElement, Connection, case, func, select, update

from etlmanage.db.id_lists import among
from etlmanage.db.types import now
from etlmanage.ledger import increments, jobs
from etlmanage.ledger.schema.tables import increment, source
from etlmanage.model.batches import batches
from etlmanage.model.evidence import HAS_TAKEN_FOREIGN_ROWS, Evidence
from etlmanage.model.records import Cause, IncrementRecord, IncrementStatus, SourceKind
from etlmanage.model.rows_taken import RowsTaken, RowsTakenById

c = increment.c
_HAS_TAKEN = c.evidence.contains('"taken"')
_HAS_TAKEN_FROM_OTHER_JOBS = c.evidence.contains(f'"{HAS_TAKEN_FOREIGN_ROWS}"')
_HAS_YIELDED = c.evidence.contains('"yielded_to"')


def mark_stale(connection: Connection, cause: Cause, *conditions: ColumnElement[bool]) -> None:
    """Mark increments as stale: also running ones, which may have read the rows as they were."""
    # Lost rows replace any other cause.
    stale = cause.value if cause is Cause.LOST_ROWS else func.coalesce(c.stale, cause.value)
    values = {"stale": stale, "open_since": func.coalesce(c.open_since, now())}
    is_not_skipped = c.status != IncrementStatus.SKIPPED.value
    connection.execute(update(increment).where(*conditions, is_not_skipped).values(values))


def _read_evidence(
    connection: Connection, *conditions: ColumnElement[bool]
) -> Iterator[tuple[int, Evidence]]:
    """The id and evidence of each such increment. Read by the batch, and unpacked one by one."""
    ids = connection.scalars(select(c.id).where(*conditions)).all()
    for batch in batches(ids):
        rows = connection.execute(select(c.id, c.evidence).where(c.id.in_(batch))).all()
        for id, text in rows:
            yield id, Evidence.from_json(json.loads(text or "{}"))


# Counting the rows that each loser has lost.


def note_taken(connection: Connection, before: Evidence, evidence: Evidence) -> Collection[int]:
    """Count what a taker has taken since `before`, and mark the losers' consumers as stale.

    Returns the ids of the losers.
    """
    newly_taken = evidence.taken.since(before.taken)
    _add_losses(connection, newly_taken)
    for loser_ids in batches(newly_taken):
        mark_stale(connection, Cause.LOST_ROWS, c.upstream_id.in_(loser_ids))
    return newly_taken


def _add_losses(
    connection: Connection, taken: RowsTakenById, *conditions: ColumnElement[bool]
) -> None:
    for entries in batches(taken.entries(), 5000):
        # Losers that have lost the same share a statement.
        ids_by_loss: dict[RowsTaken, list[int]] = defaultdict(list)
        for id, loss in entries:
            ids_by_loss[loss].append(id)
        for loss, ids in ids_by_loss.items():
            _add_loss(connection, ids, loss, *conditions)


def _add_loss(
    connection: Connection, ids: list[int], loss: RowsTaken, *conditions: ColumnElement[bool]
) -> None:
    """Add to the losses of one generation. Those of a newer one replace those of an older."""
    is_same_generation = c.lost_generation == loss.generation
    is_newer_generation = c.lost_generation < loss.generation

    def total(column: ColumnElement[int], rows: int) -> ColumnElement[int]:
        return case((is_same_generation, column + rows), (is_newer_generation, rows), else_=column)

    newest_generation = case((is_newer_generation, loss.generation), else_=c.lost_generation)
    # In this order, because MariaDB lets each assignment see those before it.
    statement = update(increment).ordered_values(
        (c.rows_lost, total(c.rows_lost, loss.rows)),
        (c.rows_moved, total(c.rows_moved, loss.moved)),
        (c.lost_generation, newest_generation),
        (c.lost_at, now()),
    )
    for batch in batches(ids):
        connection.execute(statement.where(c.id.in_(batch), *conditions))


# After a reconcile.


def count_anew(
    connection: Connection, family_id: int, receipts: Iterable[Evidence], others: Collection[int]
) -> None:
    """Count from scratch the losses of a job, and of those `others` that it has taken from.

    What the job took is in its receipts, and what anyone else took is in the ledger.
    """
    family_ids = {family_id, *others}
    is_counted = among(c.family_id, family_ids)
    has_losses = update(increment).where(is_counted, c.lost_generation > 0)
    connection.execute(has_losses.values(rows_lost=0, rows_moved=0, lost_generation=0))

    # The sum keeps the planner to the primary key.
    is_counted_loser = among(c.family_id + 0, family_ids)
    for evidence in receipts:
        _add_losses(connection, evidence.taken, is_counted_loser)
    may_have_taken = _HAS_TAKEN_FROM_OTHER_JOBS | (is_counted & _HAS_TAKEN)
    for _, evidence in _read_evidence(connection, c.family_id != family_id, may_have_taken):
        _add_losses(connection, evidence.taken, is_counted_loser)


def others_taken_from(
    connection: Connection, family_id: int, receipts: Iterable[Evidence]
) -> set[int]:
    """The other jobs and work items that a job has taken rows from, by ledger or receipts."""
    in_ledger = _read_evidence(connection, c.family_id == family_id, _HAS_TAKEN_FROM_OTHER_JOBS)
    takers = chain(receipts, (evidence for _, evidence in in_ledger))
    family_ids: set[int] = set()
    for loser_ids in batches(_losers_in_other_jobs(takers)):
        query = select(c.family_id).distinct().where(c.id.in_(loser_ids))
        family_ids.update(connection.scalars(query))
    return family_ids - {family_id}


def _losers_in_other_jobs(takers: Iterable[Evidence]) -> Iterator[int]:
    for evidence in takers:
        for id, loss in evidence.taken.entries():
            if loss.is_foreign:
                yield id


def mark_consumers_of_losers(connection: Connection, ids: Iterable[int]) -> None:
    """Mark as stale the consumers of losers, where a reconcile has added either of the two.

    No receipt says whether a consumer has followed a loss. `ids` are the added increments.
    """
    upstream = increment.alias()
    input_has_lost_rows = (upstream.c.id == c.upstream_id, upstream.c.lost_at.is_not(None))
    for added_ids in batches(ids):
        for column in (c.id, c.upstream_id):
            query = select(c.id).where(column.in_(added_ids), *input_has_lost_rows)
            for consumer_ids in batches(connection.scalars(query).all()):
                mark_stale(connection, Cause.LOST_ROWS, c.id.in_(consumer_ids))


# An increment covers those whose input may hold a key that it has overwritten, at any depth. Once
# it deletes such a row, theirs must come back.


def covered_by(
    connection: Connection, record: IncrementRecord, taken: RowsTakenById
) -> list[IncrementRecord]:
    """The files that this increment covers. Only a file can be known to be gone for good."""
    ids = _covered_ids(connection, record, taken, c.file_path.is_not(None))
    return increments.listed(connection, ids)


def uncover(connection: Connection, record: IncrementRecord, evidence: Evidence) -> None:
    """If this increment has dropped rows, mark those that it covers as stale."""
    if evidence.dropped:
        for ids in batches(_covered_ids(connection, record, evidence.taken)):
            mark_stale(connection, Cause.UNCOVERED, c.id.in_(ids))


def _covered_ids(
    connection: Connection,
    record: IncrementRecord,
    taken: RowsTakenById,
    *conditions: ColumnElement[bool],
) -> Iterator[int]:
    """The increments that this one covers, and that a job of its name can replay."""
    job_ids = [job.id for job in jobs.named(connection, record.job)]  # one for each work item
    is_replayable = (
        among(c.job_id + 0, job_ids),  # the sum keeps the planner to the primary key
        c.status != IncrementStatus.SKIPPED.value,
        source.c.kind != SourceKind.CURSOR.value,
    )
    replayable = select(c.id).join_from(increment, source).where(*is_replayable, *conditions)
    covered = _overwritten_ids(connection, record, taken) - {record.id}
    for batch in batches(sorted(covered)):
        yield from connection.scalars(replayable.where(c.id.in_(batch))).all()


def _overwritten_ids(
    connection: Connection, record: IncrementRecord, taken: RowsTakenById
) -> set[int]:
    """The increments that have lost or yielded keys to this one, or to one of those, and so on."""
    yielded_to = _ids_that_yielded_by_holder(connection, record.job_id)
    overwritten: set[int] = set()
    visited = {record.id}
    level: Iterable[tuple[int, RowsTakenById]] = [(record.id, taken)]
    while True:
        next_ids: set[int] = set()
        for losers in batches(_losers_to(level, yielded_to)):
            generations = _generations(connection, {id for id, _ in losers})
            for id, lost_generation in losers:
                # One that was loaded again since has shown, by yielding or not, if it has the key.
                if lost_generation is None or lost_generation == generations.get(id):
                    overwritten.add(id)
            next_ids.update(generations.keys() - visited)
        if not next_ids:
            return overwritten
        visited |= next_ids
        level = _read_rows_taken(connection, next_ids)


def _ids_that_yielded_by_holder(connection: Connection, job_id: int) -> dict[int, list[int]]:
    """For each increment of the job, those that have left a key to it and not taken that over."""
    yielded_to = defaultdict(list)
    for id, evidence in _read_evidence(connection, c.job_id == job_id, _HAS_YIELDED):
        for holder_id in evidence.yielded_to:
            yielded_to[holder_id].append(id)
    return yielded_to


def _losers_to(
    takers: Iterable[tuple[int, RowsTakenById]], yielded_to: Mapping[int, list[int]]
) -> Iterator[tuple[int, int | None]]:
    """The increments whose input may hold keys that these takers have.

    Each comes with the generation that lost the keys, or with None if it yielded them.
    """
    for taker_id, taken in takers:
        for id in yielded_to.get(taker_id, ()):
            yield id, None
        for id, loss in taken.entries():
            if loss.is_shared:
                yield id, loss.generation


def _generations(connection: Connection, ids: set[int]) -> dict[int, int]:
    """The generation of each one's latest load. A first load that is unfinished counts as 1."""
    query = select(c.id, c.generation).where(c.id.in_(ids))
    return {id: max(generation, 1) for id, generation in connection.execute(query)}


def _read_rows_taken(
    connection: Connection, ids: Iterable[int]
) -> Iterator[tuple[int, RowsTakenById]]:
    for batch in batches(ids):
        for id, evidence in _read_evidence(connection, c.id.in_(batch)):
            yield id, evidence.taken
