"""`delete_missing()` where the server has scratch tables. It locks only what it deletes."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import sqlalchemy as sa

from etlmanage.ledger.rows import among
from etlmanage.model.batches import batches
from etlmanage.model.rows_taken import RowsTakenById
from etlmanage.targets.base import Choose, Key, Written
from etlmanage.targets.sql.foreign_keys import ForeignKeys
from etlmanage.targets.sql.keys.merging import (
    Keyed,
    number,
    rows_by_holder,
    takings_of,
    with_generations,
)
from etlmanage.values.rows.feeds import Feed

_IDS_AT_ONCE = 10_000
"""Each such statement may scan the table."""


class Missing:
    def __init__(self, keyed: Keyed) -> None:
        self._keyed, self._to = keyed, keyed.to
        self._columns = [*keyed.key, keyed.to.id]

    @contextmanager
    def chosen(
        self, feed: Feed, declared: sa.Table | None, choose: Choose
    ) -> Iterator[sa.TableClause | None]:
        """A scratch table with the key and increment of each row to delete, or None."""
        to, table, key = self._to, self._to.table, self._keyed.key
        holder, chosen = table.c[to.id], array("q")
        with to.scratch(key, is_indexed=True) as present:
            has_new_keys = self._add_new_keys(present, choose.new_keys)
            for _, send in to.parts(feed, declared, only=key):
                send(present, {})
            is_missing = self._keyed.lacking_from(present)(table)
            with to.load.own() as db:
                is_list_empty = not _has_keys_beyond(db, present, key, len(choose.new_keys))
                for some in batches(rows_by_holder(db, holder)):
                    choose.count(dict(some))
                for some in batches(rows_by_holder(db, holder, is_missing)):
                    chosen.extend(choose.among(dict(some), has_new_keys=has_new_keys))
            choose.confirm(is_list_empty=is_list_empty)
            if not chosen:
                yield None
                return
            with to.scratch(self._columns, is_indexed=True) as gone:
                rows = sa.select(*(table.c[name] for name in self._columns)).where(is_missing)
                with to.load.own() as db:
                    for ids in batches(chosen, _IDS_AT_ONCE):
                        theirs = rows.where(among(holder, ids))
                        db.execute(sa.insert(gone).from_select(self._columns, theirs))
                yield gone

    def delete(self, gone: sa.TableClause) -> Written:
        """A row that another increment has taken meanwhile stays."""
        to, table = self._to, self._to.table

        def matches(rows: sa.FromClause) -> sa.ColumnElement[bool]:
            return sa.and_(*self._keyed.same(rows, gone), rows.c[to.id] == gone.c[to.id])

        def is_gone(rows: sa.FromClause) -> sa.ColumnElement[bool]:
            return sa.exists().select_from(gone).where(matches(rows))

        with to.refusing(table) as db:
            deleted = self._keyed.holders(db, gone, matches(table))
            along = ForeignKeys(db, [to.name]).reached(to.name, self._columns, is_gone)
            to.inserter.delete_by_keys(gone, table, matches(table))
            taken = RowsTakenById(with_generations(db, deleted.plus(takings_of(along))))
        return Written(rows=deleted.rows, taken=taken)

    def _add_new_keys(self, present: sa.TableClause, keys: Sequence[Key]) -> bool:
        """False unless each finds its row, which a key that Python cannot hold exactly does not."""
        if not keys:
            return True
        names = self._keyed.key
        with self._to.load.own() as db:
            db.execute(sa.insert(present), [dict(zip(names, key, strict=True)) for key in keys])
            found = sa.select(sa.func.count()).where(*self._keyed.same(self._to.table, present))
            return db.scalar(found) == len(keys)


def _has_keys_beyond(db: sa.Connection, keys: sa.TableClause, key: list[str], known: int) -> bool:
    """Whether it has more than `known` keys. One with a NULL is none."""
    whole = sa.select(number(1)).where(*(keys.c[name].is_not(None) for name in key))
    return db.scalar(whole.limit(1).offset(known)) is not None
