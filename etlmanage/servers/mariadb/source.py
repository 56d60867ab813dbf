"""MariaDB and MySQL as a source. Seeing other users' transactions takes the PROCESS privilege."""

from __future__ import annotations

import random
from calendar import monthrange
from datetime import date, datetime, timedelta, timezone
from typing import Any
from uuid import uuid4

from sqlalchemy import (
    ColumnClause,
    ColumnElement,
    String,
    TableClause,
    cast,
    func,
    literal_column,
    or_,
    select,
    text,
)
from sqlalchemy.exc import DBAPIError

from etlmanage.servers.mariadb.session import OFFSET_AT
from etlmanage.servers.mariadb.types import columns_of
from etlmanage.servers.probe import (
    CannotTell,
    ColumnFacts,
    OpenWork,
    Probe,
    Shape,
    fraction,
    table_columns,
)

_TIMESTAMP = 7
_SHAPES = {
    **dict.fromkeys((1, 2, 3, 8, 9), Shape.INTEGER),
    **dict.fromkeys((_TIMESTAMP, 12), Shape.NAIVE),
    **dict.fromkeys((10, 14), Shape.DATE),
    5: Shape.FRACTIONAL,  # DOUBLE. A FLOAT would round Unix time by a minute.
}
_DECIMAL = 246
_ACCESS_DENIED = 1227
_FRESH_TRIES = 20
_YEARS_AT_ONCE = 20
_LOCAL_ENGINES = ("InnoDB", "Aria", "MyISAM", "MEMORY", None)  # a view has none

# NOW() is the start of a statement, which may wait for a table lock before InnoDB knows of it.
_STATEMENTS = """
    SELECT id, user, {number} FROM information_schema.processlist
    WHERE id <> CONNECTION_ID() AND command IN ('Query', 'Execute', 'Bulk_execute', 'Connect')
      AND (info NOT REGEXP '^[[:space:]]*(select|show)[[:space:]]' OR state REGEXP 'lock$')
"""
_TRANSACTIONS = """
    SELECT /* {nonce} */ trx_mysql_thread_id AS thread, trx_started AS began, trx_id AS id,
           trx_query AS query, trx_is_read_only AS read_only,
           trx_rows_modified + trx_lock_structs > 0 AS writes
    FROM information_schema.innodb_trx
"""
_APPLIERS = """
    SELECT 1 FROM information_schema.processlist WHERE user = 'system user' AND command <> 'Daemon'
"""
_ENGINE = """
    SELECT engine FROM information_schema.tables
    WHERE table_schema = COALESCE(%s, DATABASE()) AND table_name = %s
"""
_NEXT_ID = """
    SELECT t.auto_increment FROM information_schema.tables t
    JOIN information_schema.columns c USING (table_schema, table_name)
    WHERE t.table_schema = COALESCE(%s, DATABASE()) AND t.table_name = %s AND c.column_name = %s
      AND c.extra LIKE '%%auto_increment%%'
"""
_OFFSET = f"SELECT {OFFSET_AT}"


