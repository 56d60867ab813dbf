"""A mirrored table as the source has it: its shape, its hashes and its rows."""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Collection, Container, Iterator, Sequence
from contextlib import ExitStack, closing
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from itertools import compress
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from etlmanage.db import Database
from etlmanage.errors import SourceError, UsageError
from etlmanage.mirror.hashes import HashFile, HashSorter, hashes_of
from etlmanage.mirror.tables import ROW_HASH, MirroredTable
from etlmanage.model.batches import batches
from etlmanage.model.wording import counted
from etlmanage.servers import verbatim
from etlmanage.servers.definitions import INCREMENT_ID
from etlmanage.servers.snapshots import HashingSnapshot, Relation, Snapshot, Totals
from etlmanage.system.temporary import SpoolFile
from etlmanage.targets.sql.own.tables import INT64, Shape
from etlmanage.values.rows.feeds import Columns
from etlmanage.values.shortcuts import kinds_in
from etlmanage.values.types import DOUBLE, ColumnType, Family

_PREFIX = "source_"
_MOST_SCANS = 8
"""If the wanted hashes fill more lists than this, all rows are fetched, and chosen afterwards."""
_SPOOL_MEMORY = 2**21
_TYPE_BY_KINDS: list[tuple[set[type], ColumnType]] = [
    ({bool}, ColumnType(family=Family.BOOLEAN)),
    ({int}, INT64),
    ({int, float}, ColumnType(family=Family.FLOAT, precision=DOUBLE)),
    ({int, float, Decimal}, ColumnType(family=Family.DECIMAL)),
    ({bytes}, ColumnType(family=Family.BYTES)),
    ({UUID}, ColumnType(family=Family.UUID)),
    ({date}, ColumnType(family=Family.DATE)),
    ({datetime}, ColumnType(family=Family.TIMESTAMP)),
    ({time}, ColumnType(family=Family.TIME)),
    ({timedelta}, ColumnType(family=Family.INTERVAL)),
]
"""For a column that has no type: the first of these that holds all of its values, or else text."""


class Original(ExitStack):
    """The table in one snapshot. Its temporary files last until the end of its `with` block.

    Rows are given with their hash as the first column. This class has the server make the hashes.
    """

    def __init__(self, database: Database, snapshot: Snapshot, table: MirroredTable) -> None:
        super().__init__()
        self.database = database
        self.snapshot = snapshot
        self.table = table
        with database.explained():
            self.all_columns = _columns_of(snapshot, table)
            key = snapshot.primary_key(table.origin) if isinstance(table.origin, Relation) else []
        self.columns = _without_excluded(self.all_columns, table)
        """The types of the columns that are copied, by their names in the source."""
        self.names = {name: _name_in_target(name, self.columns) for name in self.columns}
        """Their names in the target."""
        self._key = [self.names[name] for name in key] if set(key) <= set(self.columns) else []
        with database.explained():
            self.enter_context(snapshot.steady_texts(table.origin, self.columns))

    def shape(self, target: Database) -> Shape:
        columns = {self.names[name]: kind for name, kind in self.columns.items()}
        return Shape(columns=columns, key=self._key)

    def count(self) -> int:
        query = self.snapshot.select(self.table.origin, sa.func.count())
        with self.database.explained():
            return int(self.snapshot.connection.execute(query).scalar_one())

    def totals(self) -> Totals:
        aggregates = map(verbatim.expression, self._server.totals_sql(self._hash_sql))
        query = self.snapshot.select(self.table.origin, *aggregates)
        with self.database.explained():
            return self._server.read_totals(self.snapshot.connection.execute(query).one())

    def hashes(self) -> HashFile:
        query = self.snapshot.select(self.table.origin, self._hash_column)
        with self.database.explained():
            return self.enter_context(HashFile(self._server.sorted_hashes(query)))

    def queries(self, wanted: HashFile | None) -> Iterator[tuple[sa.Select[Any], HashFile | None]]:
        """Queries for the wanted rows or else all, each with the hashes to choose its rows by."""
        columns = self._server.labelled(list(self.columns))
        query = self.snapshot.select(self.table.origin, self._hash_column, *columns)
        with self.database.explained():
            most_listed = self._server.most_listed()
        if wanted is None or len(wanted) > _MOST_SCANS * most_listed:
            yield query, wanted
            return
        for listed in batches(wanted, most_listed):
            is_listed = verbatim.expression(self._server.is_among(self._hash_sql, listed))
            yield query.where(is_listed), None

    def portions(self, wanted: HashFile | None) -> Iterator[Columns]:
        """The wanted rows or else all, some at a time."""
        for query, chosen in self.queries(wanted):
            with self.database.explained():
                reader = self._server.read(query, [INT64, *self.columns.values()])
                with closing(reader):
                    yield from _chosen(reader.portions(), chosen)

    def spooled(self, portions: Iterator[Columns]) -> Spool:
        spool = Spool(self.enter_context(SpoolFile(_SPOOL_MEMORY)))
        for portion in portions:
            spool.add(portion)
        return spool

    @property
    def _server(self) -> HashingSnapshot:
        assert isinstance(self.snapshot, HashingSnapshot)
        return self.snapshot

    @cached_property
    def _hash_sql(self) -> str:
        columns = [(self.names[name], name, kind) for name, kind in self.columns.items()]
        return self._server.hash_sql(columns)

    @property
    def _hash_column(self) -> sa.ColumnElement[Any]:
        return verbatim.expression(self._hash_sql).label("h")


