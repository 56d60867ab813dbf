"""`delete_missing()` where the server has scratch tables. It locks only what it deletes."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import sqlalchemy as sa

from etlmanage.db.id_lists import among
from etlmanage.model.batches import batches
from etlmanage.targets.base_write import DeletionChooser, Key, Written
from etlmanage.targets.sql.foreign_keys import ForeignKeys
from etlmanage.targets.sql.keys.holders import rows_by_holder, with_generations, without_generations
from etlmanage.targets.sql.keys.keyed_table import KeyedTable
from etlmanage.targets.sql.scratch import scratch_table
from etlmanage.targets.sql.tables import RowFilter, literal_number
from etlmanage.values.rows.feeds import Feed

_IDS_AT_ONCE = 10_000
"""How many holders one statement names. Each such statement may scan the table."""


class MissingRows:
    """The rows of a table whose keys are not among those that the script lists as present."""

    def __init__(self, keyed: KeyedTable) -> None:
        self._keyed = keyed
        self._destination = keyed.destination
        self._table = keyed.destination.table
        self._load = keyed.destination.load
        self._key_and_holder = [*keyed.key, keyed.destination.id_name]

    @contextmanager
    def chosen(
        self, feed: Feed, declared: sa.Table | None, choose: DeletionChooser
    ) -> Iterator[sa.TableClause | None]:
        """Give a scratch table with the key and holder of each row to delete, or None if none."""
        destination = self._destination
        with scratch_table(destination, self._keyed.key, is_indexed=True) as present:
            has_new_keys = self._add_new_keys(present, choose.new_keys)
            for part in destination.parts(feed, declared, only=self._keyed.key):
                part.send(present, {})
            holders = self._choose_holders(present, choose, has_new_keys=has_new_keys)
            if not holders:
                yield None
                return
            with scratch_table(destination, self._key_and_holder, is_indexed=True) as chosen:
                self._collect(chosen, present, holders)
                yield chosen

    def delete(self, chosen: sa.TableClause) -> Written:
        """Delete the chosen rows. A row that another increment has taken meanwhile stays."""
        name = self._destination.name
        id_name = self._destination.id_name

        def matches(table: sa.FromClause) -> sa.ColumnElement[bool]:
            same_holder = table.c[id_name] == chosen.c[id_name]
            return sa.and_(*self._keyed.same_key(table, chosen), same_holder)

        def is_chosen(table: sa.FromClause) -> sa.ColumnElement[bool]:
            return sa.exists().select_from(chosen).where(matches(table))

        chosen_rows = RowFilter(condition=is_chosen, columns=self._key_and_holder)
        with self._destination.refusing(self._table) as connection:
            deleted = self._keyed.lock_rows(connection, chosen, matches(self._table))
            taken_along = ForeignKeys(connection, [name]).count_taken_along(name, chosen_rows)
            self._destination.inserter.delete_by_keys(chosen, self._table, matches(self._table))
            taken = with_generations(connection, deleted.plus(without_generations(taken_along)))
        return Written(rows=deleted.rows, taken=taken)

    def _add_new_keys(self, present: sa.TableClause, keys: Sequence[Key]) -> bool:
        """Count these keys as present, and return whether each finds its row in the table.

        A key that Python cannot hold exactly does not.
        """
        if not keys:
            return True
        rows = [dict(zip(self._keyed.key, key, strict=True)) for key in keys]
        count_found = sa.select(sa.func.count()).where(*self._keyed.same_key(self._table, present))
        with self._load.unguarded() as connection:
            connection.execute(sa.insert(present), rows)
            return connection.scalar(count_found) == len(keys)

    def _choose_holders(
        self, present: sa.TableClause, choose: DeletionChooser, *, has_new_keys: bool
    ) -> Sequence[int]:
        """Ask whose missing rows are to be deleted."""
        holder = self._destination.holder
        chosen = array("q")
        with self._load.unguarded() as connection:
            is_list_empty = not self._has_more_keys(connection, present, len(choose.new_keys))
            for batch in batches(rows_by_holder(connection, holder)):
                choose.note_rows(dict(batch))
            for batch in batches(rows_by_holder(connection, holder, self._is_missing(present))):
                chosen.extend(choose.choose_holders(dict(batch), has_new_keys=has_new_keys))
        choose.confirm(is_list_empty=is_list_empty)
        return chosen

    def _has_more_keys(self, connection: sa.Connection, present: sa.TableClause, than: int) -> bool:
        """Whether more than that many keys are present. One with a NULL does not count."""
        has_no_null = [column.is_not(None) for column in self._keyed.key_columns(present)]
        keys = sa.select(literal_number(1)).where(*has_no_null)
        return connection.scalar(keys.limit(1).offset(than)) is not None

    def _collect(
        self, chosen: sa.TableClause, present: sa.TableClause, holders: Sequence[int]
    ) -> None:
        """Fill `chosen` with the missing rows of these holders."""
        columns = self._key_and_holder
        missing = sa.select(*(self._table.c[name] for name in columns))
        missing = missing.where(self._is_missing(present))
        with self._load.unguarded() as connection:
            for ids in batches(holders, _IDS_AT_ONCE):
                rows = missing.where(among(self._destination.holder, ids))
                connection.execute(sa.insert(chosen).from_select(columns, rows))

    def _is_missing(self, present: sa.TableClause) -> sa.ColumnElement[bool]:
        return self._keyed.rows_not_among(present).condition(self._table)