class ServerProbe(Probe):
    def clock(self) -> datetime:
        found: datetime = self.value(select(literal_column("UTC_TIMESTAMP(6)")))
        return found.replace(tzinfo=timezone.utc)

    def facts(self, column: ColumnElement[Any], *, numbers: bool) -> ColumnFacts:
        code = self.type_code(column)
        if code == _DECIMAL:
            return ColumnFacts(Shape.FRACTIONAL if self._digits(column, "0") else Shape.INTEGER)
        shape = _SHAPES.get(code, Shape.OTHER)
        if shape not in (Shape.NAIVE, Shape.DATE):
            return ColumnFacts(shape)
        digits = self._digits(column, "TIMESTAMP '2000-01-01 00:00:00'")
        shown_at = self._offsets() if code == _TIMESTAMP else {}
        stray = self._impossible_date(column, only_zero=code == _TIMESTAMP)
        return ColumnFacts(shape, fraction(digits), shown_at, stray and f"'{stray}'")

    def next_id(self, column: ColumnClause[Any]) -> int | None:
        table: Any = column.table
        return next(
            (id for (id,) in self.rows(_NEXT_ID, (table.schema, table.name, column.name))), None
        )

    def invisible_columns(self, table: TableClause) -> list[str]:
        stored = (column for column in columns_of(self.connection, table) if not column.is_computed)
        return [column.name for column in stored if column.is_invisible]

    def is_standby(self) -> bool:
        [flags] = self.rows("SELECT @@read_only, @@innodb_read_only")  # Aurora sets only the second
        return any(flag not in (0, "OFF") for flag in flags) or bool(self.rows(_APPLIERS))

    def check(self, column: ColumnElement[Any], *, ids: bool) -> None:
        try:
            self.rows("SELECT COUNT(*) FROM information_schema.innodb_metrics")
        except DBAPIError as error:
            if error.orig is None or error.orig.args[0] != _ACCESS_DENIED:
                raise
            raise CannotTell(
                "this user lacks the privilege to see them (GRANT PROCESS ON *.*)"
            ) from None
        if self.is_standby():
            raise CannotTell(
                "it is a replica or a cluster node, whose rows are also written elsewhere"
            )
        for one in table_columns(column):
            table: Any = one.table
            for (engine,) in self.rows(_ENGINE, (table.schema, table.name)):
                if engine not in _LOCAL_ENGINES:
                    raise CannotTell(f"{table.name} has the engine {engine}, which shows none")

    def open_work(self, *, ids: bool) -> list[OpenWork]:
        # MySQL does not number statements; by its text, a repeated one only waits longer.
        number = (
            "query_id" if getattr(self.connection.dialect, "is_mariadb", False) else "CRC32(info)"
        )
        work = [
            OpenWork(token=f"statement {id} {query}", description=f"connection {id} of {user}")
            for id, user, query in self.rows(_STATEMENTS.format(number=number))
        ]
        # Read second, because a statement that has ended leaves its rows to its transaction.
        return work + [
            _transaction(row)
            for row in self._fresh_transactions()
            if not row.read_only and (row.writes or not ids)
        ]

    def _fresh_transactions(self) -> list[Any]:
        """INNODB_TRX is a cache, refilled only after 0.1 s unread. A fresh one shows this call."""
        run, nonce = self.connection.exec_driver_sql, uuid4().hex
        run("START TRANSACTION READ ONLY, WITH CONSISTENT SNAPSHOT")
        try:
            for tries in range(_FRESH_TRIES):
                rows = list(run(_TRANSACTIONS.format(nonce=nonce)))
                if any(nonce in (row.query or "") for row in rows):
                    return rows
                # On the server, so that a refill by any other job serves this one too.
                run(f"SELECT /* {nonce} */ SLEEP({0.11 + random.uniform(0, 0.2 * tries):.3f})")
        finally:
            self.connection.rollback()
        raise CannotTell(
            "something reads information_schema.innodb_trx so often that it stays stale"
        )

    def _digits(self, column: ColumnElement[Any], sample: str) -> int:
        """How many follow the point: COALESCE gives a sample without any the column's type."""
        typed = func.coalesce(select(column).limit(0).scalar_subquery(), literal_column(sample))
        return len(self.value(select(cast(typed, String))).partition(".")[2])

    def _impossible_date(self, column: ColumnElement[Any], *, only_zero: bool) -> str | None:
        """Zero sorts first. A zero day or month, or 30 February, sorts between two months."""
        low, high = self.extremes(column)
        while low and _exists(low) and _exists(high):
            if only_zero:
                return None
            years = range(int(low[:4]), min(int(low[:4]) + _YEARS_AT_ONCE, int(high[:4]) + 1))
            # The first condition is for a table without an index, the second for one with it.
            day = func.dayofmonth(column)
            odd = or_(day == 0, func.month(column) == 0, day > func.day(func.last_day(column)))
            between = or_(*(_after_month(column, y, m) for y in years for m in range(1, 13)))
            if found := self.value(select(cast(column, String)).where(odd, between).limit(1)):
                return str(found)
            if years.stop > int(high[:4]):
                return None
            later = select(cast(func.min(column), String))
            low = self.value(later.where(column >= text(f"'{years.stop:04}-01-01'")))
        return next((one for one in (low, high) if one and not _exists(one)), None)

    def _offsets(self) -> dict[datetime, timedelta]:
        today = self.clock()
        seasons = (today - timedelta(days=91 * n) for n in range(3))
        return {
            moment: timedelta(seconds=int(self.rows(_OFFSET.format(int(moment.timestamp())))[0][0]))
            for moment in seasons
        }


def _exists(value: str) -> bool:
    try:
        date.fromisoformat(value[:10])
    except ValueError:
        return False
    return True


def _after_month(column: ColumnElement[Any], year: int, month: int) -> ColumnElement[bool]:
    last = date(year, month, monthrange(year, month)[1])
    after = column > text(f"'{last} 23:59:59.999999'")
    return after if last == date.max else after & (column < text(f"'{last + timedelta(1)}'"))


def _transaction(row: Any) -> OpenWork:
    if not row.thread:  # prepared, and its connection is gone
        return OpenWork(token=f"XA {row.id}", description=f"XA transaction {row.id}", stage=2)
    return OpenWork(
        token=f"transaction {row.thread} {row.began}",
        description=f"connection {row.thread}, in a transaction since {row.began}",
        stage=1,
    )
