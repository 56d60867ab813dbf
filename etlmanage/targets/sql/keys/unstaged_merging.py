"""`keys=` where the server has no scratch tables: by the hundred rows, with the keys in memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial

import sqlalchemy as sa

from etlmanage.errors import RowsRefused
from etlmanage.model.batches import batches
from etlmanage.model.rows_taken import RowsTakenById
from etlmanage.servers.portable.inserts import PortableInserter, Receiver, Row
from etlmanage.servers.portable.keys import Key, KeyedRows, Stored
from etlmanage.targets.base import MOST_NEW_KEYS, Assignment, Choose, MayTake, TableName, Written
from etlmanage.targets.sql.destination import Destination
from etlmanage.targets.sql.foreign_keys import ForeignKeys
from etlmanage.targets.sql.keys.merging import takings_of, with_generations
from etlmanage.targets.sql.load import Load
from etlmanage.targets.sql.writing import Unwritten, Writing
from etlmanage.values.rows.feeds import Feed
from etlmanage.values.types import Family

_TRIES = 4


class _Table:
    def __init__(self, load: Load, name: TableName, key: Sequence[str]) -> None:
        self.to = to = Destination.of(load, name)
        assert isinstance(to.inserter, PortableInserter)
        self.key = to.key(key)
        self.rows = KeyedRows(to.inserter, self.key, to.id)

    def keys_in(self, names: Sequence[str], rows: Sequence[Row]) -> list[Key]:
        for name in (one for one in self.key if one not in names):
            raise RowsRefused(f"The rows for {self.to.name} lack its key {name!r}. Add it.")
        places = [names.index(name) for name in self.key]
        return [self.rows.key_of(row[at] for at in places) for row in rows]


class _Merge:
    """One `write()`. It counts a row only once it has read it back under its own id."""

    def __init__(self, table: _Table, id: int, may_take: MayTake, feed: Feed) -> None:
        self._table, self._id, self._may_take = table, id, may_take
        self._is_whole = set(feed.unique_by) == set(map(str.lower, table.key))
        self._is_same_key = feed.is_same_key if self._is_whole else None
        self._asked = {id}
        self.later: set[int] = set()
        self.written: set[Key] = set()
        self.held: Counter[int | None] = Counter()
        """Who had the rows that were overwritten."""
        self.new_keys: set[Key] = set()

    def take(self, names: list[str], rows: list[Row]) -> None:
        table = self._table
        for some in batches(zip(table.keys_in(names, rows), rows, strict=True), table.rows.at_once):
            last: dict[Key, Row] = {}
            for key, row in some:
                if None in key:
                    raise RowsRefused(
                        f"A row for {table.to.name} has NULL in its key "
                        f"{table.key[key.index(None)]!r}, so it could never be updated. Give it a "
                        "value."
                    )
                if last.pop(key, None) and self._is_whole:
                    raise self._merging()
                last[key] = row
            self._merge(names, last, _TRIES)

    def _merge(self, names: list[str], given: dict[Key, Row], tries: int) -> None:
        rows, id = self._table.rows, self._id
        before = self._free(dict(zip(given, rows.find(list(given)), strict=True)))
        failure = rows.insert(names, [given[key] for key, one in before.items() if not one], id)
        if failure and len(given) > 1:  # two spellings of one key, or another writer was faster
            for key, row in given.items():
                self._merge(names, {key: row}, tries)
            return
        self._update(names, [(key, one, given[key]) for key, one in before.items() if one])
        raced = {}
        for (key, was), now in zip(before.items(), rows.find(list(before)), strict=True):
            if failure and (not now or not tries):
                raise failure
            if now and now.holder == id and not failure:
                self._count(was, now)
            else:
                raced[key] = given[key]
                if not tries or not (was or now):
                    raise self._astray()
        if raced:
            self._merge(names, raced, tries - 1)

    def _free(self, found: dict[Key, Stored | None]) -> dict[Key, Stored | None]:
        """Without the rows that later increments hold."""
        holders = {one.holder for one in found.values() if one and one.holder is not None}
        if new := holders - self._asked:
            self.later |= new - set(self._may_take(new))
            self._asked |= new
        for key, stored in found.items():
            if stored and self._is_same_key:
                respelled = self._respelled(key, stored)
                if not all(self._is_same_key(*spellings) for spellings in respelled):
                    raise self._merging()
        return {key: one for key, one in found.items() if not one or one.holder not in self.later}

    def _update(self, names: list[str], found: list[tuple[Key, Stored, Row]]) -> None:
        """The key's text is set only if it is spelled anew: a key may be locked against that."""
        table = self._table
        is_respelled = any(self._respelled(key, one) for key, one, _ in found)
        fixed = [name for name in table.key if not is_respelled or not self._is_text(name)]
        places = [at for at, name in enumerate(names) if name not in fixed]
        rows = [(one, [row[at] for at in places]) for _, one, row in found]
        table.rows.update([names[at] for at in places], rows, self._id)

    def _count(self, was: Stored | None, now: Stored) -> None:
        if now.key in self.written or (was and was.key in self.written):
            if self._is_whole:
                raise self._merging()
            if was:
                self.written.discard(was.key)
        elif was:
            self.held[was.holder] += 1
        is_new = not was or was.holder != self._id or was.key in self.new_keys
        if is_new and len(self.new_keys) < MOST_NEW_KEYS:
            self.new_keys.add(now.key)
        self.written.add(now.key)

    def _is_text(self, name: str) -> bool:
        return self._table.to.field(name).type.family is Family.TEXT

    def _respelled(self, key: Key, stored: Stored) -> list[tuple[str, object, object]]:
        """Each column whose text differs, with its new and its old spelling."""
        if key == stored.key:
            return []
        columns = zip(self._table.key, key, stored.key, strict=True)
        return [
            (name, new, old) for name, new, old in columns if new != old and self._is_text(name)
        ]

    def _merging(self) -> RowsRefused:
        return RowsRefused(
            f"Two rows with different keys in the source would be one in {self._table.to.name}. "
            f"Give {', '.join(self._table.key)} a type that tells them apart there: a binary "
            "collation for text, a zone or more digits for a time."
        )

    def _astray(self) -> RowsRefused:
        return RowsRefused(
            f"Rows for {self._table.to.name} are not found under their keys once written. If other "
            "transactions keep writing the same keys, run again. Else the key's type or a trigger "
            "changes them: give the keys as the table stores them."
        )


