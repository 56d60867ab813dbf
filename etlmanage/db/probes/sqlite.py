"""SQLite as a source: one writer at a time, and times kept as text."""

from __future__ import annotations

import re
import sqlite3
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Date,
    DateTime,
    Integer,
    func,
    inspect,
    select,
    type_coerce,
)
from sqlalchemy.types import NullType

from etlmanage.db.probes.base import (
    CannotTell,
    ColumnFacts,
    OpenWork,
    Probe,
    Shape,
    fraction,
    table_columns,
)
from etlmanage.db.types import now

_ISO = re.compile(
    r"\d{4}-\d\d-\d\d(?P<hour>[ T]\d\d(?P<minute>:\d\d(?P<second>:\d\d(?P<fraction>[.,]\d+)?)?)?"
    r" ?(?P<zone>Z|UTC|[+-]\d\d(:?\d\d)?)?)?",
    re.IGNORECASE,
)
_DECLARED = ((DateTime, Shape.NAIVE), (Date, Shape.DATE), (Integer, Shape.INTEGER))


def _resolution(spelling: re.Match[str]) -> timedelta:
    if not spelling["second"]:
        return timedelta(minutes=1 if spelling["minute"] else 60)
    return fraction(min(len(spelling["fraction"] or ".") - 1, 3))  # its clock counts milliseconds


class ServerProbe(Probe):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._highest: object = None
        self._versions: set[int] = set()

    def clock(self) -> datetime:
        found: datetime = self.value(select(now()))
        return found

    def facts(self, column: ColumnElement[Any]) -> ColumnFacts:
        # Numbers sort before text, so the two extremes show a column of mixed types.
        low, high = (self._extreme(end, column) for end in (func.min, func.max))
        if high is None:
            return ColumnFacts(self._declared(column))
        if isinstance(low, int) and isinstance(high, int):
            return ColumnFacts(Shape.INTEGER)
        first, last = (_ISO.fullmatch(str(value)) for value in (low, high))
        if not first or not last or self._has_strays(column, first[0], last[0]):
            return ColumnFacts(Shape.OTHER)
        timed = [one for one in (first, last) if one["hour"]]
        if not timed:
            return ColumnFacts(Shape.DATE)
        shape = Shape.AWARE if timed[-1]["zone"] else Shape.NAIVE
        return ColumnFacts(shape, max(map(_resolution, timed)))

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

    def _has_strays(self, column: ColumnElement[Any], low: str, high: str) -> bool:
        """Text such as 2023/05/01 sorts after its year's ISO dates: one probe for each year."""
        raw = type_coerce(column, NullType())
        while low[:4] < high[:4]:
            low = str(self.value(select(func.min(raw)).where(raw >= f"{low[:4]}-13")) or high)
            if not _ISO.fullmatch(low):
                return True
        return False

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
