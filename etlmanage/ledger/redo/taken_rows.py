"""What follows when one increment takes rows from another: who must do its work again.

Such an increment is marked `stale` by whoever causes it, and its own job's next run queues it.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain

from sqlalchemy import ColumnElement, Connection, case, func, select, update

from etlmanage.db.types import now
from etlmanage.ledger import increments, jobs
from etlmanage.ledger.increments import c
from etlmanage.ledger.rows import among
from etlmanage.ledger.schema.tables import increment, source
from etlmanage.model.batches import batches
from etlmanage.model.evidence import HAS_FOREIGN_TAKINGS, Evidence
from etlmanage.model.records import Cause, IncrementRecord, IncrementStatus, SourceKind
from etlmanage.model.rows_taken import RowsTaken, RowsTakenById

_HAS_FOREIGN = c.evidence.contains(f'"{HAS_FOREIGN_TAKINGS}"')


def note_taken(connection: Connection, before: Evidence, evidence: Evidence) -> Collection[int]:
    """Note what is new in a taker's receipt. Returns the increments that have lost rows."""
    new = evidence.taken.since(before.taken)
    _add_losses(connection, new)
    for ids in batches(new):
        mark_stale(connection, Cause.LOST_ROWS, c.upstream_id.in_(ids))
    return new


def _add_losses(connection: Connection, taken: RowsTakenById, *which: ColumnElement[bool]) -> None:
    for some in batches(taken.entries(), 5000):
        alike: dict[RowsTaken, list[int]] = defaultdict(list)
        for id, taking in some:
            alike[taking].append(id)
        for taking, ids in alike.items():
            _add_loss(connection, ids, taking, *which)


def _add_loss(
    connection: Connection, ids: list[int], taking: RowsTaken, *which: ColumnElement[bool]
) -> None:
    def total(column: ColumnElement[int], more: int) -> ColumnElement[int]:
        same, older = (
            (c.lost_generation == taking.generation),
            c.lost_generation < taking.generation,
        )
        return case((same, column + more), (older, more), else_=column)

    # In this order, because MariaDB lets each assignment see those before it.
    newest = case(
        (c.lost_generation < taking.generation, taking.generation), else_=c.lost_generation
    )
    change = update(increment).ordered_values(
        (c.rows_lost, total(c.rows_lost, taking.rows)),
        (c.rows_moved, total(c.rows_moved, taking.moved)),
        (c.lost_generation, newest),
        (c.lost_at, now()),
    )
    for some in batches(ids):
        connection.execute(change.where(c.id.in_(some), *which))


def count_anew(
    connection: Connection, family_id: int, receipts: Iterable[Evidence], others: Collection[int]
) -> None:
    """After a reconcile, count the losses of a job and of those `others` that it has taken from.

    What the job took is in its receipts, and what anyone else took is in the ledger.
    """
    is_counted = among(c.family_id, {family_id, *others})
    none = {"rows_lost": 0, "rows_moved": 0, "lost_generation": 0}
    connection.execute(update(increment).where(is_counted, c.lost_generation > 0).values(none))
    may_have_taken = _HAS_FOREIGN | (is_counted & c.evidence.contains('"taken"'))
    in_ledger = _evidence(connection, c.family_id != family_id, may_have_taken)
    # The sum keeps the planner to the primary key.
    is_loser = among(c.family_id + 0, {family_id, *others})
    for evidence in chain(receipts, (evidence for _, evidence in in_ledger)):
        _add_losses(connection, evidence.taken, is_loser)


def others_taken_from(
    connection: Connection, family_id: int, receipts: Iterable[Evidence]
) -> set[int]:
    """The other jobs and work items that a job has taken rows from, by ledger or receipts."""
    in_ledger = _evidence(connection, c.family_id == family_id, _HAS_FOREIGN)
    takers = chain(receipts, (evidence for _, evidence in in_ledger))
    losers = (id for evidence in takers for id, t in evidence.taken.entries() if t.is_foreign)
    families = select(c.family_id).distinct()
    each = (connection.scalars(families.where(c.id.in_(some))) for some in batches(losers))
    return {id for found in each for id in found} - {family_id}


def _evidence(
    connection: Connection, *conditions: ColumnElement[bool]
) -> Iterator[tuple[int, Evidence]]:
    """Of these increments, by id. A batch is read at a time, and unpacked one by one."""
    for some in batches(connection.scalars(select(c.id).where(*conditions)).all()):
        for id, text in connection.execute(select(c.id, c.evidence).where(c.id.in_(some))).all():
            yield id, Evidence.from_json(json.loads(text or "{}"))


