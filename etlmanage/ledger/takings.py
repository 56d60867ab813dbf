"""What follows when one increment takes rows from another: who must do its work again.

Such an increment is marked `stale` by whoever causes it, and its own job's next run queues it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from sqlalchemy import ColumnElement, Connection, case, func, select, update

from etlmanage.db.types import now
from etlmanage.evidence import Evidence, Taking
from etlmanage.ledger import increments
from etlmanage.ledger.increments import c
from etlmanage.ledger.rows import batches
from etlmanage.ledger.tables import increment, source
from etlmanage.records import Cause, IncrementRecord, IncrementStatus, SourceKind


def hear(connection: Connection, before: Evidence, evidence: Evidence) -> list[int]:
    """Note what is new in a taker's receipt. Returns the increments that have lost rows."""
    losers = sorted(id for id, one in evidence.taken.items() if one != before.taken.get(id))
    alike: dict[Taking, list[int]] = defaultdict(list)
    for id in losers:
        alike[evidence.taken[id].since(before.taken.get(id))].append(id)
    for taking, ids in alike.items():
        _add_loss(connection, ids, taking)
    for ids in batches(losers):
        mark_stale(connection, Cause.LOST_ROWS, c.upstream_id.in_(ids))
    return losers


def _add_loss(connection: Connection, ids: list[int], taking: Taking) -> None:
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
        connection.execute(change.where(c.id.in_(some)))


def count_anew(connection: Connection, family_id: int, takers: Iterable[Evidence]) -> None:
    """After a reconcile, from all receipts of a job."""
    none = {"rows_lost": 0, "rows_moved": 0, "lost_generation": 0}
    lost = (c.family_id == family_id, c.lost_generation > 0)
    connection.execute(update(increment).where(*lost).values(none))
    for evidence in takers:
        for id, taking in evidence.taken.items():
            _add_loss(connection, [id], taking)


def mark_stale(connection: Connection, cause: Cause, *which: ColumnElement[bool]) -> None:
    """Also one that is running, which may have read the rows as they were."""
    stale = cause.value if cause is Cause.LOST_ROWS else func.coalesce(c.stale, cause.value)
    values = {"stale": stale, "open_since": func.coalesce(c.open_since, now())}
    loaded = c.status != IncrementStatus.SKIPPED.value
    connection.execute(update(increment).where(*which, loaded).values(values))


def mark_takers_of_losers(connection: Connection, ids: Iterable[int]) -> None:
    """For increments that a reconcile has added: no receipt says whether they have followed."""
    for some in batches(ids):
        theirs = increment.alias()
        changed = (theirs.c.id == c.upstream_id, theirs.c.lost_at.is_not(None))
        found = connection.scalars(select(c.id).where(c.id.in_(some), *changed)).all()
        mark_stale(connection, Cause.LOST_ROWS, c.id.in_(found))


def covered_by(
    connection: Connection, record: IncrementRecord, taken: Mapping[int, Taking]
) -> list[IncrementRecord]:
    """The increments whose input may hold a key that this one has overwritten, at any depth.

    Once it deletes such a row, theirs must come back.
    """
    may_have_yielded = (c.job_id == record.job_id, c.evidence.contains('"yielded_to"'))
    yielders = defaultdict(list)
    for one in increments.where(connection, *may_have_yielded):
        for id in one.progress.evidence.yielded_to:
            yielders[id].append(one.id)
    found: dict[int, IncrementRecord] = {}
    wave, seen = {record.id: taken}, {record.id}
    while wave:
        shared = [(id, one) for each in wave.values() for id, one in each.items() if one.is_shared]
        yielded = {id for holder in wave for id in yielders[holder]}
        below = list(increments.by_ids(connection, yielded.union(id for id, _ in shared)))
        # One that was loaded again since has shown, by yielding or not, whether it has the key.
        unchanged = {(id, one.generation) for id, one in shared}
        found |= {
            one.id: one
            for one in below
            if one.id in yielded or (one.id, max(one.generation, 1)) in unchanged
        }
        wave = {one.id: one.progress.evidence.taken for one in below if one.id not in seen}
        seen.update(wave)
    replayable = select(source.c.id).where(source.c.kind != SourceKind.CURSOR.value)
    ids = {one.source_id for one in found.values()}
    sources = set(connection.scalars(replayable.where(source.c.id.in_(ids))))
    return [
        one
        for one in sorted(found.values(), key=increments.age)
        if one.source_id in sources
        and one.status is not IncrementStatus.SKIPPED
        and (one.id != record.id and one.job_id == record.job_id)
    ]


def uncover(connection: Connection, record: IncrementRecord, evidence: Evidence) -> None:
    if evidence.dropped:
        covered = covered_by(connection, record, evidence.taken)
        for ids in batches(one.id for one in covered):
            mark_stale(connection, Cause.UNCOVERED, c.id.in_(ids))
