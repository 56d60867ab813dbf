"""The work of one attempt in a Delta table. Its rows wait in a spool for the commit."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from etlmanage.errors import DatabaseError, LedgerMismatch, ReplayRefused, UsageError
from etlmanage.model.records import Receipt
from etlmanage.targets.base import (
    Assignment,
    MayAdd,
    MayTake,
    RowCounts,
    TableName,
    Write,
    Written,
    taken_over,
)
from etlmanage.targets.delta import keys
from etlmanage.targets.delta.access import Access
from etlmanage.targets.delta.spool import Spool
from etlmanage.values.rows.feeds import Feed


class DeltaWrite(Write):
    def __init__(
        self,
        assignment: Assignment,
        access: Access,
        table: str,
        mended: int | None,
        *,
        is_transient: bool,
    ) -> None:
        super().__init__(assignment)
        self._access, self._table, self._id = access, table, assignment.record.id
        self._mended, self._is_transient = mended, is_transient
        self._spool = Spool()
        self._clears, self._puts, self._is_in_doubt = False, 0, False
        self._remembered_key: Sequence[str] = ()

    def connection(self) -> Any:
        raise UsageError(
            "A Delta target has no connection. Use write() for output, and read its tables with "
            "deltalake, Polars or DuckDB."
        )

    def put(self, table: TableName, feed: Feed, declared: Any, may_take: MayTake) -> Written:
        self.was_used = True
        columns, before = self._access.lake().columns(self._table), self._spool.rows
        with self.undoable():
            for batch in columns.fitted(feed, self._id, declared):
                self._spool.add(batch)
            columns.schema_for(self._spool.schemas())  # so that this call raises, not the commit
        rows = self._spool.rows - before
        self._puts += bool(rows)
        return Written(rows=rows, added=rows)

    def add_lacking(
        self, table: TableName, feed: Feed, declared: Any, key: Sequence[str], may_add: MayAdd
    ) -> Written:
        self.was_used = True
        lake, before = self._access.lake(), self._spool.rows
        columns = lake.columns(self._table)
        with Spool() as staged, self.undoable():
            for batch in columns.fitted(feed, self._id, declared):
                staged.add(batch)
            if not staged.rows:
                return Written(rows=0)
            given = keys.keys_in(staged, columns, key)
            if keys.has_null(given):
                raise ReplayRefused("a row has NULL in the source's primary key")
            if not keys.can_compare(given):
                raise ReplayRefused("rows cannot be looked up by a key of a nested type")
            found = lake.look_up(self._table, self._id, given)
            if keys.has_null(found.own):
                raise ReplayRefused(f"some of its rows in {table} lack the source's primary key")
            may_add(found.holders)
            is_new, start = keys.lacking(given, found.own), 0
            for rows in staged:
                if len(new := rows.filter(is_new.slice(start, len(rows)))):
                    self._spool.add(new)
                start += len(rows)
        if added := self._spool.rows - before:
            self._puts += 1
        return Written(rows=len(given), added=added)

    def commit(self, receipt: Receipt) -> None:
        if self._is_in_doubt:
            raise DatabaseError(
                f"An earlier commit of increment {self._id} failed and may yet arrive, so nothing "
                "more was committed. Let that error leave the block, and run again."
            )
        state: Any = {"is_transient": self._is_transient, "mended": self._mended}
        try:
            is_ours = self._access.lake().commit(
                self._table, receipt, self._spool, clears=self._clears, **state
            )
        except BaseException as error:
            self._is_in_doubt = not isinstance(error, (UsageError, LedgerMismatch))
            raise
        if not is_ours:
            raise taken_over(self.assignment.record)
        self.roll_back()  # which only empties the spool

    def clear(self, *, required: bool, in_place: bool = False) -> RowCounts:
        rows = self._committed() if not self._clears else 0
        found = {self._table: rows + self._spool.rows}
        self._spool.cut(0)
        self._clears, self.was_used = self._clears or rows > 0, True
        return found

    def remember_keys(self, tables: Collection[TableName], key: Sequence[str]) -> None:
        """The table has the old rows until the commit, so they are read only when needed."""
        self._remembered_key = key if tables else ()

    def count_forgotten(self) -> RowCounts:
        if not self._remembered_key or not self._clears:
            return {}
        lake = self._access.lake()
        now = keys.keys_in(self._spool, lake.columns(self._table), self._remembered_key)
        if not keys.can_compare(now):
            return {}
        before = lake.look_up(self._table, self._id, now.schema.empty_table()).own
        return {self._table: keys.lacking(before.drop_null(), now).true_count}

    def count_rows(self) -> RowCounts:
        return {self._table: self._spool.rows + (0 if self._clears else self._committed())}

    def roll_back(self) -> None:
        self._spool.cut(0)
        self._clears = False

    def close(self) -> None:
        self.roll_back()

    def is_dirty(self) -> bool:
        return self._clears or self.has_output()

    def has_output(self) -> bool:
        return self._spool.rows > 0

    def mark(self) -> object:
        return self._puts

    def wrote_since(self, mark: object) -> bool:
        return mark != self._puts

    @contextmanager
    def undoable(self) -> Iterator[None]:
        length = len(self._spool)
        try:
            yield
        except BaseException:
            self._spool.cut(length)
            raise

    def _committed(self) -> int:
        found = self._access.lake().rows_by_increment(self._table, self._id, self._id)
        return found.get(self._id, 0)
