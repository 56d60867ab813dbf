"""Merging staged rows into a table with a key, where rows pass from one increment to another."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import sqlalchemy as sa

from etlmanage.db.id_lists import among
from etlmanage.errors import RowsRefused
from etlmanage.model.batches import batches
from etlmanage.model.rows_taken import RowsTakenById
from etlmanage.secrets.masking import mask
from etlmanage.servers import server_of
from etlmanage.servers.inserts import PLACE
from etlmanage.targets.base_write import MOST_NEW_KEYS, Key, MayTake, Written
from etlmanage.targets.sql.keys import refusals
from etlmanage.targets.sql.keys.holders import NOBODY, with_generations
from etlmanage.targets.sql.keys.keyed_table import KeyedTable
from etlmanage.targets.sql.tables import literal_number
from etlmanage.values.rows.feeds import Feed

_TRIES = 4


class _Raced(Exception):
    """Another transaction has committed one of the keys meanwhile."""


class Merge:
    """One `write()` to a table with a key, on a server with scratch tables.

    In a replay, `written_keys` is the scratch table that collects the keys which are written again.
    """

    def __init__(
        self,
        keyed: KeyedTable,
        feed: Feed,
        *,
        increment_id: int,
        may_take: MayTake,
        written_keys: sa.TableClause | None,
    ) -> None:
        self._keyed = keyed
        self._key = keyed.key
        self._destination = keyed.destination
        self._table = keyed.destination.table
        self._connection = keyed.destination.load.connection
        self._server = server_of(self._connection).target
        self._id = increment_id
        self._may_take = may_take
        self._written_keys = written_keys
        self.has_distinct_keys = set(feed.unique_by) == set(map(str.lower, keyed.key))
        """Whether any two of the given rows have different keys in their source."""
        self._is_same_key = feed.is_same_key if self.has_distinct_keys else None
        """Says whether two spellings are one key to the source. Without it, the last one wins."""

    def merge(self, staged: sa.TableClause, columns: Sequence[str]) -> Written:
        """Insert the staged rows, or update the table's rows that have their keys."""
        with self._destination.refusing(staged) as connection:
            rows = self._keep_last_of_each_key(staged, columns)
            can_race = self._server.has_row_locks
            tries = _TRIES if can_race else 1
            for tries_left in reversed(range(tries)):
                try:
                    with connection.begin_nested() if can_race else nullcontext():
                        return self._merge_once(staged, columns, rows)
                except _Raced:
                    pass
                except sa.exc.IntegrityError:
                    if not tries_left:
                        raise
        raise RowsRefused(
            f"Rows for {self._destination.name} did not arrive. If other transactions keep writing "
            "the same keys, run again. Else a trigger, a rule or a policy of the table holds them "
            "back."
        )

    # Before the table is touched.

    def _keep_last_of_each_key(self, staged: sa.TableClause, columns: Sequence[str]) -> int:
        """Check the keys, and delete all but the last staged row of each. Returns the rows left."""
        name = self._destination.name
        refusals.require_key_columns(name, self._key, columns)
        key = [self._destination.inserter.as_key(column, staged.c[column]) for column in self._key]
        labelled = [part.label(column) for column, part in zip(self._key, key, strict=True)]
        # The count is called PLACE, because no column of the key can be.
        by_key = sa.select(*labelled, sa.func.count().label(PLACE)).group_by(*key).subquery()
        not_null_counts = [sa.func.count(by_key.c[column]) for column in self._key]
        summary = sa.select(sa.func.count(), sa.func.max(by_key.c[PLACE]), *not_null_counts)
        keys, most_rows_of_a_key, *not_nulls = self._connection.execute(summary).one()

        for column, not_null in zip(self._key, not_nulls, strict=True):
            if not_null < keys:
                raise refusals.null_in_key(name, column)
        if (most_rows_of_a_key or 0) > 1:
            if self.has_distinct_keys:
                raise refusals.keys_collide(name, self._key)
            self._delete_older_rows(staged, key)
        return int(keys)

    def _delete_older_rows(self, staged: sa.TableClause, key: list[sa.ColumnElement[Any]]) -> None:
        age = sa.func.row_number().over(partition_by=key, order_by=staged.c[PLACE].desc())
        ranked = sa.select(staged.c[PLACE], age.label("age")).correlate(None).subquery()
        older = sa.select(ranked.c[PLACE]).where(ranked.c.age > 1)
        self._connection.execute(sa.delete(staged).where(staged.c[PLACE].in_(older)))

    # One try.

    def _merge_once(self, staged: sa.TableClause, columns: Sequence[str], rows: int) -> Written:
        """Merge that many staged rows. Raises _Raced if the table has changed meanwhile."""
        by_index = self._server.join_by_index(
            self._connection, self._table, staged, self._key, rows
        )
        join = by_index or self._same_key(staged)
        held = self._keyed.lock_rows(self._connection, staged, *join)
        later = self._later_holders(held)
        taken = RowsTakenById((id, entry) for id, entry in held.entries() if id not in later)

        updates = taken.rows
        inserts = rows - held.rows
        already_own = held[self._id].rows if self._id in held else 0
        added = inserts + updates - already_own
        new_keys = None
        if self._written_keys is not None:
            new_keys = self._new_keys(staged, added, later)
        respelled = []
        if held:
            respelled = [column for column in self._key if self._is_respelled(staged, column)]

        if updates:
            result = self._update(staged, columns, join=join, respelled=respelled, later=later)
            self._require_row_count(result, updates)
        # A table without a unique index may have a key twice, and then the numbers say nothing.
        if inserts > 0 or not self._server.has_row_locks:
            result = self._insert(staged, columns, skip_known_keys=bool(held))
            self._require_row_count(result, inserts)
        if self._written_keys is not None:
            keys = self._select_keys(staged)
            self._connection.execute(sa.insert(self._written_keys).from_select(self._key, keys))
        return Written(
            rows=inserts + updates,
            added=added,
            taken=with_generations(self._connection, taken, leave_out=self._id),
            yielded_to=later,
            new_keys=new_keys,
        )

    def _later_holders(self, held: RowsTakenById) -> set[int]:
        """Find the holders whose rows may not be overwritten."""
        later: set[int] = set()
        for batch in batches(id for id in held if id not in (NOBODY, self._id)):
            later |= set(batch).difference(self._may_take(set(batch)))
        return later

    def _new_keys(self, staged: sa.TableClause, added: int, later: set[int]) -> list[Key] | None:
        """Read the staged keys that the increment is about to gain. None if they are too many."""
        if added >= MOST_NEW_KEYS:
            return None
        if not added:
            return []
        keeps_holder = among(self._destination.holder, [self._id, *later])
        is_gained = ~sa.exists().where(*self._same_key(staged), keeps_holder)
        gained_keys = self._select_keys(staged).where(is_gained)
        return list(map(tuple, self._connection.execute(gained_keys)))

    def _is_respelled(self, staged: sa.TableClause, column: str) -> bool:
        """Whether a stored key has other bytes in that column. Raises if it is another row's."""
        inserter = self._destination.inserter
        old = self._table.c[column]
        new = staged.c[column]
        exact_old = inserter.as_exact_bytes(column, old)
        if exact_old is None:
            return False
        differs = exact_old != inserter.as_exact_bytes(column, new)
        pairs = sa.select(old, new).where(*self._same_key(staged), differs)
        if self._is_same_key is None:
            return self._connection.execute(pairs.limit(1)).first() is not None
        spellings = {(stored, given) for stored, given in self._connection.execute(pairs)}
        if not all(self._is_same_key(column, stored, given) for stored, given in spellings):
            raise refusals.keys_collide(self._destination.name, self._key)
        return bool(spellings)

    def _update(
        self,
        staged: sa.TableClause,
        columns: Sequence[str],
        *,
        join: Sequence[Any],
        respelled: list[str],
        later: set[int],
    ) -> sa.CursorResult[Any]:
        """Overwrite the rows that `join` finds, except those of the `later` increments."""
        holder = self._destination.holder
        may_overwrite = []
        if later:  # only then, or a planner without statistics might begin with this condition
            may_overwrite.append(holder.is_(None) | ~among(holder, later))
        settable = []
        for column in columns:
            if column in self._key:
                continue
            if self._destination.field(column).is_fixed:
                self._require_unchanged(staged, column, may_overwrite)
            else:
                settable.append(column)
        values: dict[Any, Any] = {column: staged.c[column] for column in (*respelled, *settable)}
        values[holder] = literal_number(self._id)
        update = sa.update(self._table).where(*join, *may_overwrite).values(values)
        result: sa.CursorResult[Any] = self._connection.execute(update)
        return result

    def _require_unchanged(
        self, staged: sa.TableClause, column: str, may_overwrite: Sequence[Any]
    ) -> None:
        """Raise if the update would change a column that no UPDATE may set."""
        differs = self._table.c[column].is_distinct_from(staged.c[column])
        query = self._select_keys(staged).where(*self._same_key(staged), *may_overwrite, differs)
        key = self._connection.execute(query.limit(1)).first()
        if key is None:
            return
        shown = ", ".join(f"{name}={value!r}" for name, value in zip(self._key, key, strict=True))
        preparer = self._connection.dialect.identifier_preparer
        raise RowsRefused(
            f"{self._destination.name} cannot take column {column} of the row ({mask(shown)}): it "
            "has another number now, and the column is GENERATED ALWAYS. Run: ALTER TABLE "
            f"{preparer.format_table(self._table)} ALTER COLUMN {preparer.quote(column)} SET "
            "GENERATED BY DEFAULT"
        )

    def _insert(
        self, staged: sa.TableClause, columns: Sequence[str], *, skip_known_keys: bool
    ) -> sa.CursorResult[Any]:
        rows = sa.select(*(staged.c[column] for column in columns), literal_number(self._id))
        if skip_known_keys:
            rows = rows.where(~sa.exists().where(*self._same_key(staged)))
        return self._destination.inserter.insert_from([*columns, self._destination.id_name], rows)

    def _require_row_count(self, result: sa.CursorResult[Any], expected: int) -> None:
        if self._server.has_row_locks and self._server.rows_changed(result) != expected:
            raise _Raced

    def _same_key(self, staged: sa.TableClause) -> list[sa.ColumnElement[bool]]:
        return self._keyed.same_key(self._table, staged)

    def _select_keys(self, staged: sa.TableClause) -> sa.Select[Any]:
        return sa.select(*self._keyed.key_columns(staged))
