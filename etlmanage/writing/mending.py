"""Mending: adding the rows that a plain copy's window has gained, and deleting none."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import Any

from sqlalchemy import Connection

from etlmanage.errors import ReplayRefused
from etlmanage.ledger import increments, sources
from etlmanage.model.evidence import Evidence
from etlmanage.model.records import IncrementRecord
from etlmanage.targets.base import MayTake, RowCounts, TableName, Write, Written
from etlmanage.values.rows.feeds import Feed
from etlmanage.writing.plain_copies import Copies

_NOT_PLAIN = "the script no longer makes the plain copy that it made of this window"


class KeysHeld(ReplayRefused):
    """Adding the rows would double some. `holders` are the job's increments that have those."""

    def __init__(self, message: str, holders: Collection[int] = ()) -> None:
        super().__init__(message)
        self.holders = sorted(holders)


class Mending:
    """One attempt's. The script is not disturbed by a refusal, which waits for the block's end."""

    def __init__(self, write: Write, copies: Copies, last: Evidence) -> None:
        self._write, self._copies, self._last = write, copies, last
        self._record = write.assignment.record
        self._refusal: ReplayRefused | None = None
        self._in_source: dict[str, int] = {}
        """By table, how many of the increment's rows the source still has."""

    @property
    def has_written(self) -> bool:
        return bool(self._in_source)

    def put(self, table: TableName, feed: Feed, declared: Any, may_take: MayTake) -> Written:
        """Once it is clear that the attempt will be rolled back, nothing more is written."""
        name, key = str(table).lower(), self._last.key
        is_as_before = name in self._last.copied and set(feed.unique_by) == set(key)
        if not self._copies.may_be_plain or not is_as_before:
            self._refusal = self._refusal or ReplayRefused(_NOT_PLAIN)
        if self._refusal:
            return Written(rows=0)
        try:
            if table in self._write.assignment.keys:
                done = self._write.put(table, feed, declared, may_take)
            else:
                may_add = partial(self._require_no_double, table)
                done = self._write.add_lacking(table, feed, declared, key, may_add)
        except ReplayRefused as refusal:
            self._refusal = refusal
            return Written(rows=0)
        self._in_source[name] = done.rows
        return done

    def require_done(self) -> None:
        """Raises ReplayRefused unless the block has mended all that it had copied, and no more."""
        if self._refusal:
            raise self._refusal
        if self._copies.tables != self._last.copied:
            raise ReplayRefused(_NOT_PLAIN)

    def count_kept(self, rows: RowCounts) -> int:
        """Of the rows that the increment has now, how many the source has not."""
        now = {table.lower(): number for table, number in rows.items()}
        return max(0, *(now.get(table, 0) - n for table, n in self._in_source.items()))

    def _require_no_double(self, table: TableName, holders: set[int | None]) -> None:
        others = {id for id in holders if id is not None and id != self._record.id}
        known, apart = self._write.assignment.ledger.read(self._sort_holders, others)
        if None in holders or len(known) < len(others):
            raise KeysHeld(f"{table} has some of its keys in rows of no known increment")
        if same := [holder for holder in known if holder.id not in apart]:
            raise KeysHeld(
                f"{table} has some of its keys under {same[0].label}, so those rows have moved, "
                "and would be there twice",
                [holder.id for holder in same if holder.job_id == self._record.job_id],
            )

    def _sort_holders(
        self, connection: Connection, ids: set[int]
    ) -> tuple[list[IncrementRecord], set[int]]:
        """Their records, and which of them are another job's copies of another table."""

        def table_of(record: IncrementRecord) -> tuple[object, object]:
            place = record.progress.evidence.place
            column = record.source_id and sources.get(connection, record.source_id).tracked_by
            return place and place[1], str(column).rpartition(".")[0]

        known = increments.listed(connection, ids)
        own = table_of(increments.listed(connection, [self._record.id])[0])
        strangers = (holder for holder in known if holder.family_id != self._record.family_id)
        return known, {holder.id for holder in strangers if table_of(holder) != own}
