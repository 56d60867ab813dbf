"""SQLite as a source: one writer at a time, and times kept as text."""

from __future__ import annotations

import math
import sqlite3
from datetime import datetime
from typing import Any
from uuid import uuid4

from sqlalchemy import (
    ColumnClause,
    ColumnElement,
    Connection,
    Date,
    DateTime,
    Integer,
    Select,
    TableClause,
    Text,
    cast,
    func,
    inspect,
    select,
    text,
    type_coerce,
)
from sqlalchemy.types import NullType

from etlmanage.servers.conditions import days_around
from etlmanage.servers.probe import CannotTell, ColumnFacts, OpenWork, Probe, Shape, table_columns
from etlmanage.servers.sqlite import iso_text, rowids

_HAS_SEQUENCES = "SELECT 1 FROM sqlite_master WHERE name = 'sqlite_sequence'"
_LAST_ID = "SELECT seq FROM sqlite_sequence WHERE name = ? COLLATE NOCASE"
_DECLARED = ((DateTime, Shape.NAIVE), (Date, Shape.DATE), (Integer, Shape.INTEGER))


def _spelled(value: object) -> str | None:
    if isinstance(value, str):
        return "'{}'".format(value.replace("'", "''"))
    if isinstance(value, bytes):
        return f"x'{value.hex()}'"
    return None if value is None else str(value).replace("inf", "9e999")


