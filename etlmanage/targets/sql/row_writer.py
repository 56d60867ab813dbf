"""`write()` and `delete_missing()` in a SQL target: the way by which rows reach their table."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby
from operator import attrgetter

import sqlalchemy as sa

from etlmanage.errors import RowsRefused
from etlmanage.model.frozen import frozen
from etlmanage.servers.inserts import PLACE
from etlmanage.targets.base_write import (
    MOST_NEW_KEYS,
    Assignment,
    DeletionChooser,
    MayTake,
    Written,
)
from etlmanage.targets.sql import tables
from etlmanage.targets.sql.destination import Destination, Part
from etlmanage.targets.sql.keys.deleting import MissingRows
from etlmanage.targets.sql.keys.keyed_table import KeyedTable
from etlmanage.targets.sql.keys.merging import Merge
from etlmanage.targets.sql.scratch import scratch_table
from etlmanage.targets.sql.tables import RowFilter, literal_number
from etlmanage.targets.sql.transactions import Load
from etlmanage.targets.table_names import TableName
from etlmanage.values.rows.feeds import Feed


@frozen
class _Replayed:
    """A table that is being replayed in place."""

    table: KeyedTable
    written_keys: sa.TableClause
    """A scratch table with the keys that the replay has written again."""


class RowWriter:
    """Writes and deletes the rows of one attempt. Rows with a key go through a scratch table."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._id = assignment.record.id
        self._replayed: dict[TableName, _Replayed] = {}
        self._until_end_of_replay = ExitStack()
        self.parts_sent = 0
        """Rises with each part of the rows that has reached a table."""

    def put(
        self, load: Load, name: TableName, feed: Feed, declared: sa.Table | None, may_take: MayTake
    ) -> Written:
        """See `Write.put`."""
        destination = Destination.of(load, name)
        load.connection.require_safe_table(str(name))
        if not self._assignment.keys.get(name):
            if destination.inserter.takes_rows:
                return self._put_directly(destination, feed, declared)
            return self._put_staged(destination, destination.parts(feed, declared), merge=None)

        replayed = self._replayed.get(name)
        merge = Merge(
            self._keyed_table(destination, name),
            feed,
            increment_id=self._id,
            may_take=may_take,
            written_keys=replayed.written_keys if replayed else None,
        )
        if merge.has_distinct_keys and not replayed:
            rows = self._try_as_new(destination, feed, declared)
            if rows is not None:
                return Written(rows=rows, added=rows)
        return self._put_staged(destination, destination.parts(feed, declared), merge)

    def delete_missing(
        self,
        load: Load,
        name: TableName,
        feed: Feed,
        declared: sa.Table | None,
        choose: DeletionChooser,
    ) -> Written:
        """See `Write.delete_missing`."""
        missing = MissingRows(self._keyed_table(Destination.of(load, name), name))
        with missing.chosen(feed, declared, choose) as keys:
            if keys is None:
                return Written(rows=0)
            self.parts_sent += 1
            return missing.delete(keys)

    # A replay in place, in which the old rows stay until the end.

    def begin_replay(self, load: Load, names: Collection[TableName]) -> list[TableName]:
        """From now on, note the keys that are written to these tables.

        Returns the names as the target spells them.
        """
        for name in names:
            table = self._keyed_table(Destination.of(load, name), name)
            written_keys = self._until_end_of_replay.enter_context(
                scratch_table(table.destination, table.key, is_indexed=True)
            )
            self._replayed[name] = _Replayed(table=table, written_keys=written_keys)
        return list(self._unwritten_rows())

    def unwritten(self, connection: sa.Connection) -> Iterator[dict[TableName, RowFilter]]:
        """Select the rows that the replay has not written again, in parts to delete in order."""
        yield self._unwritten_rows()

    def count_unwritten(self, connection: sa.Connection) -> int:
        total = 0
        for name, unwritten in self._unwritten_rows().items():
            table = tables.clause(name, *unwritten.columns)
            is_own = table.c.increment_id == self._id
            count = sa.select(sa.func.count()).where(is_own, unwritten.condition(table))
            total += connection.execute(count).scalar_one()
        return total

    def end_replay(self) -> None:
        self._replayed.clear()
        self._until_end_of_replay.close()

    def _unwritten_rows(self) -> dict[TableName, RowFilter]:
        return {
            replayed.table.destination.name: replayed.table.rows_not_among(replayed.written_keys)
            for replayed in self._replayed.values()
        }

    # The ways into a table.

    def _put_directly(
        self, destination: Destination, feed: Feed, declared: sa.Table | None
    ) -> Written:
        rows = 0
        for part in destination.parts(feed, declared, any_order=True):
            self.parts_sent += 1
            rows += part.send(destination.table, {destination.id_name: self._id}) or 0
        return Written(rows=rows, added=rows)

    def _try_as_new(
        self, destination: Destination, feed: Feed, declared: sa.Table | None
    ) -> int | None:
        """Pipe rows straight into a table that was empty, until a key turns out to be there.

        Returns their number, or None if they must be merged.
        """
        if not destination.inserter.refuses_known_keys:
            return None
        name = destination.name
        is_new = destination.load.database.facts.setdefault("new_tables", {})
        with destination.load.unguarded() as connection:
            if name not in is_new:
                any_row = sa.select(literal_number(1)).select_from(destination.table).limit(1)
                is_new[name] = connection.scalar(any_row) is None
            if not is_new[name]:
                return None
            piped = destination.piped(feed, declared)
            if piped is None:
                return None
            try:
                with connection.begin_nested():
                    rows = piped.send(destination.table, {destination.id_name: self._id})
            except RowsRefused:  # the merge says why, if it is no known key
                rows = None
        is_new[name] = rows is not None
        if rows is not None:
            self.parts_sent += 1
            feed.fetched(rows)
        return rows

    def _put_staged(
        self, destination: Destination, parts: Iterator[Part], merge: Merge | None
    ) -> Written:
        """Send each run of parts with the same columns to a scratch table, and on from there."""
        total = Written(rows=0, new_keys=[])
        for columns, alike_parts in groupby(parts, attrgetter("columns")):
            with scratch_table(destination, columns, number_columns=[PLACE]) as staged:
                rows = 0
                for part in alike_parts:
                    rows += part.send(staged, {PLACE: rows}) or 0
                if not rows:
                    continue
                self.parts_sent += 1
                if merge:
                    written = merge.merge(staged, columns)
                else:
                    self._insert_staged(destination, staged, columns)
                    written = Written(rows=rows, added=rows)
                total = _sum_of(total, written)
        return total

    def _insert_staged(
        self, destination: Destination, staged: sa.TableClause, columns: Sequence[str]
    ) -> None:
        rows = sa.select(*(staged.c[column] for column in columns), literal_number(self._id))
        in_order = rows.order_by(staged.c[PLACE])
        with destination.refusing(staged):
            destination.inserter.insert_from([*columns, destination.id_name], in_order)

    def _keyed_table(self, destination: Destination, name: TableName) -> KeyedTable:
        return KeyedTable(destination, self._assignment.keys[name])


def _sum_of(first: Written, second: Written) -> Written:
    new_keys = None
    if first.new_keys is not None and second.new_keys is not None:
        both = [*first.new_keys, *second.new_keys]
        new_keys = both if len(both) < MOST_NEW_KEYS else None
    return Written(
        rows=first.rows + second.rows,
        added=first.added + second.added,
        taken=first.taken.plus(second.taken),
        yielded_to={*first.yielded_to, *second.yielded_to},
        new_keys=new_keys,
    )