class HashedInPython(Original):
    """The table of a server that cannot hash. The rows that were hashed wait in a file."""

    _spool: Spool | None = None

    def shape(self, target: Database) -> Shape:
        shape = super().shape(target)
        untyped = [name for name, kind in self.columns.items() if kind.family is Family.OTHER]
        if not untyped or self.database.server is target.server:
            return shape
        by_values = {self.names[name]: kind for name, kind in self._types_by_values(untyped)}
        return Shape(columns={**shape.columns, **by_values}, key=shape.key)

    def _types_by_values(self, names: Sequence[str]) -> Iterator[tuple[str, ColumnType]]:
        """Read these columns, to learn which type holds their values. One of NULLs is left out."""
        kinds: dict[str, set[type]] = {name: set() for name in names}
        zoned: set[str] = set()
        for portion in self._read(names):
            for name, values in zip(names, portion, strict=True):
                kinds[name] |= kinds_in(values)
                if kinds[name] & {datetime, time} and any(getattr(v, "tzinfo", 0) for v in values):
                    zoned.add(name)
        for name in filter(kinds.get, names):
            kind = next((kind for held, kind in _TYPE_BY_KINDS if kinds[name] <= held), None)
            if name in zoned:
                is_instant = kind and kind.family is Family.TIMESTAMP
                kind = ColumnType(family=Family.INSTANT) if is_instant else None
            yield name, kind or ColumnType(family=Family.TEXT)

    def totals(self) -> Totals:
        rows = hash_sum = 0
        for hashes, *_ in self._hashed():
            rows += len(hashes)
            hash_sum += sum(hashes)
        return Totals(rows=rows, hash_sum=hash_sum)

    def hashes(self) -> HashFile:
        sorter = self.enter_context(HashSorter())
        self._spool = self.spooled(iter(()))
        for portion in self._hashed():
            sorter.add(portion[0])
            self._spool.add(portion)
        return sorter.sorted()

    def queries(self, wanted: HashFile | None) -> Iterator[tuple[sa.Select[Any], HashFile | None]]:
        return iter(())

    def portions(self, wanted: HashFile | None) -> Iterator[Columns]:
        return _chosen(self._spool.portions() if self._spool else self._hashed(), wanted)

    def _hashed(self) -> Iterator[Columns]:
        names = list(self.names.values())
        for portion in self._read(list(self.columns)):
            yield [hashes_of(names, portion), *portion]

    def _read(self, names: Sequence[str]) -> Iterator[Columns]:
        columns = {name: self.columns[name] for name in names}
        with self.database.explained():
            with closing(self.snapshot.reader(self.table.origin, columns)) as reader:
                yield from reader.portions()


def original_of(database: Database, snapshot: Snapshot, table: MirroredTable) -> Original:
    kind = Original if isinstance(snapshot, HashingSnapshot) else HashedInPython
    return kind(database, snapshot, table)


class Spool:
    """Portions of rows in a temporary file."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._count = 0

    def add(self, portion: Columns) -> None:
        pickle.dump(portion, self._file)
        self._count += 1

    def portions(self) -> Iterator[Columns]:
        self._file.seek(0)
        for _ in range(self._count):
            yield pickle.load(self._file)


def _chosen(portions: Iterator[Columns], hashes: Container[int] | None) -> Iterator[Columns]:
    """Keep only the rows that have one of these hashes, if any are given."""
    if hashes is None:
        yield from portions
        return
    for portion in portions:
        is_chosen = [hash in hashes for hash in portion[0]]
        if any(is_chosen):
            yield [list(compress(values, is_chosen)) for values in portion]


def _columns_of(snapshot: Snapshot, table: MirroredTable) -> dict[str, ColumnType]:
    columns = snapshot.columns(table.origin)
    for name, count in Counter(name for name, _ in columns).items():
        if count > 1 or not name:
            raise UsageError(
                f"The query for {table.name} has {counted(count, 'column')} called {name!r}. "
                "Give each a name of its own."
            )
    return dict(columns)


def _without_excluded(
    columns: dict[str, ColumnType], table: MirroredTable
) -> dict[str, ColumnType]:
    for name in table.excluded:
        if name not in columns:
            raise SourceError(
                f"The excluded column {name} of {table.name} has just been renamed or dropped. "
                "Nothing was copied. Correct the exclusion."
            )
    copied = {name: kind for name, kind in columns.items() if not table.excludes(name)}
    if not copied:
        raise UsageError(f"{table.name} has no column to copy. Exclude the table.")
    return copied


def _name_in_target(name: str, all_names: Collection[str]) -> str:
    """Prefix a name that the mirror needs: for its own columns, or for one that has the prefix."""
    lower_names = {other.lower() for other in all_names}
    needed = name.lower()
    while needed.startswith(_PREFIX) and needed.removeprefix(_PREFIX) in lower_names:
        needed = needed.removeprefix(_PREFIX)
    return _PREFIX + name if needed in (INCREMENT_ID, ROW_HASH) else name
