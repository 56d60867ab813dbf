"""`write()` and `delete_missing()` in a SQL target."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby
from operator import itemgetter

import sqlalchemy as sa

from etlmanage.errors import RowsRefused
from etlmanage.servers.inserts import PLACE
from etlmanage.targets.base import MOST_NEW_KEYS, Assignment, Choose, MayTake, TableName, Written
from etlmanage.targets.sql import tables
from etlmanage.targets.sql.destination import Destination, Send
from etlmanage.targets.sql.foreign_keys import Condition
from etlmanage.targets.sql.keys.deleting import Missing
from etlmanage.targets.sql.keys.merging import Keyed, number
from etlmanage.targets.sql.load import Load
from etlmanage.values.rows.feeds import Feed

Unwritten = dict[TableName, tuple[list[str], Condition]]
"""By table, its key and rows that a replay has not written again."""


class Writing:
    """What one attempt writes in that way."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._id = assignment, assignment.record.id
        self._replayed: dict[TableName, Keyed] = {}
        self._until_end = ExitStack()
        self.sends = 0
        """Rises with each part of the rows that has reached a table."""

    def put(
        self, load: Load, name: TableName, feed: Feed, declared: sa.Table | None, may_take: MayTake
    ) -> Written:
        to, key = Destination.of(load, name), self._assignment.keys.get(name)
        load.connection.screen_table(str(name))
        if key or not to.inserter.takes_rows:
            keyed = self._keyed(to, name) if key else None
            if keyed and set(feed.unique_by) == set(map(str.lower, keyed.key)):
                keyed.is_whole, keyed.is_same_key = True, feed.is_same_key
                if (rows := self._put_as_new(keyed, feed, declared)) is not None:
                    return Written(rows=rows, added=rows)
            return self._put_staged(to, keyed, to.parts(feed, declared), may_take)
        rows = 0
        for _, send in to.parts(feed, declared, any_order=True):
            self.sends += 1
            rows += send(to.table, {to.id: self._id}) or 0
        return Written(rows=rows, added=rows)

    def begin_replay(self, load: Load, names: Collection[TableName]) -> list[TableName]:
        """Returns the names as the target spells them."""
        for name in names:
            self._replayed[name] = keyed = self._keyed(Destination.of(load, name), name)
            keyed.remember_keys(self._until_end)
        return list(self._unwritten())

    def unwritten(self, db: sa.Connection) -> Iterator[Unwritten]:
        """In parts, to be deleted in this order."""
        yield self._unwritten()

    def _unwritten(self) -> Unwritten:
        return {
            one.to.name: (one.key, one.lacking_from(one.written))
            for one in self._replayed.values()
            if one.written is not None
        }

    def count_unwritten(self, db: sa.Connection) -> int:
        total = 0
        for name, (key, is_unwritten) in self._unwritten().items():
            rows = tables.clause(name, *key)
            mine = sa.select(sa.func.count()).where(rows.c.increment_id == self._id)
            total += db.execute(mine.where(is_unwritten(rows))).scalar_one()
        return total

    def end_replay(self) -> None:
        self._replayed.clear()
        self._until_end.close()

    def delete_missing(
        self, load: Load, name: TableName, feed: Feed, declared: sa.Table | None, choose: Choose
    ) -> Written:
        keyed = self._keyed(Destination.of(load, name), name)
        missing = Missing(keyed)
        with missing.chosen(feed, declared, choose) as keys:
            if keys is None:
                return Written(rows=0)
            self.sends += 1
            return missing.delete(keys)

    def _keyed(self, to: Destination, name: TableName) -> Keyed:
        keyed = Keyed(to, self._assignment.keys[name], self._id)
        keyed.written = self._replayed[name].written if name in self._replayed else None
        return keyed

    def _put_as_new(self, keyed: Keyed, feed: Feed, declared: sa.Table | None) -> int | None:
        """A first load goes straight into the table, until a key turns out to be there."""
        to = keyed.to
        if keyed.written is not None or not to.inserter.refuses_known_keys:
            return None
        is_new = to.load.database.facts.setdefault("new_tables", {})
        with to.load.own() as db:
            if to.name not in is_new:
                is_new[to.name] = (
                    db.scalar(sa.select(number(1)).select_from(to.table).limit(1)) is None
                )
            if not is_new[to.name] or not (piped := to.piped(feed, declared)):
                return None
            try:
                with db.begin_nested():
                    rows = piped[1](to.table, {to.id: self._id})
            except RowsRefused:  # the other way says why, if it is no known key
                rows = None
        is_new[to.name] = rows is not None
        if rows is not None:
            self.sends += 1
            feed.fetched(rows)
        return rows

    def _put_staged(
        self,
        to: Destination,
        keyed: Keyed | None,
        parts: Iterator[tuple[list[str], Send]],
        may_take: MayTake,
    ) -> Written:
        done = Written(rows=0, new_keys=[])
        for names, alike in groupby(parts, itemgetter(0)):
            with to.scratch(names, PLACE) as staged:
                size = 0
                for _, send in alike:
                    size += send(staged, {PLACE: size}) or 0
                if not size:
                    continue
                self.sends += 1
                if keyed:
                    done = _together(done, keyed.merge(staged, names, may_take))
                else:
                    self._move(to, staged, names)
                    done = _together(done, Written(rows=size, added=size))
        return done

    def _move(self, to: Destination, staged: sa.TableClause, names: Sequence[str]) -> None:
        rows = sa.select(*(staged.c[one] for one in names), number(self._id))
        with to.refusing(staged):
            to.inserter.insert_from([*names, to.id], rows.order_by(staged.c[PLACE]))


def _together(first: Written, second: Written) -> Written:
    new_keys = None
    if first.new_keys is not None and second.new_keys is not None:
        new_keys = [*first.new_keys, *second.new_keys]
    return Written(
        rows=first.rows + second.rows,
        added=first.added + second.added,
        taken=first.taken.plus(second.taken),
        yielded_to={*first.yielded_to, *second.yielded_to},
        new_keys=new_keys if len(new_keys or ()) < MOST_NEW_KEYS else None,
    )
