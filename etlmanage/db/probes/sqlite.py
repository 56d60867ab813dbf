"""SQLite as a source: one writer at a time, and times kept as text."""

from __future__ import annotations

import re
import sqlite3
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Date, DateTime, Integer, func, inspect, select, type_coerce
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
    r"\d{4}-\d\d-\d\d(?P<time>[ T]\d\d:\d\d:\d\d(?P<fraction>\.\d+)?(?P<zone>Z|[+-]\d\d:\d\d)?)?"
)
_DECLARED = ((DateTime, Shape.NAIVE), (Date, Shape.DATE), (Integer, Shape.INTEGER))


class ServerProbe(Probe):
    remembers = False
    _version: int | None = None

    def clock(self) -> datetime:
        found: datetime = self.value(select(now()))
        return found

    def facts(self, column: ColumnElement[Any]) -> ColumnFacts:
        # Numbers sort before text, so the two extremes show a column of mixed types.
        raw = type_coerce(column, NullType())
        low, high = (self.value(select(extreme(raw))) for extreme in (func.min, func.max))
        if high is None:
            return ColumnFacts(self._declared(column))
        if isinstance(low, int) and isinstance(high, int):
            return ColumnFacts(Shape.INTEGER)
        first, last = (_ISO.fullmatch(str(value)) for value in (low, high))
        if not first or not last:
            return ColumnFacts(Shape.OTHER)
        shape = Shape.AWARE if last["zone"] else Shape.NAIVE if last["time"] else Shape.DATE
        digits = min(len(one["fraction"] or ".") - 1 for one in (first, last))
        return ColumnFacts(shape, fraction(min(digits, 3)))  # its clock counts milliseconds

    def check(self, column: ColumnElement[Any], *, ids: bool) -> None:
        pass

    def open_work(self, *, ids: bool) -> list[OpenWork]:
        if ids:  # the one writer's ids lie above all that are committed
            return []
        driver: Any = self.connection.connection.driver_connection
        [(wait,)] = driver.execute("PRAGMA busy_timeout")
        driver.execute("PRAGMA busy_timeout = 50")
        try:
            # Changes with every commit of another connection, which then is no longer the writer.
            [(self._version,)] = driver.execute("PRAGMA data_version")
            [(unchanged,)] = driver.execute("PRAGMA user_version")
            driver.execute("BEGIN IMMEDIATE")
            driver.execute(f"PRAGMA user_version = {unchanged}")  # read-only, BEGIN takes no lock
        except sqlite3.OperationalError as error:
            if "locked" not in str(error):
                raise CannotTell(
                    f"only who may write can look for another writer ({error})"
                ) from None
            stage = 0 if self._version is None else 1  # it may also keep readers out
            return [
                OpenWork(
                    token=f"writer {self._version}", description="the file's writer", stage=stage
                )
            ]
        finally:
            driver.rollback()
            driver.execute(f"PRAGMA busy_timeout = {wait}")
        return []

    def _declared(self, column: ColumnElement[Any]) -> Shape:
        for one in table_columns(column)[:1]:
            table: Any = one.table
            for found in inspect(self.connection).get_columns(table.name, table.schema):
                if found["name"].lower() == one.name.lower():
                    return next(
                        (s for kind, s in _DECLARED if isinstance(found["type"], kind)), Shape.EMPTY
                    )
        return Shape.EMPTY
