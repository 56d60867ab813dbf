"""Merging where the server has no scratch tables: by the hundred rows, with the keys in memory."""

from __future__ import annotations

from collections import Counter

from etlmanage.errors import RowsRefused
from etlmanage.model.batches import batches
from etlmanage.servers.portable.inserts import Row
from etlmanage.servers.portable.keys import Key, StoredRow
from etlmanage.targets.base_write import MOST_NEW_KEYS, MayTake, Written
from etlmanage.targets.sql.keys import refusals
from etlmanage.targets.sql.keys.holders import with_generations, without_generations
from etlmanage.targets.sql.keys.unstaged_table import UnstagedTable
from etlmanage.values.rows.feeds import Feed
from etlmanage.values.types import Family

_RETRIES = 4


class UnstagedMerge:
    """One `write()` to a table with a key. A row counts once it is read back with its new id."""

    def __init__(
        self, table: UnstagedTable, feed: Feed, *, increment_id: int, may_take: MayTake
    ) -> None:
        self._table = table
        self._id = increment_id
        self._may_take = may_take
        self._has_distinct_keys = set(feed.unique_by) == set(map(str.lower, table.key))
        """Whether any two of the given rows have different keys in their source."""
        self._is_same_key = feed.is_same_key if self._has_distinct_keys else None
        """Says whether two spellings are one key to the source. Without it, the last one wins."""
        self._known_holders = {increment_id}
        """The holders about which `may_take` need not be asked again."""
        self._later_holders: set[int] = set()
        """The holders whose rows may not be overwritten."""
        self._overwritten: Counter[int | None] = Counter()
        """How many rows of each holder were overwritten."""
        self._new_keys: set[Key] = set()
        self.written_keys: set[Key] = set()

    def merge(self, columns: list[str], rows: list[Row]) -> None:
        """Insert these rows, or update the table's rows that have their keys."""
        keys = self._table.keys_of(columns, rows)
        for batch in batches(zip(keys, rows, strict=True), self._table.rows.most_keys):
            self._merge_batch(columns, self._last_of_each_key(batch), _RETRIES)

    def result(self) -> Written:
        """Say what all calls of `merge` have done."""
        of_others = {
            holder: rows
            for holder, rows in self._overwritten.items()
            if holder is not None and holder != self._id
        }
        with self._table.destination.load.unguarded() as connection:
            taken = with_generations(connection, without_generations(of_others))
        rows = len(self.written_keys)
        return Written(
            rows=rows,
            added=rows - self._overwritten[self._id],
            taken=taken,
            yielded_to=self._later_holders,
            new_keys=list(self._new_keys) if len(self._new_keys) < MOST_NEW_KEYS else None,
        )

    def _last_of_each_key(self, keyed_rows: list[tuple[Key, Row]]) -> dict[Key, Row]:
        last: dict[Key, Row] = {}
        for key, row in keyed_rows:
            if None in key:
                raise refusals.null_in_key(self._table.name, self._table.key[key.index(None)])
            earlier = last.pop(key, None)
            if earlier and self._has_distinct_keys:
                raise self._keys_collide()
            last[key] = row
        return last

    def _merge_batch(self, columns: list[str], given: dict[Key, Row], retries: int) -> None:
        """Write the rows, read them back, and try again for those that another writer has taken."""
        table_rows = self._table.rows
        before = self._find_writable(list(given))
        new_rows = [given[key] for key, stored in before.items() if not stored]
        failure = table_rows.insert(columns, new_rows, self._id)
        if failure and len(given) > 1:  # two spellings of one key, or another writer was faster
            for key, row in given.items():
                self._merge_batch(columns, {key: row}, retries)
            return
        self._update(columns, {key: stored for key, stored in before.items() if stored}, given)

        after = table_rows.find(list(before))
        raced = {}
        for (key, was), now in zip(before.items(), after, strict=True):
            if failure and (not now or not retries):
                raise failure
            if now and now.holder == self._id and not failure:
                self._count_written(was, now)
            elif retries and (was or now):
                raced[key] = given[key]
            else:
                raise self._not_found_again()
        if raced:
            self._merge_batch(columns, raced, retries - 1)

    def _find_writable(self, keys: list[Key]) -> dict[Key, StoredRow | None]:
        """Look up each key's row, or None, and leave out the keys that later increments hold."""
        rows = dict(zip(keys, self._table.rows.find(keys), strict=True))
        holders = {row.holder for row in rows.values() if row and row.holder is not None}
        if unknown := holders - self._known_holders:
            self._later_holders |= unknown - set(self._may_take(unknown))
            self._known_holders |= unknown
        if self._is_same_key:
            for key, row in rows.items():
                respellings = self._respellings(key, row) if row else []
                if not all(self._is_same_key(name, new, old) for name, new, old in respellings):
                    raise self._keys_collide()
        later = self._later_holders
        return {key: row for key, row in rows.items() if not row or row.holder not in later}

    def _update(
        self, columns: list[str], stored: dict[Key, StoredRow], given: dict[Key, Row]
    ) -> None:
        """Overwrite the stored rows with the given ones.

        The key's text is set only if it is spelled anew: a key may be locked against that.
        """
        left_alone = self._table.key
        if any(self._respellings(key, row) for key, row in stored.items()):
            left_alone = [name for name in left_alone if not self._is_text(name)]
        places = [place for place, name in enumerate(columns) if name not in left_alone]
        changes = []
        for key, row in stored.items():
            values = given[key]
            changes.append((row, [values[place] for place in places]))
        self._table.rows.update([columns[place] for place in places], changes, self._id)

    def _count_written(self, was: StoredRow | None, now: StoredRow) -> None:
        written = self.written_keys
        is_written_twice = now.key in written or (was is not None and was.key in written)
        if is_written_twice:
            if self._has_distinct_keys:
                raise self._keys_collide()
            if was:
                written.discard(was.key)
        elif was:
            self._overwritten[was.holder] += 1
        is_new = not was or was.holder != self._id or was.key in self._new_keys
        if is_new and len(self._new_keys) < MOST_NEW_KEYS:
            self._new_keys.add(now.key)
        written.add(now.key)

    def _respellings(self, key: Key, stored: StoredRow) -> list[tuple[str, object, object]]:
        """List each column of the key whose text differs, with its new and its old spelling."""
        if key == stored.key:
            return []
        columns = zip(self._table.key, key, stored.key, strict=True)
        return [
            (name, new, old) for name, new, old in columns if new != old and self._is_text(name)
        ]

    def _is_text(self, column: str) -> bool:
        return self._table.destination.field(column).type.family is Family.TEXT

    def _keys_collide(self) -> RowsRefused:
        return refusals.keys_collide(self._table.name, self._table.key)

    def _not_found_again(self) -> RowsRefused:
        return RowsRefused(
            f"Rows for {self._table.name} are not found under their keys once written. If other "
            "transactions keep writing the same keys, run again. Else the key's type or a trigger "
            "changes them: give the keys as the table stores them."
        )
