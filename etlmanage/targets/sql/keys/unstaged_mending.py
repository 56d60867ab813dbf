"""Mending where the server has no scratch tables: with the keys of one window in memory."""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import sqlalchemy as sa

from etlmanage.errors import ReplayRefused
from etlmanage.servers.portable.inserts import CallbackTable, PortableInserter, Row
from etlmanage.servers.portable.keys import Key, KeyedRows
from etlmanage.system.temporary import SpoolFile
from etlmanage.targets.base_write import MayAdd, Written
from etlmanage.targets.sql.destination import Destination
from etlmanage.values.rows.feeds import Feed

_IN_MEMORY = 2**21


class UnstagedCopiedRows:
    """One increment's rows in a table without `keys=`. See `CopiedRows`.

    The key may have no index, so Python compares the keys, which takes a fixed number of scans.
    That is exact only if the table gives a key back as it was given, so new ones are read back.
    """

    def __init__(self, destination: Destination, key: Sequence[str], increment_id: int) -> None:
        assert isinstance(destination.inserter, PortableInserter)
        self._destination = destination
        self._inserter = destination.inserter
        self._id = increment_id
        self._key = [destination.field(name).name for name in key]
        self._rows = KeyedRows(destination.inserter, self._key, destination.id_name)
        self._remembered: Collection[Key] = ()

    def add_lacking(self, feed: Feed, declared: sa.Table | None, may_add: MayAdd) -> Written:
        """See `Write.add_lacking`."""
        own_keys = self._own_keys()
        given_keys: Counter[Key] = Counter()
        new_keys: Counter[Key] = Counter()
        with SpoolFile(_IN_MEMORY) as spool:

            def spool_lacking(columns: list[str], rows: list[Row]) -> None:
                places = [columns.index(name) for name in self._key]
                keys = [self._rows.key_of(row[place] for place in places) for row in rows]
                given_keys.update(keys)
                new_keys.update(key for key in keys if key not in own_keys)
                lacking = [row for key, row in zip(keys, rows, strict=True) if key not in own_keys]
                pickle.dump((columns, lacking), spool)

            for part in self._destination.parts(feed, declared, any_order=True):
                part.send(CallbackTable(self._destination.name.name, spool_lacking), {})
            if not given_keys:
                return Written(rows=0)
            if any(None in key for key in given_keys):
                raise ReplayRefused("a row has NULL in the source's primary key")
            may_add(self._holders(given_keys))
            if new_keys:
                self._insert_spooled(spool, expected_keys=own_keys + new_keys)
        return Written(rows=given_keys.total(), added=new_keys.total())

    def remember(self) -> None:
        """Note the increment's keys, for `count_forgotten`."""
        self._remembered = [key for key in self._own_keys().elements() if None not in key]

    def count_forgotten(self) -> int:
        """Count the rows that the increment had at `remember`, and no longer has."""
        own_keys = self._own_keys()
        return sum(1 for key in self._remembered if key not in own_keys)

    def _own_keys(self) -> Counter[Key]:
        with self._destination.load.unguarded():
            return Counter(row.key for row in self._rows.scan(self._id))

    def _holders(self, keys: Collection[Key]) -> set[int | None]:
        with self._destination.load.unguarded():
            candidates = self._rows.scan_around(keys)
            return {row.holder for row in candidates if row.key in keys}

    def _insert_spooled(self, spool: SpoolFile, *, expected_keys: Counter[Key]) -> None:
        """Insert the rows, and undo that unless the increment then has exactly these keys."""
        destination = self._destination
        with destination.refusing(destination.table) as connection, connection.begin_nested():
            for columns, rows in _read_spool(spool):
                stamped = [(*row, self._id) for row in rows]
                self._inserter.add([*columns, destination.id_name], stamped)
            if self._own_keys() != expected_keys:
                raise ReplayRefused(
                    f"{destination.name} stores {', '.join(self._key)} otherwise than the source "
                    "has it, so it is not known which rows it lacks"
                )


def _read_spool(spool: SpoolFile) -> Iterator[tuple[list[str], list[Row]]]:
    end = spool.tell()
    spool.seek(0)
    while spool.tell() < end:
        yield pickle.load(spool)