class ServerProbe(Probe):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._highest: object = None
        self._versions: set[int] = set()

    def clock(self) -> datetime:
        [(text,)] = self.rows("SELECT strftime('%Y-%m-%d %H:%M:%f+00:00', 'now')")
        return datetime.fromisoformat(text)

    def facts(self, column: ColumnElement[Any], *, numbers: bool) -> ColumnFacts:
        # Numbers sort before text, and text before blobs, so the extremes show mixed types.
        low, high = ends = [self._extreme(end, column) for end in (func.min, func.max)]
        if high is None:
            shape = self._declared(column) if isinstance(column, ColumnClause) else Shape.EMPTY
            # Many programs keep numbers in a column that is declared as a time.
            return ColumnFacts(Shape.EMPTY if numbers else shape)
        if isinstance(high, (int, float)) or (numbers and isinstance(low, (int, float))):
            odd = (one for one in ends if not isinstance(one, (int, float)) or math.isinf(one))
            shape = Shape.FRACTIONAL if float in map(type, ends) else Shape.INTEGER
            stray = _spelled(next(odd, None))
            return ColumnFacts(shape, stray=stray, reuses_ids=rowids.are_reused(self, column))
        raw = type_coerce(column, NullType())
        first, last = map(iso_text.spelling, ends)
        if not first or not last:
            dated = self.value(
                select(func.length(raw)).where(raw.op("GLOB")(iso_text.ANY_DATE)).limit(1)
            )
            return ColumnFacts(Shape.OTHER, stray=dated and _spelled(high if first else low))
        stray = _spelled(self._no_date(raw, int(first["year"]), int(last["year"])))
        timed = [one for one in (first, last) if one["hour"]]
        if not timed:
            return ColumnFacts(Shape.DATE, stray=stray)
        shape = Shape.AWARE if timed[-1]["zone"] else Shape.NAIVE
        return ColumnFacts(shape, max(map(iso_text.resolution, timed)), stray=stray)

    def stray_between(
        self, column: ColumnElement[Any], start: datetime, end: datetime
    ) -> str | None:
        raw, (first, last) = type_coerce(column, NullType()), days_around(start, end)
        # The limit keeps SQLite from testing each row, where many have the same value.
        values = select(raw.label("value")).where(raw >= first, raw < last).distinct().limit(-1)
        return _spelled(self._malformed(values.subquery().c.value))

    def primary_key(self, table: TableClause) -> list[str]:
        """Unlike SQLAlchemy's reflection, this takes the name in any letter case."""
        query = "SELECT name FROM pragma_table_info(?, ?) WHERE pk ORDER BY pk"
        return [name for (name,) in self.rows(query, (table.name, table.schema))]

    def next_id(self, column: ColumnClause[Any]) -> int | None:
        table: Any = column.table
        is_key = [one.lower() for one in self.primary_key(table)] == [column.name.lower()]
        if table.schema or not is_key or not self.rows(_HAS_SEQUENCES):
            return None
        return next((last + 1 for (last,) in self.rows(_LAST_ID, (table.name,))), None)

    def check(self, column: ColumnElement[Any], *, ids: bool) -> None:
        self._highest = self._extreme(func.max, column)

    def open_work(self, *, ids: bool) -> list[OpenWork]:
        # The one writer's ids lie above all that are committed. And any commit shows that the
        # writer has changed: a later run sees one by the highest value, this run by data_version,
        # which moves once without a commit when a writer restarts the write-ahead log.
        if ids or not self._has_writer() or len(self._versions) > 2:
            return []
        return [OpenWork(token=f"writer after {self._highest}", description="the file's writer")]

    def _has_writer(self) -> bool:
        driver: Any = self.connection.connection.driver_connection
        [(wait,)] = driver.execute("PRAGMA busy_timeout")
        driver.execute("PRAGMA busy_timeout = 50")
        try:
            self._versions.update(*driver.execute("PRAGMA data_version"))
            driver.execute("BEGIN IMMEDIATE")
            # A write that is rolled back, because on a read-only file BEGIN passes without a lock.
            [(same,)] = driver.execute("PRAGMA user_version")
            driver.execute(f"PRAGMA user_version = {same}")
        except sqlite3.OperationalError as error:
            if "locked" in str(error):
                return True
            raise CannotTell(f"only who may write can look for another writer ({error})") from None
        finally:
            driver.rollback()
            driver.execute(f"PRAGMA busy_timeout = {wait}")
        return False

    def _no_date(self, raw: ColumnElement[Any], year: int, last_year: int) -> object:
        """A value that does not begin with a date. An index is asked for what lies between days."""
        if self._scans(select(raw).where(raw >= "1", raw < "2")):
            return self._malformed(raw)
        while True:
            listed = text(f"VALUES {', '.join(map(str, iso_text.gaps(year)))}")
            gap = listed.columns(ColumnClause("column1"), ColumnClause("column2")).subquery()
            found = select(raw).where(raw >= gap.c.column1, raw < gap.c.column2).correlate(gap)
            query = select(func.min(found.limit(1).scalar_subquery())).select_from(gap)
            if (stray := self.value(query)) is not None or year >= last_year:
                return stray
            later = self.value(select(func.min(raw)).where(raw >= f"{year + 1:04}-01-01"))
            if not (spelled := iso_text.spelling(later)):
                return later
            year = int(spelled["year"])

    def _malformed(self, raw: ColumnElement[Any]) -> object:
        unusual = select(cast(raw, Text)).where(iso_text.is_unusual(raw))
        try:
            with self.connection.scalars(unusual) as values:
                odd = (one for one in values if one is not None and not iso_text.spelling(one))
                return next(odd, None)
        finally:
            self.connection.rollback()

    def _scans(self, query: Select[Any]) -> bool:
        """Whether no index serves a query for a range."""
        compiled = query.compile(self.connection, compile_kwargs={"render_postcompile": True})
        unbound = (None,) * len(compiled.positiontup or ())
        # Each text is new, or the driver would keep a plan from before the index was dropped.
        explain = f"EXPLAIN QUERY PLAN {compiled} -- {uuid4()}"
        plan = " ".join(step[-1] for step in self.rows(explain, unbound))
        return "SCAN " in plan or not (">?" in plan and "<?" in plan)

    def _extreme(self, end: Any, column: ColumnElement[Any]) -> object:
        return self.value(select(end(type_coerce(column, NullType()))))

    def _declared(self, column: ColumnElement[Any]) -> Shape:
        for one in table_columns(column)[:1]:
            table: Any = one.table
            for found in inspect(self.connection).get_columns(table.name, table.schema):
                if found["name"].lower() == one.name.lower():
                    return next(
                        (s for kind, s in _DECLARED if isinstance(found["type"], kind)), Shape.EMPTY
                    )
        return Shape.EMPTY
