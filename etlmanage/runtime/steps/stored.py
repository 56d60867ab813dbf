"""What steps keep beside their instances: their own increments, partitions and skipped items."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from sqlalchemy import Connection, delete, insert, select

from etlmanage.ledger import increments
from etlmanage.ledger.schema.tables import job, partition, skipped_item
from etlmanage.model.batches import batches
from etlmanage.model.encoding import digest
from etlmanage.model.frozen import frozen
from etlmanage.model.records import IncrementRecord


@frozen
class SkippedItem:
    """An item that a chunked step has left out, fit to store."""

    place: int
    """Its index in the step's whole input."""
    item: str
    error: str


def own_increments(
    connection: Connection, scope_id: int, names: Iterable[str], work_item: str | None
) -> dict[str, IncrementRecord]:
    """By name, the newest increment that each of these steps itself is, within a run."""
    in_run = increments.c.scope_id == scope_id
    by_name = {}
    for key_hashes in batches(digest(name, work_item) for name in names):
        for record in increments.where(connection, in_run, job.c.key_hash.in_(key_hashes)):
            by_name[record.job] = record
    return by_name


def partition_keys(connection: Connection, scope_id: int, name: str) -> list[str]:
    """The encoded keys that are stored for this run, in order."""
    query = (
        select(partition.c.item_json)
        .where(partition.c.scope_id == scope_id, partition.c.name == name)
        .order_by(partition.c.place)
    )
    return list(connection.scalars(query))


def partitioned_steps(connection: Connection, scope_id: int) -> list[str]:
    """The names of this run's steps that have partitions."""
    query = select(partition.c.name).where(partition.c.scope_id == scope_id, partition.c.place == 0)
    return list(connection.scalars(query))


def keep_partitions(connection: Connection, scope_id: int, name: str, keys: Sequence[str]) -> None:
    """Store a step's encoded keys, in place of those that it had in this run."""
    connection.execute(
        delete(partition).where(partition.c.scope_id == scope_id, partition.c.name == name)
    )
    if keys:
        rows = [{"place": place, "item_json": key} for place, key in enumerate(keys)]
        connection.execute(insert(partition).values(scope_id=scope_id, name=name), rows)


def keep_skipped(
    connection: Connection,
    increment_id: int,
    instance_id: int,
    first_place: int,
    items: Sequence[SkippedItem],
) -> None:
    """Store skipped items, in place of what an uncommitted try has kept from `first_place` on."""
    connection.execute(
        delete(skipped_item).where(
            skipped_item.c.increment_id == increment_id, skipped_item.c.place >= first_place
        )
    )
    if items:
        rows = [{"place": item.place, "item": item.item, "error": item.error} for item in items]
        statement = insert(skipped_item).values(increment_id=increment_id, instance_id=instance_id)
        connection.execute(statement, rows)