class UnstagedWriting(Writing):
    def __init__(self, assignment: Assignment) -> None:
        super().__init__(assignment)
        self._again: dict[TableName, tuple[_Table, set[Key]]] = {}
        """In a replay, the keys that it has written."""

    def put(
        self, load: Load, name: TableName, feed: Feed, declared: sa.Table | None, may_take: MayTake
    ) -> Written:
        if name not in self._assignment.keys:
            return super().put(load, name, feed, declared, may_take)
        load.connection.screen_table(str(name))
        table = self._table(load, name)
        merge = _Merge(table, self._id, may_take, feed)
        for _, send in table.to.parts(feed, declared):
            self.sends += 1
            send(Receiver(table.to.name.name, merge.take), {})
        if name in self._again:
            self._again[name][1].update(merge.written)
        rows, again = len(merge.written), merge.held.pop(self._id, 0)
        held = takings_of({id: n for id, n in merge.held.items() if id is not None})
        with load.own() as db:
            taken = RowsTakenById(with_generations(db, held))
        return Written(
            rows=rows,
            added=rows - again,
            taken=taken,
            yielded_to=merge.later,
            new_keys=list(merge.new_keys) if len(merge.new_keys) < MOST_NEW_KEYS else None,
        )

    def begin_replay(self, load: Load, names: Collection[TableName]) -> list[TableName]:
        self._again = {name: (self._table(load, name), set()) for name in names}
        return [table.to.name for table, _ in self._again.values()]

    def unwritten(self, db: sa.Connection) -> Iterator[Unwritten]:
        left = {table.to.name: (table, keys) for table, keys in self._left()}
        for name in ForeignKeys(db, list(left)).children_first():
            table, keys = left[name]
            for some in batches(keys, table.rows.at_once):
                yield {name: (table.key, partial(table.rows.among, some))}

    def count_unwritten(self, db: sa.Connection) -> int:
        return sum(len(keys) for _, keys in self._left())

    def end_replay(self) -> None:
        self._again.clear()

    def delete_missing(
        self, load: Load, name: TableName, feed: Feed, declared: sa.Table | None, choose: Choose
    ) -> Written:
        table = self._table(load, name)
        to, rows = table.to, table.rows
        with load.own():
            unseen = dict(rows.scan())
        for counts in _by_holder(unseen.values()):
            choose.count(counts)
        for key in choose.new_keys:
            unseen.pop(key, None)
        is_list_empty = True

        def see(names: list[str], given: list[Row]) -> None:
            nonlocal is_list_empty
            # Only a key that is not spelled as a stored one needs the server's judgement.
            keys = [key for key in table.keys_in(names, given) if None not in key]
            is_list_empty = is_list_empty and not keys
            others = [key for key in keys if unseen.pop(key, None) is None]
            for some in batches(others, rows.at_once):
                for found in filter(None, rows.find(some)):
                    unseen.pop(found.key, None)

        for _, send in to.parts(feed, declared, only=table.key):
            send(Receiver(to.name.name, see), {})
        chosen: set[int] = set()
        for counts in _by_holder(unseen.values()):
            chosen.update(choose.among(counts, has_new_keys=True))
        choose.confirm(is_list_empty=is_list_empty)
        if not (gone := [(id, key) for key, id in unseen.items() if id in chosen]):
            return Written(rows=0)
        with to.refusing(to.table) as db:
            self.sends += 1
            return self._delete(db, table, gone)

    def _delete(self, db: sa.Connection, table: _Table, gone: list[tuple[int, Key]]) -> Written:
        """A row that another increment has taken meanwhile stays."""
        to, of_holder = table.to, dict[int, list[Key]]()
        for id, key in gone:
            of_holder.setdefault(id, []).append(key)

        def is_gone(id: int, keys: list[Key], rows: sa.FromClause) -> sa.ColumnElement[bool]:
            return table.rows.among(keys, rows) & (rows.c[to.id] == id)

        foreign, taken, along = ForeignKeys(db, [to.name]), Counter[int](), Counter[int]()
        for id, keys in of_holder.items():
            for some in batches(keys, table.rows.at_once):
                which = partial(is_gone, id, some)
                along.update(foreign.reached(to.name, [*table.key, to.id], which))
                if rows := db.execute(sa.delete(to.table).where(which(to.table))).rowcount:
                    taken[id] += rows
        along.update(taken)
        return Written(
            rows=taken.total(), taken=RowsTakenById(with_generations(db, takings_of(along)))
        )

    def _table(self, load: Load, name: TableName) -> _Table:
        return _Table(load, name, self._assignment.keys[name])

    def _left(self) -> Iterator[tuple[_Table, list[Key]]]:
        for table, written in self._again.values():
            yield table, [key for key, _ in table.rows.scan(self._id) if key not in written]


def _by_holder(holders: Iterable[int | None]) -> Iterator[dict[int, int]]:
    """In batches, how often each occurs."""
    rows = Counter(id for id in holders if id is not None)
    return map(dict, batches(sorted(rows.items())))
