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
_SHAPE_BY_DECLARED_TYPE = {DateTime: Shape.NAIVE, Date: Shape.DATE, Integer: Shape.INTEGER}


class SqliteProbe(Probe):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._highest_at_check: object = None
        self._data_versions: set[int] = set()
        """Each value of `PRAGMA data_version` that this probe has read."""

    def clock(self) -> datetime:
        [(now,)] = self.rows("SELECT strftime('%Y-%m-%d %H:%M:%f+00:00', 'now')")
        return datetime.fromisoformat(now)

    def facts(self, column: ColumnElement[Any], *, numbers: bool) -> ColumnFacts:
        # Numbers sort before text, and text before blobs, so the extremes show mixed types.
        lowest = self.value(select(func.min(_as_stored(column))))
        highest = self.value(select(func.max(_as_stored(column))))
        if highest is None:
            shape = self._declared_shape(column)
            # Many programs keep numbers in a column that is declared as a time.
            return ColumnFacts(shape=Shape.EMPTY if numbers else shape)
        if _is_number(highest) or (numbers and _is_number(lowest)):
            return self._facts_of_numbers(column, lowest, highest)
        return self._facts_of_times(_as_stored(column), lowest, highest)

    def _facts_of_numbers(
        self, column: ColumnElement[Any], lowest: Any, highest: Any
    ) -> ColumnFacts:
        extremes = (lowest, highest)
        has_fractions = any(isinstance(value, float) for value in extremes)
        strays = [value for value in extremes if not _is_number(value) or math.isinf(value)]
        return ColumnFacts(
            shape=Shape.FRACTIONAL if has_fractions else Shape.INTEGER,
            stray=_as_sql(strays[0]) if strays else None,
            reuses_ids=rowids.are_reused(self, column),
        )

    def _facts_of_times(self, stored: ColumnElement[Any], lowest: Any, highest: Any) -> ColumnFacts:
        first = iso_text.parse(lowest)
        last = iso_text.parse(highest)
        if not first or not last:
            # A value is a stray only in a column that otherwise holds dates.
            no_time = highest if first else lowest
            stray = _as_sql(no_time) if self._has_any_date(stored) else None
            return ColumnFacts(shape=Shape.OTHER, stray=stray)

        stray = _as_sql(self._find_non_date(stored, int(first["year"]), int(last["year"])))
        with_time_of_day = [parts for parts in (first, last) if parts["hour"]]
        if not with_time_of_day:
            return ColumnFacts(shape=Shape.DATE, stray=stray)
        latest = with_time_of_day[-1]
        return ColumnFacts(
            shape=Shape.AWARE if latest["zone"] else Shape.NAIVE,
            resolution=max(iso_text.resolution(parts) for parts in with_time_of_day),
            stray=stray,
        )

    def stray_between(
        self, column: ColumnElement[Any], start: datetime, end: datetime
    ) -> str | None:
        stored = _as_stored(column)
        first_day, end_day = days_around(start, end)
        in_range = select(stored.label("value")).where(stored >= first_day, stored < end_day)
        # The limit keeps SQLite from testing each row, where many have the same value.
        values = in_range.distinct().limit(-1).subquery()
        return _as_sql(self._find_malformed(values.c.value))

    def primary_key(self, table: TableClause) -> list[str]:
        # Unlike SQLAlchemy's reflection, this takes the table's name in any letter case.
        query = "SELECT name FROM pragma_table_info(?, ?) WHERE pk ORDER BY pk"
        return [name for (name,) in self.rows(query, (table.name, table.schema))]

    def next_id(self, column: ColumnClause[Any]) -> int | None:
        table: Any = column.table
        key = [name.lower() for name in self.primary_key(table)]
        if table.schema or key != [str(column.name).lower()] or not self.rows(_HAS_SEQUENCES):
            return None
        rows = self.rows(_LAST_ID, (table.name,))
        return rows[0][0] + 1 if rows else None

    def check_horizon_is_visible(self, column: ColumnElement[Any], *, ids: bool) -> None:
        self._highest_at_check = self.value(select(func.max(_as_stored(column))))

    def open_work(self, *, ids: bool) -> list[OpenWork]:
        if ids:  # the one writer's ids lie above all that are committed
            return []
        if not self._has_writer():
            return []
        # Any commit shows that the writer has changed. A later run sees one by the highest value,
        # which is in the token. This run sees one by data_version, which also moves once without a
        # commit, when a writer restarts the write-ahead log.
        has_seen_commit = len(self._data_versions) > 2
        if has_seen_commit:
            return []
        token = f"writer after {self._highest_at_check}"
        return [OpenWork(token=token, description="the file's writer")]

    def _has_writer(self) -> bool:
        """Whether another connection holds the write lock. This also notes the data version."""
        driver: Any = self.connection.connection.driver_connection
        [(usual_timeout,)] = driver.execute("PRAGMA busy_timeout")
        driver.execute("PRAGMA busy_timeout = 50")
        try:
            [(data_version,)] = driver.execute("PRAGMA data_version")
            self._data_versions.add(data_version)
            driver.execute("BEGIN IMMEDIATE")
            # A write that is rolled back, because on a read-only file BEGIN passes without a lock.
            [(user_version,)] = driver.execute("PRAGMA user_version")
            driver.execute(f"PRAGMA user_version = {user_version}")
        except sqlite3.OperationalError as error:
            if "locked" in str(error):
                return True
            raise CannotTell(f"only who may write can look for another writer ({error})") from None
        finally:
            driver.rollback()
            driver.execute(f"PRAGMA busy_timeout = {usual_timeout}")
        return False

    def _has_any_date(self, stored: ColumnElement[Any]) -> bool:
        begins_with_date = stored.op("GLOB")(iso_text.ANY_DATE)
        return bool(self.value(select(func.length(stored)).where(begins_with_date).limit(1)))

    def _find_non_date(self, stored: ColumnElement[Any], first_year: int, last_year: int) -> object:
        """Find a value that does not begin with a date.

        With an index, it is enough to ask for what sorts between two days, in each year with rows.
        """
        if not self._has_index(stored):
            return self._find_malformed(stored)
        year = first_year
        while True:
            stray = self._find_between_days(stored, year)
            if stray is not None or year >= last_year:
                return stray
            next_value = self.value(
                select(func.min(stored)).where(stored >= f"{year + 1:04}-01-01")
            )
            parts = iso_text.parse(next_value)
            if not parts:
                return next_value
            year = int(parts["year"])

    def _find_between_days(self, stored: ColumnElement[Any], year: int) -> object:
        """Find a value that sorts between two days of that year."""
        rows = ", ".join(f"('{start}', '{end}')" for start, end in iso_text.gaps(year))
        values = text(f"VALUES {rows}").columns(ColumnClause("column1"), ColumnClause("column2"))
        gap = values.subquery()
        in_gap = select(stored).where(stored >= gap.c.column1, stored < gap.c.column2)
        first_in_gap = in_gap.correlate(gap).limit(1).scalar_subquery()
        return self.value(select(func.min(first_in_gap)).select_from(gap))

    def _find_malformed(self, stored: ColumnElement[Any]) -> object:
        """Find a value that is no date or time, by testing every row."""
        unusual = select(cast(stored, Text)).where(iso_text.is_unusual(stored))
        try:
            with self.connection.scalars(unusual) as values:
                for value in values:
                    if value is not None and not iso_text.parse(value):
                        return value
            return None
        finally:
            self.connection.rollback()

    def _has_index(self, stored: ColumnElement[Any]) -> bool:
        """Whether an index serves a query for a range of the column."""
        query = select(stored).where(stored >= "1", stored < "2")
        compiled = query.compile(self.connection, compile_kwargs={"render_postcompile": True})
        null_parameters = (None,) * len(compiled.positiontup or ())
        # Each text is new, or the driver would keep a plan from before the index was dropped.
        explain = f"EXPLAIN QUERY PLAN {compiled} -- {uuid4()}"
        plan = " ".join(step[-1] for step in self.rows(explain, null_parameters))
        return "SCAN " not in plan and ">?" in plan and "<?" in plan

    def _declared_shape(self, column: ColumnElement[Any]) -> Shape:
        """Return the shape that follows from a column's declared type. An expression has none."""
        if not isinstance(column, ColumnClause) or not table_columns(column):
            return Shape.EMPTY
        table: Any = column.table
        for declared in inspect(self.connection).get_columns(table.name, table.schema):
            if declared["name"].lower() == str(column.name).lower():
                return _shape_of_type(declared["type"])
        return Shape.EMPTY


def _shape_of_type(declared_type: object) -> Shape:
    for type_class, shape in _SHAPE_BY_DECLARED_TYPE.items():
        if isinstance(declared_type, type_class):
            return shape
    return Shape.EMPTY


def _as_stored(column: ColumnElement[Any]) -> ColumnElement[Any]:
    """Return the column without its SQLAlchemy type, which would convert values."""
    return type_coerce(column, NullType())


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float))


def _as_sql(value: object) -> str | None:
    """Spell a value as an SQL literal. None stays None."""
    if value is None:
        return None
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    if isinstance(value, bytes):
        return f"x'{value.hex()}'"
    return str(value).replace("inf", "9e999")
