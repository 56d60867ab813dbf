"""The work of one attempt in a Delta table. Its rows wait in a spool for the commit."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from etlmanage.errors import DatabaseError, LedgerMismatch, ReplayRefused, UsageError
from etlmanage.model.records import Receipt
from etlmanage.targets.base_write import (
    Assignment,
    CopiedTable,
    MayAdd,
    MayTake,
    RowCounts,
    Write,
    Written,
    taken_over,
)
from etlmanage.targets.delta import keys
from etlmanage.targets.delta.access import Access
from etlmanage.targets.delta.spool import Spool
from etlmanage.targets.table_names import TableName
from etlmanage.values.rows.feeds import Feed
from etlmanage.values.rules import WriteRules


class DeltaWrite(Write):
    def __init__(
        self,
        assignment: Assignment,
        access: Access,
        table: str,
        *,
        repaired_version: int | None,
        is_transient: bool,
        compared: set[object],
    ) -> None:
        super().__init__(assignment)
        self._lake = access.lake()
        self._table = table
        self._id = assignment.record.id
        self._repaired_version = repaired_version
        self._is_transient = is_transient
        self._compared = compared
        """The plain copies whose types this run has compared with the table's."""
        self._spool = Spool()
        self._clears = False
        """Whether the next commit deletes the increment's committed rows."""
        self._calls_that_wrote = 0
        self._is_in_doubt = False
        """Whether a commit has failed in such a way that it may yet arrive."""
        self._remembered_key: Sequence[str] = ()
        self._copied: CopiedTable | None = None
        """The rows of the latest plain copy."""

    def connection(self) -> Any:
        raise UsageError(
            "A Delta target has no connection. Use write() for output, and read its tables with "
            "deltalake, Polars or DuckDB."
        )

    def prepare_copy(self, table: TableName, copied: CopiedTable, rules: WriteRules) -> WriteRules:
        self._copied = copied
        record = self.assignment.record
        once_in_run = (record.instance_id, record.source_id, *copied.columns)
        if once_in_run not in self._compared:
            columns = self._lake.columns(self._table)
            if columns.may_add and any(map(columns.has, copied.columns)):
                source_types = copied.read_types()
                if columns.widened(source_types) is not None:
                    self._lake.widen(self._table, source_types)
            self._compared.add(once_in_run)
        return rules

    def put(self, table: TableName, feed: Feed, declared: Any, may_take: MayTake) -> Written:
        self.was_used = True
        columns = self._lake.columns(self._table)
        rows_before = self._spool.rows
        with self.undoable():
            for batch in columns.fitted(feed, self._id, declared):
                self._spool.add(batch)
            copied = self._copied if feed.rules.is_copy else None
            if copied and not self._spool.rows and columns.would_add_any_of(copied.columns):
                self._spool.add(columns.without_rows(copied.read_types()))
            columns.schema_for(self._spool.schemas())  # so that this call raises, not the commit
        rows = self._spool.rows - rows_before
        if rows:
            self._calls_that_wrote += 1
        return Written(rows=rows, added=rows)

    def add_lacking(
        self, table: TableName, feed: Feed, declared: Any, key: Sequence[str], may_add: MayAdd
    ) -> Written:
        self.was_used = True
        columns = self._lake.columns(self._table)
        rows_before = self._spool.rows
        with Spool() as staged, self.undoable():
            for batch in columns.fitted(feed, self._id, declared):
                staged.add(batch)
            if not staged.rows:
                return Written(rows=0)
            given_keys = keys.keys_in(staged, columns, key)
            lookup = self._look_up(table, given_keys)
            may_add(lookup.holders)
            self._spool_only(staged, keys.lacking(given_keys, lookup.own_keys))
        added = self._spool.rows - rows_before
        if added:
            self._calls_that_wrote += 1
        return Written(rows=len(given_keys), added=added)

    def _look_up(self, table: TableName, given_keys: Any) -> keys.Lookup:
        """Look the keys up in the table. Raises ReplayRefused if they cannot tell rows apart."""
        if keys.has_null(given_keys):
            raise ReplayRefused("a row has NULL in the source's primary key")
        if not keys.can_compare(given_keys):
            raise ReplayRefused("rows cannot be looked up by a key of a nested type")
        lookup = self._lake.look_up_keys(self._table, self._id, given_keys)
        if keys.has_null(lookup.own_keys):
            raise ReplayRefused(f"some of its rows in {table} lack the source's primary key")
        return lookup

    def _spool_only(self, staged: Spool, is_wanted: Any) -> None:
        """Spool those staged rows for which `is_wanted`, an array over all of them, is true."""
        start = 0
        for batch in staged:
            wanted = batch.filter(is_wanted.slice(start, len(batch)))
            if len(wanted):
                self._spool.add(wanted)
            start += len(batch)

    def commit(self, receipt: Receipt) -> None:
        if self._is_in_doubt:
            raise DatabaseError(
                f"An earlier commit of increment {self._id} failed and may yet arrive, so nothing "
                "more was committed. Let that error leave the block, and run again."
            )
        try:
            is_committed = self._lake.commit(
                self._table,
                receipt,
                self._spool,
                clears=self._clears,
                is_transient=self._is_transient,
                repaired_version=self._repaired_version,
            )
        except BaseException as error:
            self._is_in_doubt = not isinstance(error, (UsageError, LedgerMismatch))
            raise
        if not is_committed:
            raise taken_over(self.assignment.record)
        self._start_afresh()

    def clear(self, *, required: bool, in_place: bool = False) -> RowCounts:
        committed = self._committed_rows_that_stay()
        counts = {self._table: committed + self._spool.rows}
        self._spool.truncate(0)
        if committed:
            self._clears = True
        self.was_used = True
        return counts

    def remember_keys(self, tables: Collection[TableName], key: Sequence[str]) -> None:
        # The table has the old rows until the commit, so they are read only when needed.
        self._remembered_key = key if tables else ()

    def count_forgotten(self) -> RowCounts:
        if not self._remembered_key or not self._clears:
            return {}
        columns = self._lake.columns(self._table)
        new_keys = keys.keys_in(self._spool, columns, self._remembered_key)
        if not keys.can_compare(new_keys):
            return {}
        no_keys = new_keys.schema.empty_table()
        old_keys = self._lake.look_up_keys(self._table, self._id, no_keys).own_keys
        return {self._table: keys.lacking(old_keys.drop_null(), new_keys).true_count}

    def count_rows(self) -> RowCounts:
        return {self._table: self._spool.rows + self._committed_rows_that_stay()}

    def roll_back(self) -> None:
        self._start_afresh()

    def close(self) -> None:
        self._start_afresh()

    def is_dirty(self) -> bool:
        return self._clears or self.has_output()

    def has_output(self) -> bool:
        return self._spool.rows > 0

    def write_marker(self) -> object:
        return self._calls_that_wrote

    def wrote_since(self, marker: object) -> bool:
        return marker != self._calls_that_wrote

    @contextmanager
    def undoable(self) -> Iterator[None]:
        batches_before = len(self._spool)
        try:
            yield
        except BaseException:
            self._spool.truncate(batches_before)
            raise

    def _start_afresh(self) -> None:
        """Drop all that waits for the next commit."""
        self._spool.truncate(0)
        self._clears = False

    def _committed_rows_that_stay(self) -> int:
        """Count the increment's rows in the table, unless the next commit deletes them."""
        if self._clears:
            return 0
        return self._lake.rows_by_increment(self._table, self._id, self._id).get(self._id, 0)
