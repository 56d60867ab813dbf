"""Tables with a key, whose rows are updated in place and pass from one increment to another."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import sqlalchemy as sa

from etlmanage.errors import RowsRefused
from etlmanage.ledger.rows import among
from etlmanage.model.batches import batches
from etlmanage.model.rows_taken import RowsTaken, RowsTakenById
from etlmanage.secrets.masking import mask
from etlmanage.servers import server_of
from etlmanage.servers.inserts import PLACE
from etlmanage.targets.base import MOST_NEW_KEYS, Key, MayTake, Written
from etlmanage.targets.sql import receipts
from etlmanage.targets.sql.destination import Destination
from etlmanage.targets.sql.foreign_keys import Condition
from etlmanage.values.rows.feeds import IsSameKey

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
        self.is_whole = False
        """Whether any two of the given rows have different keys in their source."""
        self.is_same_key: IsSameKey | None = None
        """Without it, the last spelling of a key wins."""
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

    def holders(self, db: sa.Connection, keys: sa.TableClause, *join: Any) -> RowsTakenById:
        """By increment, its rows that `join` ties to these keys. They are now locked, no other."""
        table = self.to.table
        holder = sa.func.coalesce(table.c[self.to.id], number(NOBODY))
        rows = sa.select(holder.label("id")).where(*join)
        rows = self.to.inserter.by_keys(rows, keys, table)
        if server_of(db).target.has_row_locks:
            rows = rows.with_for_update(of=table)
        counts = rows_by_holder(db, rows.subquery("held").c.id)
        return RowsTakenById((id, RowsTaken(generation=0, rows=n)) for id, n in counts)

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
        found = server.by_index(db, table, staged, self.key, rows) or same
        held, later = self.holders(db, staged, *found), set[int]()
        for some in batches(id for id in held if id not in (NOBODY, self._id)):
            later |= set(some).difference(may_take(set(some)))
        taken = RowsTakenById((id, taking) for id, taking in held.entries() if id not in later)
        updates, inserts = taken.rows, rows - held.rows
        added = inserts + updates - (held[self._id].rows if self._id in held else 0)
        new_keys = None if self.written is None else self._new_keys(db, staged, added, later)

        def check(result: sa.CursorResult[Any], expected: int) -> None:
            if server.has_row_locks and server.rows_changed(result) != expected:
                raise _Raced

        respelled = [name for name in self.key if held and self._is_respelled(db, staged, name)]
        # Only then, or a planner without statistics might begin with this condition.
        free = [holder.is_(None) | ~among(holder, later)] if later else []
        if updates:
            others = [name for name in names if name not in self.key]
            settable = self._settable(db, staged, others, *free)
            values = {name: staged.c[name] for name in (*respelled, *settable)}
            check(
                db.execute(sa.update(table).where(*found, *free).values({**values, holder: me})),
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
            taken=RowsTakenById(with_generations(db, taken, but=self._id)),
            yielded_to=later,
            new_keys=new_keys,
        )

    def _is_respelled(self, db: sa.Connection, staged: sa.TableClause, name: str) -> bool:
        """Whether a stored key has other bytes in that column. Raises if it is another row's."""
        old, new = self.to.table.c[name], staged.c[name]
        exact_old = self.to.inserter.exactly(name, old)
        if exact_old is None:
            return False
        differs = exact_old != self.to.inserter.exactly(name, new)
        pairs = sa.select(old, new).where(*self.same(self.to.table, staged), differs)
        if self.is_same_key is None:
            return db.execute(pairs.limit(1)).first() is not None
        spellings = {(first, second) for first, second in db.execute(pairs)}
        if not all(self.is_same_key(name, first, second) for first, second in spellings):
            raise self._merging()
        return bool(spellings)

    def _settable(
        self, db: sa.Connection, staged: sa.TableClause, names: Sequence[str], *conditions: Any
    ) -> list[str]:
        """Those of the columns that an UPDATE may set. Raises if another one would change."""
        table = self.to.table
        fixed = [name for name in names if self.to.field(name).is_fixed]
        keys = sa.select(*(staged.c[name] for name in self.key))
        keys = keys.where(*self.same(table, staged), *conditions).limit(1)
        for name in fixed:
            if key := db.execute(
                keys.where(table.c[name].is_distinct_from(staged.c[name]))
            ).first():
                shown = ", ".join(f"{n}={value!r}" for n, value in zip(self.key, key, strict=True))
                preparer = db.dialect.identifier_preparer
                raise RowsRefused(
                    f"{self.to.name} cannot take column {name} of the row ({mask(shown)}): it has "
                    "another number now, and the column is GENERATED ALWAYS. Run: ALTER TABLE "
                    f"{preparer.format_table(table)} ALTER COLUMN {preparer.quote(name)} SET "
                    "GENERATED BY DEFAULT"
                )
        return [name for name in names if name not in fixed]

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
    db: sa.Connection, taken: RowsTakenById, but: int = NOBODY
) -> Iterator[tuple[int, RowsTaken]]:
    """From the receipts, which the ledger may lag behind. Rows without one were nobody's."""
    for some in batches(id for id in taken if id not in (NOBODY, but)):
        for id, generation in sorted(receipts.generations(db, some).items()):
            yield id, RowsTaken(generation=max(generation, 1), rows=taken[id].rows)


def takings_of(rows: Mapping[int, int]) -> RowsTakenById:
    """Their generations are yet to be read."""
    return RowsTakenById((id, RowsTaken(generation=0, rows=rows[id])) for id in sorted(rows))


def number(value: int) -> sa.ColumnElement[int]:
    return sa.literal_column(str(int(value)))
