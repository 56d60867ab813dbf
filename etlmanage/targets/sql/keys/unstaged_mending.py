"""Mending where the server has no scratch tables: with the keys of one window in memory."""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import sqlalchemy as sa

from etlmanage.errors import ReplayRefused
from etlmanage.servers.portable.inserts import PortableInserter, Receiver, Row
from etlmanage.servers.portable.keys import Key, KeyedRows
from etlmanage.system.temporary import SpoolFile
from etlmanage.targets.base import MayAdd, Written
from etlmanage.targets.sql.destination import Destination
from etlmanage.values.rows.feeds import Feed

_IN_MEMORY = 2**21


class UnstagedCopiedRows:
    """One increment's rows in a table without `keys=`. See `CopiedRows`.

    The key may have no index, so Python compares the keys, which takes a fixed number of scans.
    That is exact only if the table gives a key back as it was given, so new ones are read back.
    """

    def __init__(self, to: Destination, key: Sequence[str], id: int) -> None:
        assert isinstance(to.inserter, PortableInserter)
        self._to, self._inserter, self._id = to, to.inserter, id
        self._fields = [to.field(name) for name in key]
        self._rows = KeyedRows(to.inserter, [field.name for field in self._fields], to.id)
        self._remembered: Collection[Key] = ()

    def add_lacking(self, feed: Feed, declared: sa.Table | None, may_add: MayAdd) -> Written:
        """See `Write.add_lacking`."""
        own, given, new = self._own_keys(), Counter[Key](), Counter[Key]()
        with SpoolFile(_IN_MEMORY) as waiting:

            def keep_lacking(names: list[str], rows: list[Row]) -> None:
                places = [names.index(field.name) for field in self._fields]
                keys = [self._rows.key_of(row[place] for place in places) for row in rows]
                given.update(keys)
                new.update(key for key in keys if key not in own)
                lacking = [row for key, row in zip(keys, rows, strict=True) if key not in own]
                pickle.dump((names, lacking), waiting)

            for _, send in self._to.parts(feed, declared, any_order=True):
                send(Receiver(self._to.name.name, keep_lacking), {})
            if not given:
                return Written(rows=0)
            if any(None in key for key in given):
                raise ReplayRefused("a row has NULL in the source's primary key")
            may_add(self._holders(given))
            if new:
                with self._to.refusing(self._to.table) as db, db.begin_nested():
                    for names, rows in _parts(waiting):
                        stamped = [(*row, self._id) for row in rows]
                        self._inserter.add([*names, self._to.id], stamped)
                    self._require_stored(own + new)
        return Written(rows=given.total(), added=new.total())

    def remember(self) -> None:
        self._remembered = [key for key in self._own_keys().elements() if None not in key]

    def count_forgotten(self) -> int:
        """How many of the rows that it had at `remember` it no longer has."""
        now = self._own_keys()
        return sum(1 for key in self._remembered if key not in now)

    def _own_keys(self) -> Counter[Key]:
        with self._to.load.own():
            return Counter(row.key for row in self._rows.scan(self._id))

    def _holders(self, keys: Collection[Key]) -> set[int | None]:
        with self._to.load.own():
            near = self._rows.scan_around(keys)
            return {row.holder for row in near if row.key in keys}

    def _require_stored(self, expected: Counter[Key]) -> None:
        if self._own_keys() != expected:
            key = ", ".join(field.name for field in self._fields)
            raise ReplayRefused(
                f"{self._to.name} stores {key} otherwise than the source has it, so it is not "
                "known which rows it lacks"
            )


def _parts(file: SpoolFile) -> Iterator[tuple[list[str], list[Row]]]:
    end = file.tell()
    file.seek(0)
    while file.tell() < end:
        yield pickle.load(file)
