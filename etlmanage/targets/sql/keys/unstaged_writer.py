"""`write()` and `delete_missing()` where the server has no scratch tables."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import partial

import sqlalchemy as sa

from etlmanage.model.batches import batches
from etlmanage.model.frozen import frozen
from etlmanage.servers.portable.inserts import CallbackTable
from etlmanage.servers.portable.keys import Key
from etlmanage.targets.base_write import Assignment, DeletionChooser, MayTake, Written
from etlmanage.targets.sql.destination import Destination
from etlmanage.targets.sql.foreign_keys import ForeignKeys
from etlmanage.targets.sql.keys.unstaged_deleting import choose_missing, delete_chosen
from etlmanage.targets.sql.keys.unstaged_merging import UnstagedMerge
from etlmanage.targets.sql.keys.unstaged_table import UnstagedTable
from etlmanage.targets.sql.row_writer import RowWriter
from etlmanage.targets.sql.tables import RowFilter
from etlmanage.targets.sql.transactions import Load
from etlmanage.targets.table_names import TableName
from etlmanage.values.rows.feeds import Feed


@frozen
class _Replayed:
    """A table that is being replayed in place."""

    table: UnstagedTable
    written_keys: set[Key]


class UnstagedRowWriter(RowWriter):
    """A `RowWriter` that keeps keys in memory, and not in scratch tables."""

    def __init__(self, assignment: Assignment) -> None:
        super().__init__(assignment)
        self._replayed_in_memory: dict[TableName, _Replayed] = {}

    def put(
        self, load: Load, name: TableName, feed: Feed, declared: sa.Table | None, may_take: MayTake
    ) -> Written:
        if name not in self._assignment.keys:
            return super().put(load, name, feed, declared, may_take)
        load.connection.require_safe_table(str(name))
        table = self._unstaged_table(load, name)
        merge = UnstagedMerge(table, feed, increment_id=self._id, may_take=may_take)
        for part in table.destination.parts(feed, declared):
            self.parts_sent += 1
            part.send(CallbackTable(table.name.name, merge.merge), {})
        if name in self._replayed_in_memory:
            self._replayed_in_memory[name].written_keys.update(merge.written_keys)
        return merge.result()

    def delete_missing(
        self,
        load: Load,
        name: TableName,
        feed: Feed,
        declared: sa.Table | None,
        choose: DeletionChooser,
    ) -> Written:
        table = self._unstaged_table(load, name)
        keys_by_holder = choose_missing(table, feed, declared, choose)
        if not keys_by_holder:
            return Written(rows=0)
        with table.destination.refusing(table.destination.table) as connection:
            self.parts_sent += 1
            return delete_chosen(connection, table, keys_by_holder)

    def begin_replay(self, load: Load, names: Collection[TableName]) -> list[TableName]:
        self._replayed_in_memory = {
            name: _Replayed(table=self._unstaged_table(load, name), written_keys=set())
            for name in names
        }
        return [replayed.table.name for replayed in self._replayed_in_memory.values()]

    def unwritten(self, connection: sa.Connection) -> Iterator[dict[TableName, RowFilter]]:
        by_name = {table.name: (table, keys) for table, keys in self._unwritten_keys()}
        for name in ForeignKeys(connection, list(by_name)).children_first():
            table, keys = by_name[name]
            for batch in batches(keys, table.rows.most_keys):
                condition = partial(table.rows.among, batch)
                yield {name: RowFilter(condition=condition, columns=table.key)}

    def count_unwritten(self, connection: sa.Connection) -> int:
        return sum(len(keys) for _, keys in self._unwritten_keys())

    def end_replay(self) -> None:
        self._replayed_in_memory.clear()

    def _unwritten_keys(self) -> Iterator[tuple[UnstagedTable, list[Key]]]:
        """Yield each table with the increment's keys that the replay has not written again."""
        for replayed in self._replayed_in_memory.values():
            own_rows = replayed.table.rows.scan(self._id)
            yield replayed.table, [key for key, _ in own_rows if key not in replayed.written_keys]

    def _unstaged_table(self, load: Load, name: TableName) -> UnstagedTable:
        return UnstagedTable(Destination.of(load, name), self._assignment.keys[name])
