"""Rows of a table without `keys=`, told apart by the primary key of the source that they copy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from typing import Any

import sqlalchemy as sa

from etlmanage.errors import ReplayRefused
from etlmanage.targets.base_write import MayAdd, Written
from etlmanage.targets.sql.destination import Destination
from etlmanage.targets.sql.scratch import scratch_table
from etlmanage.targets.sql.tables import literal_number
from etlmanage.values.rows.feeds import Feed


class CopiedRows:
    """One increment's rows in such a table, on a server with scratch tables."""

    def __init__(self, destination: Destination, key: Sequence[str], increment_id: int) -> None:
        self._destination = destination
        self._load = destination.load
        self._id = increment_id
        self._key = [destination.inserter.name(destination.field(name).name) for name in key]
        self._remembered: sa.TableClause | None = None
        self._until_counted = ExitStack()

    def add_lacking(self, feed: Feed, declared: sa.Table | None, may_add: MayAdd) -> Written:
        """See `Write.add_lacking`."""
        parts = self._destination.parts(feed, declared, any_order=True)
        first = next(parts, None)
        if first is None:
            return Written(rows=0)
        with scratch_table(self._destination, first.columns) as staged:
            rows = 0
            for part in chain([first], parts):
                rows += part.send(staged, {}) or 0
            self._require_may_add(staged, may_add)
            added = self._insert_lacking(staged, first.columns)
        return Written(rows=rows, added=added)

    def remember(self) -> None:
        """Note the increment's keys, for `count_forgotten`."""
        self._remembered = self._until_counted.enter_context(self._own_keys())

    def count_forgotten(self) -> int:
        """Count the rows that the increment had at `remember`, and no longer has."""
        before = self._remembered
        assert before is not None
        has_no_null = [column.is_not(None) for column in self._key_columns(before)]
        with self._until_counted, self._own_keys() as now, self._load.unguarded() as connection:
            count = self._not_among(now, _count(before).where(*has_no_null), before)
            return int(connection.execute(count).scalar_one())

    def _require_may_add(self, staged: sa.TableClause, may_add: MayAdd) -> None:
        """Raise ReplayRefused for a NULL in a key, or if `may_add` objects to the keys' holders."""
        destination = self._destination
        with self._indexed_keys(staged) as keys, self._load.unguarded() as connection:
            has_null = sa.or_(*(column.is_(None) for column in self._key_columns(keys)))
            if connection.scalar(_count(keys).where(has_null)):
                raise ReplayRefused("a row has NULL in the source's primary key")
            holders = sa.select(destination.holder).where(*self._same_key(destination.table, keys))
            ids = connection.scalars(holders.distinct())
            may_add({None if id is None else int(id) for id in ids})

    def _insert_lacking(self, staged: sa.TableClause, columns: list[str]) -> int:
        """Insert the staged rows whose keys the increment lacks. Returns their number."""
        destination = self._destination
        with self._own_keys() as own_keys, destination.refusing(staged) as connection:
            count = self._not_among(own_keys, _count(staged), staged)
            added: int = connection.execute(count).scalar_one()
            rows = sa.select(*(staged.c[name] for name in columns), literal_number(self._id))
            lacking = self._not_among(own_keys, rows, staged)
            destination.inserter.insert_from([*columns, destination.id_name], lacking)
        return added

    def _not_among(
        self, keys: sa.TableClause, query: sa.Select[Any], table: sa.TableClause
    ) -> sa.Select[Any]:
        """Narrow a query on `table` to the rows whose key is not among `keys`.

        It avoids NOT EXISTS, whose answers MariaDB keeps by the collation of the row's values.
        """
        joined = query.outerjoin_from(table, keys, sa.and_(*self._same_key(keys, table)))
        return joined.where(self._key_columns(keys)[0].is_(None))

    def _own_keys(self) -> AbstractContextManager[sa.TableClause]:
        return self._indexed_keys(self._destination.table, self._destination.holder == self._id)

    @contextmanager
    def _indexed_keys(
        self, table: sa.TableClause, *conditions: sa.ColumnElement[bool]
    ) -> Iterator[sa.TableClause]:
        """Copy the keys of those rows to a scratch table with an index, which `table` may lack."""
        with scratch_table(self._destination, self._key, is_indexed=True) as keys:
            with self._load.unguarded() as connection:
                selected = sa.select(*self._key_columns(table)).where(*conditions)
                connection.execute(sa.insert(keys).from_select(self._key, selected))
            yield keys

    def _key_columns(self, table: sa.TableClause) -> list[sa.ColumnElement[object]]:
        return [table.c[name] for name in self._key]

    def _same_key(
        self, left: sa.TableClause, right: sa.TableClause
    ) -> list[sa.ColumnElement[bool]]:
        """Return the conditions that join two tables by the key.

        They compare byte for byte too, or a collation would hide a late row behind one like it.
        """
        inserter = self._destination.inserter
        conditions = []
        for name in self._key:
            conditions.append(left.c[name] == inserter.as_key(name, right.c[name]))
            exact_left = inserter.as_exact_bytes(name, left.c[name])
            if exact_left is not None:
                conditions.append(exact_left == inserter.as_exact_bytes(name, right.c[name]))
        return conditions


def _count(table: sa.TableClause) -> sa.Select[Any]:
    return sa.select(sa.func.count()).select_from(table)
