"""Tables with a key, whose rows are updated in place and pass from one increment to another."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import sqlalchemy as sa

from etlmanage.errors import RowsRefused
from etlmanage.evidence import Taking, Takings
from etlmanage.ledger.rows import among, batches
from etlmanage.servers import server_of
from etlmanage.servers.inserts import PLACE
from etlmanage.targets.base import MOST_NEW_KEYS, Key, MayTake, Written
from etlmanage.targets.sql import receipts
from etlmanage.targets.sql.destination import Destination
from etlmanage.targets.sql.foreign_keys import Condition

_TRIES = 4
_PAGE = 10_000
NOBODY = 0
"""Stands for NULL as a row's increment."""


class _Raced(Exception):
    """Another transaction has committed one of the keys meanwhile."""


class Keyed:
    """One attempt's hold on such a table. In a replay it keeps the keys that are written again."""

    def __init__(self, to: Destination, key: Sequence[str], id: int) -> None:
        self.to, self._id = to, id
        self.key = [to.inserter.name(one) for one in to.key(key)]
        self.is_exact = self.is_whole = False
        """Whether keys that are spelled otherwise, and any two rows, are known to be others."""
        self.written: sa.TableClause | None = None

    def remember_keys(self, until: ExitStack) -> None:
        self.written = until.enter_context(self.to.scratch(self.key, is_indexed=True))

    def merge(self, staged: sa.TableClause, names: Sequence[str], may_take: MayTake) -> Written:
        """Insert the staged rows, or update those with their keys."""
        with self.to.refusing(staged) as db:
            rows = self._keep_last(db, staged, names)
            can_race = server_of(db).target.has_row_locks
            for tries_left in reversed(range(_TRIES if can_race else 1)):
                try:
                    with db.begin_nested() if can_race else nullcontext():
                        return self._merge(db, staged, names, rows, may_take)
                except (_Raced, sa.exc.IntegrityError) as error:
                    if not tries_left and not isinstance(error, _Raced):
                        raise
        raise RowsRefused(
            f"Rows for {self.to.name} did not arrive. If other transactions keep writing the same "
            "keys, run again. Else a trigger, a rule or a policy of the table holds them back."
        )

    def lacking_from(self, keys: sa.TableClause) -> Condition:
        return lambda rows: ~sa.exists().where(*self.same(rows, keys))

    def holders(self, db: sa.Connection, keys: sa.TableClause, *conditions: Any) -> Takings:
        """By increment, how many rows it has with these keys. They are now locked, and no other."""
        table = self.to.table
        holder = sa.func.coalesce(table.c[self.to.id], number(NOBODY))
        rows = sa.select(holder.label("id")).where(*self.same(table, keys), *conditions)
        rows = self.to.inserter.by_keys(rows, keys, table)
        if server_of(db).target.has_row_locks:
            rows = rows.with_for_update(of=table)
        counts = rows_by_holder(db, rows.subquery("held").c.id)
        return Takings((id, Taking(generation=0, rows=n)) for id, n in counts)

    def same(self, one: sa.FromClause, other: sa.FromClause) -> list[sa.ColumnElement[bool]]:
        as_key = self.to.inserter.as_key
        return [one.c[name] == as_key(name, other.c[name]) for name in self.key]

    def _keep_last(self, db: sa.Connection, staged: sa.TableClause, names: Sequence[str]) -> int:
        for name in (one for one in self.key if one not in names):
            raise RowsRefused(f"The rows for {self.to.name} lack its key {name!r}. Add it.")
        key = [self.to.inserter.as_key(name, staged.c[name]) for name in self.key]
        named = (one.label(name) for name, one in zip(self.key, key, strict=True))
        each = sa.select(*named, sa.func.count().label(PLACE)).group_by(*key).subquery()
        counts = (sa.func.count(each.c[name]) for name in self.key)
        keys, most, *filled = db.execute(
            sa.select(sa.func.count(), sa.func.max(each.c[PLACE]), *counts)
        ).one()
        for name, number in zip(self.key, filled, strict=True):
            if number < keys:
                raise RowsRefused(
                    f"A row for {self.to.name} has NULL in its key {name!r}, so it could never be "
                    "updated. Give it a value."
                )
        if (most or 0) > 1 and self.is_whole:
            raise self._merging()
        if (most or 0) > 1:
            age = sa.func.row_number().over(partition_by=key, order_by=staged.c[PLACE].desc())
            ranked = sa.select(staged.c[PLACE], age.label("age")).correlate(None).subquery()
            older = sa.select(ranked.c[PLACE]).where(ranked.c.age > 1)
            db.execute(sa.delete(staged).where(staged.c[PLACE].in_(older)))
        return int(keys)

    def _merging(self) -> RowsRefused:
        return RowsRefused(
            f"Two rows with different keys in the source would be one in {self.to.name}. Give "
            f"{', '.join(self.key)} a type that tells them apart there: a binary collation for "
            "text, a zone or more digits for a time."
        )

    def _merge(
        self,
        db: sa.Connection,
        staged: sa.TableClause,
        names: Sequence[str],
        rows: int,
        may_take: MayTake,
    ) -> Written:
        table, server = self.to.table, server_of(db).target
        holder, same, me = table.c[self.to.id], self.same(table, staged), number(self._id)
        held, later = self.holders(db, staged), set[int]()
        for some in batches(id for id in held if id not in (NOBODY, self._id)):
            later |= set(some).difference(may_take(set(some)))
        taken = Takings((id, taking) for id, taking in held.entries() if id not in later)
        updates, inserts = taken.rows, rows - held.rows
        added = inserts + updates - (held[self._id].rows if self._id in held else 0)
        new_keys = None if self.written is None else self._new_keys(db, staged, added, later)

        def check(result: sa.CursorResult[Any], expected: int) -> None:
            if server.has_row_locks and server.rows_changed(result) != expected:
                raise _Raced

        exactly = self.to.inserter.exactly
        folded = [name for name in self.key if held and exactly(name, table.c[name]) is not None]
        if folded and self.is_exact:
            pairs: Any = ((exactly(n, table.c[n]), exactly(n, staged.c[n])) for n in folded)
            other = sa.or_(*(old != new for old, new in pairs))
            if db.scalar(sa.select(sa.func.count()).where(*same, other)):
                raise self._merging()
        values = {name: staged.c[name] for name in names if name not in self.key or name in folded}
        # Only then, or a planner without statistics might begin with this condition.
        free = [holder.is_(None) | ~among(holder, later)] if later else []
        if updates:
            check(
                db.execute(sa.update(table).where(*same, *free).values({**values, holder: me})),
                updates,
            )
        new = sa.select(*(staged.c[name] for name in names), me)
        new = new.where(~sa.exists().where(*same)) if held else new
        # A table without a unique index may have a key twice, and then the numbers say nothing.
        if inserts > 0 or not server.has_row_locks:
            check(self.to.inserter.insert_from([*names, self.to.id], new), inserts)
        if self.written is not None:
            keys = sa.select(*(staged.c[name] for name in self.key))
            db.execute(sa.insert(self.written).from_select(self.key, keys))
        return Written(
            rows=inserts + updates,
            added=added,
            taken=Takings(with_generations(db, taken, but=self._id)),
            yielded_to=later,
            new_keys=new_keys,
        )

    def _new_keys(
        self, db: sa.Connection, staged: sa.TableClause, added: int, later: set[int]
    ) -> list[Key] | None:
        """Before the staged rows are merged, those of their keys that the increment will gain."""
        if added >= MOST_NEW_KEYS:
            return None
        if not added:
            return []
        table = self.to.table
        stays = among(table.c[self.to.id], [self._id, *later])
        keys = sa.select(*(staged.c[name] for name in self.key))
        gained = keys.where(~sa.exists().where(*self.same(table, staged), stays))
        return list(map(tuple, db.execute(gained)))


