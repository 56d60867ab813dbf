"""Rows of a table without `keys=`, told apart by the primary key of the source that they copy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from typing import Any

import sqlalchemy as sa

from etlmanage.errors import ReplayRefused
from etlmanage.targets.base import MayAdd, Written
from etlmanage.targets.sql.destination import Destination
from etlmanage.targets.sql.keys.merging import number
from etlmanage.values.rows.feeds import Feed


class CopiedRows:
    """One increment's rows in such a table, on a server with scratch tables."""

    def __init__(self, to: Destination, key: Sequence[str], id: int) -> None:
        self._to, self._id = to, id
        self._key = [to.inserter.name(to.field(name).name) for name in key]
        self._remembered: sa.TableClause | None = None
        self._until_counted = ExitStack()

    def add_lacking(self, feed: Feed, declared: sa.Table | None, may_add: MayAdd) -> Written:
        """See `Write.add_lacking`."""
        to, table = self._to, self._to.table
        parts = to.parts(feed, declared, any_order=True)
        if (first := next(parts, None)) is None:
            return Written(rows=0)
        names = first[0]
        with to.scratch(names) as staged:
            rows = sum(send(staged, {}) or 0 for _, send in chain([first], parts))
            with self._keys(staged) as given, to.load.own() as db:
                if db.scalar(_count(given).where(sa.or_(*(k.is_(None) for k in self._of(given))))):
                    raise ReplayRefused("a row has NULL in the source's primary key")
                holders = sa.select(table.c[to.id]).where(*self._same(table, given)).distinct()
                may_add({None if id is None else int(id) for id in db.scalars(holders)})
            with self._own_keys() as own, to.refusing(staged) as db:
                added = db.execute(self._lacking(_count(staged), staged, own)).scalar_one()
                new = sa.select(*(staged.c[name] for name in names), number(self._id))
                to.inserter.insert_from([*names, to.id], self._lacking(new, staged, own))
        return Written(rows=rows, added=added)

    def remember(self) -> None:
        self._remembered = self._until_counted.enter_context(self._own_keys())

    def count_forgotten(self) -> int:
        """How many of the rows that it had at `remember` it no longer has."""
        before = self._remembered
        assert before is not None
        with self._until_counted, self._own_keys() as now, self._to.load.own() as db:
            with_key = _count(before).where(*(key.is_not(None) for key in self._of(before)))
            return int(db.execute(self._lacking(with_key, before, now)).scalar_one())

    def _lacking(
        self, query: sa.Select[Any], rows: sa.TableClause, keys: sa.TableClause
    ) -> sa.Select[Any]:
        """Only those of its rows whose key is not among `keys`.

        Not by NOT EXISTS, whose answers MariaDB keeps by the collation of the row's values.
        """
        joined = query.outerjoin_from(rows, keys, sa.and_(*self._same(keys, rows)))
        return joined.where(self._of(keys)[0].is_(None))

    def _own_keys(self) -> AbstractContextManager[sa.TableClause]:
        table = self._to.table
        return self._keys(table, table.c[self._to.id] == self._id)

    @contextmanager
    def _keys(
        self, rows: sa.TableClause, *conditions: sa.ColumnElement[bool]
    ) -> Iterator[sa.TableClause]:
        """The keys of those rows, with an index, which the table itself may lack."""
        with self._to.scratch(self._key, is_indexed=True) as keys:
            with self._to.load.own() as db:
                selected = sa.select(*self._of(rows)).where(*conditions)
                db.execute(sa.insert(keys).from_select(self._key, selected))
            yield keys

    def _of(self, rows: sa.TableClause) -> list[sa.ColumnElement[object]]:
        return [rows.c[name] for name in self._key]

    def _same(self, one: sa.TableClause, other: sa.TableClause) -> list[sa.ColumnElement[bool]]:
        """Byte for byte too, or a collation would hide a late row behind one like it."""
        inserter, conditions = self._to.inserter, []
        for name in self._key:
            conditions.append(one.c[name] == inserter.as_key(name, other.c[name]))
            if (exact := inserter.exactly(name, one.c[name])) is not None:
                conditions.append(exact == inserter.exactly(name, other.c[name]))
        return conditions


def _count(rows: sa.TableClause) -> sa.Select[Any]:
    return sa.select(sa.func.count()).select_from(rows)
