"""Mending: adding the rows that a plain copy's window has gained, and deleting none."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import Any

from sqlalchemy import Connection

from etlmanage.errors import ReplayRefused
from etlmanage.ledger import increments, sources
from etlmanage.model.evidence import Evidence
from etlmanage.model.places import Place
from etlmanage.model.records import IncrementRecord
from etlmanage.targets.base_write import MayTake, RowCounts, Write, Written
from etlmanage.targets.table_names import TableName
from etlmanage.values.rows.feeds import Feed
from etlmanage.writing.plain_copies import Copies

_NOT_PLAIN = "the script no longer makes the plain copy that it made of this window"


class KeysHeld(ReplayRefused):
    """A mending would double some rows. `holders` are the job's increments that have those."""

    def __init__(self, message: str, holders: Collection[int] = ()) -> None:
        super().__init__(message)
        self.holders = sorted(holders)


class Mending:
    """Stands between `write()` and the target in an attempt that mends.

    A refusal does not disturb the script: it waits for the block's end.
    `last` is the evidence of the load that is mended.
    """

    def __init__(self, write: Write, copies: Copies, last: Evidence) -> None:
        self._write = write
        self._copies = copies
        self._last = last
        self._record = write.assignment.record
        self._refusal: ReplayRefused | None = None
        self._rows_in_source: dict[str, int] = {}
        """By table, how many of the increment's rows the source still has."""

    @property
    def has_written(self) -> bool:
        return bool(self._rows_in_source)

    def put(self, table: TableName, feed: Feed, declared: Any, may_take: MayTake) -> Written:
        """Add the rows that the table lacks. After a refusal, nothing more is written."""
        name = str(table).lower()
        key = self._last.key
        is_as_before = name in self._last.copied and set(feed.unique_by) == set(key)
        if not self._copies.may_be_plain or not is_as_before:
            self._refusal = self._refusal or ReplayRefused(_NOT_PLAIN)
        if self._refusal:
            return Written(rows=0)
        try:
            if table in self._write.assignment.keys:
                written = self._write.put(table, feed, declared, may_take)
            else:
                may_add = partial(self._require_no_double, table)
                written = self._write.add_lacking(table, feed, declared, key, may_add)
        except ReplayRefused as refusal:
            self._refusal = refusal
            return Written(rows=0)
        self._rows_in_source[name] = written.rows
        return written

    def require_done(self) -> None:
        """Raise ReplayRefused unless the block has mended all that it had copied, and no more."""
        if self._refusal:
            raise self._refusal
        if self._copies.tables != self._last.copied:
            raise ReplayRefused(_NOT_PLAIN)

    def count_kept(self, rows: RowCounts) -> int:
        """Of the rows that the increment has now, how many the source has not."""
        in_target = {table.lower(): number for table, number in rows.items()}
        kept_by_table = [
            in_target.get(table, 0) - in_source for table, in_source in self._rows_in_source.items()
        ]
        return max(0, *kept_by_table)

    def _require_no_double(self, table: TableName, holder_ids: set[int | None]) -> None:
        """Raise KeysHeld if the rows of these increments, which have some keys, are the same rows.

        None stands for rows without an increment's id.
        """
        other_ids = {id for id in holder_ids if id is not None and id != self._record.id}
        holders, unrelated_ids = self._write.assignment.ledger.read(self._read_holders, other_ids)
        if None in holder_ids or len(holders) < len(other_ids):
            raise KeysHeld(f"{table} has some of its keys in rows of no known increment")
        related = [holder for holder in holders if holder.id not in unrelated_ids]
        if related:
            raise KeysHeld(
                f"{table} has some of its keys under {related[0].label}, so those rows have moved, "
                "and would be there twice",
                holders=[holder.id for holder in related if holder.job_id == self._record.job_id],
            )

    def _read_holders(
        self, connection: Connection, ids: set[int]
    ) -> tuple[list[IncrementRecord], set[int]]:
        """The records with these ids, and the ids of another job's copies of another table."""
        holders = increments.listed(connection, ids)
        own_record = increments.listed(connection, [self._record.id])[0]
        own_table = _source_table(connection, own_record)
        unrelated_ids = set()
        for holder in holders:
            is_foreign = holder.family_id != self._record.family_id
            if is_foreign and _source_table(connection, holder) != own_table:
                unrelated_ids.add(holder.id)
        return holders, unrelated_ids


def _source_table(connection: Connection, record: IncrementRecord) -> tuple[str | None, str]:
    """Which table the increment has read: its database's description, and its name."""
    place = record.progress.evidence.place
    database = Place(*place).description if place else None
    column = sources.get(connection, record.source_id).tracked_by if record.source_id else None
    table, _, _ = str(column).rpartition(".")
    return database, table