def rows_by_holder(
    db: sa.Connection, holder: sa.ColumnElement[Any], *conditions: Any
) -> Iterator[tuple[int, int]]:
    """Each increment with its number of rows, by rising id. In pages: not every driver streams."""
    counts = sa.select(holder, sa.func.count()).where(holder.is_not(None), *conditions)
    query = first = counts.group_by(holder).order_by(holder).limit(_PAGE)
    while True:
        page = db.execute(query).all()
        yield from ((int(id), rows) for id, rows in page)
        if len(page) < _PAGE:
            return
        query = first.where(holder > page[-1][0])


def with_generations(
    db: sa.Connection, taken: Takings, but: int = NOBODY
) -> Iterator[tuple[int, Taking]]:
    """From the receipts, which the ledger may lag behind. Rows without one were nobody's."""
    for some in batches(id for id in taken if id not in (NOBODY, but)):
        for id, generation in sorted(receipts.generations(db, some).items()):
            yield id, Taking(generation=max(generation, 1), rows=taken[id].rows)


def takings_of(rows: Mapping[int, int]) -> Takings:
    """Their generations are yet to be read."""
    return Takings((id, Taking(generation=0, rows=rows[id])) for id in sorted(rows))


def number(value: int) -> sa.ColumnElement[int]:
    return sa.literal_column(str(int(value)))