def mark_stale(connection: Connection, cause: Cause, *which: ColumnElement[bool]) -> None:
    """Also one that is running, which may have read the rows as they were."""
    stale = cause.value if cause is Cause.LOST_ROWS else func.coalesce(c.stale, cause.value)
    values = {"stale": stale, "open_since": func.coalesce(c.open_since, now())}
    loaded = c.status != IncrementStatus.SKIPPED.value
    connection.execute(update(increment).where(*which, loaded).values(values))


def mark_takers_of_losers(connection: Connection, ids: Iterable[int]) -> None:
    """For increments that a reconcile has added: no receipt says whether consumers have followed.

    Either may be the one that was added.
    """
    for some in batches(ids):
        theirs = increment.alias()
        changed = (theirs.c.id == c.upstream_id, theirs.c.lost_at.is_not(None))
        for added in (c.id, c.upstream_id):
            found = connection.scalars(select(c.id).where(added.in_(some), *changed)).all()
            for stale in batches(found):
                mark_stale(connection, Cause.LOST_ROWS, c.id.in_(stale))


def covered_by(
    connection: Connection, record: IncrementRecord, taken: RowsTakenById
) -> list[IncrementRecord]:
    """The files among `_covered`. Only a file can be gone for good, and be known to be."""
    return increments.listed(
        connection, _covered(connection, record, taken, c.file_path.is_not(None))
    )


def uncover(connection: Connection, record: IncrementRecord, evidence: Evidence) -> None:
    if evidence.dropped:
        for ids in batches(_covered(connection, record, evidence.taken)):
            mark_stale(connection, Cause.UNCOVERED, c.id.in_(ids))


def _covered(
    connection: Connection,
    record: IncrementRecord,
    taken: RowsTakenById,
    *which: ColumnElement[bool],
) -> Iterator[int]:
    """The increments whose input may hold a key that this one has overwritten, at any depth.

    Once it deletes such a row, theirs must come back.
    """
    work_items = [job.id for job in jobs.named(connection, record.job)]
    is_replayable = (
        among(c.job_id + 0, work_items),
        c.status != IncrementStatus.SKIPPED.value,
        source.c.kind != SourceKind.CURSOR.value,
    )
    replayable = select(c.id).join_from(increment, source).where(*is_replayable, *which)
    for some in batches(sorted(_overwritten(connection, record, taken) - {record.id})):
        yield from connection.scalars(replayable.where(c.id.in_(some))).all()


def _overwritten(connection: Connection, record: IncrementRecord, taken: RowsTakenById) -> set[int]:
    yielders = defaultdict(list)
    may_have_yielded = (c.job_id == record.job_id, c.evidence.contains('"yielded_to"'))
    for id, evidence in _evidence(connection, *may_have_yielded):
        for holder in evidence.yielded_to:
            yielders[holder].append(id)
    found, seen = set[int](), {record.id}
    wave: Iterable[tuple[int, RowsTakenById]] = [(record.id, taken)]
    while True:
        below: set[int] = set()
        for some in batches(_steps_down(wave, yielders)):
            query = select(c.id, c.generation).where(c.id.in_({id for id, _ in some}))
            now_at = {id: max(generation, 1) for id, generation in connection.execute(query)}
            # One that was loaded again since has shown, by yielding or not, whether it has the key.
            found.update(id for id, generation in some if generation in (None, now_at.get(id)))
            below.update(id for id in now_at if id not in seen)
        if not below:
            return found
        seen |= below
        wave = _takings(connection, below)


def _steps_down(
    takers: Iterable[tuple[int, RowsTakenById]], yielders: Mapping[int, list[int]]
) -> Iterator[tuple[int, int | None]]:
    """Who may have the keys of these: with the generation that lost them, or None if it yielded."""
    for taker, taken in takers:
        yield from ((id, None) for id in yielders.get(taker, ()))
        yield from ((id, taking.generation) for id, taking in taken.entries() if taking.is_shared)


def _takings(connection: Connection, ids: Iterable[int]) -> Iterator[tuple[int, RowsTakenById]]:
    for some in batches(ids):
        yield from ((id, evidence.taken) for id, evidence in _evidence(connection, c.id.in_(some)))
