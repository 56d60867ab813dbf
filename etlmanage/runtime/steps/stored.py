"""What steps keep beside their instances: their own increments, partitions and skipped items."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from sqlalchemy import Connection, delete, insert, select

from etlmanage.ledger import increments
from etlmanage.ledger.schema.tables import job, partition, skipped_item
from etlmanage.model.batches import batches
from etlmanage.model.encoding import digest
from etlmanage.model.records import IncrementRecord


def own_increments(
    connection: Connection, scope_id: int, names: Iterable[str], work_item: str | None
) -> dict[str, IncrementRecord]:
    """By name, the newest increment that each of these steps itself is, within a run."""
    in_run = increments.c.scope_id == scope_id
    return {
        one.job: one
        for keys in batches(digest(name, work_item) for name in names)
        for one in increments.where(connection, in_run, job.c.key_hash.in_(keys))
    }


def partitions(connection: Connection, scope_id: int, name: str) -> list[str]:
    """The encoded keys that are stored for this run, in order."""
    p = partition.c
    stored = select(p.item_json).where(p.scope_id == scope_id, p.name == name).order_by(p.place)
    return list(connection.scalars(stored))


def partitioned(connection: Connection, scope_id: int) -> list[str]:
    """The names of this run's steps that have partitions."""
    p = partition.c
    return list(connection.scalars(select(p.name).where(p.scope_id == scope_id, p.place == 0)))


def keep_partitions(connection: Connection, scope_id: int, name: str, keys: Sequence[str]) -> None:
    p = partition.c
    connection.execute(delete(partition).where(p.scope_id == scope_id, p.name == name))
    if keys:
        rows = [{"place": place, "item_json": key} for place, key in enumerate(keys)]
        connection.execute(insert(partition).values(scope_id=scope_id, name=name), rows)


def keep_skipped(
    connection: Connection,
    increment_id: int,
    instance_id: int,
    since: int,
    items: Sequence[tuple[int, str, str]],
) -> None:
    """Store (place, item, error) for each, over what an uncommitted try kept from `since` on."""
    s = skipped_item.c
    connection.execute(delete(skipped_item).where(s.increment_id == increment_id, s.place >= since))
    if items:
        rows = [{"place": place, "item": item, "error": error} for place, item, error in items]
        mine = insert(skipped_item).values(increment_id=increment_id, instance_id=instance_id)
        connection.execute(mine, rows)
