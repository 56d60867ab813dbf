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

from etlmanage.servers.mariadb import type_codes
from etlmanage.servers.mariadb.session import offset_at
from etlmanage.servers.mariadb.types import columns_of, is_mariadb
from etlmanage.servers.probe import (
    CannotTell,
    ColumnFacts,
    OpenWork,
    Probe,
    Shape,
    resolution_of,
    table_columns,
)

_SHAPE_BY_CODE = {
    **dict.fromkeys(type_codes.INTEGERS, Shape.INTEGER),
    type_codes.TIMESTAMP: Shape.NAIVE,
    type_codes.DATETIME: Shape.NAIVE,
    type_codes.DATE: Shape.DATE,
    type_codes.NEWDATE: Shape.DATE,
    type_codes.DOUBLE: Shape.FRACTIONAL,  # not FLOAT, which would round Unix time by a minute
}
_ACCESS_DENIED = 1227
_TRIES_FOR_FRESH_TRANSACTIONS = 20
_YEARS_PER_QUERY = 20
_SEASON = timedelta(days=91)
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
# The threads that apply another server's changes.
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


class MariaProbe(Probe):
    def clock(self) -> datetime:
        now: datetime = self.value(select(literal_column("UTC_TIMESTAMP(6)")))
        return now.replace(tzinfo=timezone.utc)

    def facts(self, column: ColumnElement[Any], *, numbers: bool) -> ColumnFacts:
        code = self.type_code(column)
        if code == type_codes.DECIMAL:
            has_scale = self._digits_after_point(column, sample="0") > 0
            return ColumnFacts(shape=Shape.FRACTIONAL if has_scale else Shape.INTEGER)
        shape = _SHAPE_BY_CODE.get(code, Shape.OTHER)
        if shape not in (Shape.NAIVE, Shape.DATE):
            return ColumnFacts(shape=shape)

        keeps_instants = code == type_codes.TIMESTAMP
        digits = self._digits_after_point(column, sample="TIMESTAMP '2000-01-01 00:00:00'")
        shown_at = self._offsets_by_season() if keeps_instants else {}
        impossible_date = self._impossible_date(column, only_zero=keeps_instants)
        return ColumnFacts(
            shape=shape,
            resolution=resolution_of(digits),
            shown_at=shown_at,
            stray=f"'{impossible_date}'" if impossible_date else None,
        )

    def next_id(self, column: ColumnClause[Any]) -> int | None:
        table: Any = column.table
        rows = self.rows(_NEXT_ID, (table.schema, table.name, column.name))
        return rows[0][0] if rows else None

    def invisible_columns(self, table: TableClause) -> list[str]:
        return [
            column.name
            for column in columns_of(self.connection, table)
            if column.is_invisible and not column.is_computed
        ]

    def is_standby(self) -> bool:
        [flags] = self.rows("SELECT @@read_only, @@innodb_read_only")  # Aurora sets only the second
        is_read_only = any(flag not in (0, "OFF") for flag in flags)
        return is_read_only or bool(self.rows(_APPLIERS))

    def check_horizon_is_visible(self, column: ColumnElement[Any], *, ids: bool) -> None:
        self._check_process_privilege()
        if self.is_standby():
            raise CannotTell(
                "it is a replica or a cluster node, whose rows are also written elsewhere"
            )
        for table_column in table_columns(column):
            table: Any = table_column.table
            for (engine,) in self.rows(_ENGINE, (table.schema, table.name)):
                if engine not in _LOCAL_ENGINES:
                    raise CannotTell(f"{table.name} has the engine {engine}, which shows none")

    def _check_process_privilege(self) -> None:
        try:
            self.rows("SELECT COUNT(*) FROM information_schema.innodb_metrics")
        except DBAPIError as error:
            if error.orig is None or error.orig.args[0] != _ACCESS_DENIED:
                raise
            raise CannotTell(
                "this user lacks the privilege to see them (GRANT PROCESS ON *.*)"
            ) from None

    def open_work(self, *, ids: bool) -> list[OpenWork]:
        # MySQL does not number statements. Known by its text, a repeated one only waits longer.
        numbering = "query_id" if is_mariadb(self.connection) else "CRC32(info)"
        statements = [
            OpenWork(
                token=f"statement {thread} {number}", description=f"connection {thread} of {user}"
            )
            for thread, user, number in self.rows(_STATEMENTS.format(number=numbering))
        ]
        # Read second, because a statement that has ended leaves its rows to its transaction.
        transactions = [
            _open_transaction(row)
            for row in self._fresh_transactions()
            if not row.read_only and (row.writes or not ids)
        ]
        return statements + transactions

    def _fresh_transactions(self) -> list[Any]:
        """Read INNODB_TRX until it is up to date.

        It is a cache, which is refilled only after 0.1 s unread. A fresh one shows the transaction
        that is opened here, with the nonce in its statement.
        """
        execute = self.connection.exec_driver_sql
        nonce = uuid4().hex
        execute("START TRANSACTION READ ONLY, WITH CONSISTENT SNAPSHOT")
        try:
            for earlier_tries in range(_TRIES_FOR_FRESH_TRANSACTIONS):
                rows = list(execute(_TRANSACTIONS.format(nonce=nonce)))
                if any(nonce in (row.query or "") for row in rows):
                    return rows
                # Sleep on the server, so that a refill by any other job serves this one too.
                seconds = 0.11 + random.uniform(0, 0.2 * earlier_tries)
                execute(f"SELECT /* {nonce} */ SLEEP({seconds:.3f})")
        finally:
            self.connection.rollback()
        raise CannotTell(
            "something reads information_schema.innodb_trx so often that it stays stale"
        )

    def _digits_after_point(self, column: ColumnElement[Any], *, sample: str) -> int:
        """Count the digits after the point in the column's type.

        `sample` is SQL for a value that has none. COALESCE gives it the column's type.
        """
        typed_null = select(column).limit(0).scalar_subquery()
        typed_sample = func.coalesce(typed_null, literal_column(sample))
        sample_text = self.value(select(cast(typed_sample, String)))
        _, _, digits = sample_text.partition(".")
        return len(digits)

    def _impossible_date(self, column: ColumnElement[Any], *, only_zero: bool) -> str | None:
        """Find a date that does not exist. With `only_zero`, it can only be the zero date.

        That sorts first. A zero day or month, or 30 February, sorts between two months.
        """
        lowest, highest = self.extremes(column)
        for extreme in (lowest, highest):
            if extreme and not _is_real_date(extreme):
                return str(extreme)
        if only_zero or not lowest:
            return None

        last_year = int(highest[:4])
        while True:
            first_year = int(lowest[:4])
            years = range(first_year, min(first_year + _YEARS_PER_QUERY, last_year + 1))
            if impossible := self._date_between_months(column, years):
                return str(impossible)
            if years.stop > last_year:
                return None
            lowest = self._lowest_from_year(column, years.stop)
            if not lowest:
                return None
            if not _is_real_date(lowest):
                return str(lowest)

    def _date_between_months(self, column: ColumnElement[Any], years: range) -> Any:
        """Find a value that sorts between two months of these years, as text."""
        # The first condition is for a table without an index, the second for one with it.
        day = func.dayofmonth(column)
        last_day = func.day(func.last_day(column))
        is_impossible = or_(day == 0, func.month(column) == 0, day > last_day)
        gaps = [_gap_after_month(column, year, month) for year in years for month in range(1, 13)]
        return self.value(select(cast(column, String)).where(is_impossible, or_(*gaps)).limit(1))

    def _lowest_from_year(self, column: ColumnElement[Any], year: int) -> Any:
        lowest = select(cast(func.min(column), String))
        return self.value(lowest.where(column >= text(f"'{year:04}-01-01'")))

    def _offsets_by_season(self) -> dict[datetime, timedelta]:
        """Return the offset of the session's zone now, and one and two seasons ago."""
        now = self.clock()
        offsets = {}
        for seasons_ago in range(3):
            instant = now - seasons_ago * _SEASON
            [(seconds,)] = self.rows(f"SELECT {offset_at(instant)}")
            offsets[instant] = timedelta(seconds=int(seconds))
        return offsets


def _is_real_date(value: str) -> bool:
    try:
        date.fromisoformat(value[:10])
    except ValueError:
        return False
    return True


def _gap_after_month(column: ColumnElement[Any], year: int, month: int) -> ColumnElement[bool]:
    """Return the condition that the column sorts after that month and before the next."""
    _, days = monthrange(year, month)
    last_day = date(year, month, days)
    is_after_month = column > text(f"'{last_day} 23:59:59.999999'")
    if last_day == date.max:
        return is_after_month
    return is_after_month & (column < text(f"'{last_day + timedelta(days=1)}'"))


def _open_transaction(row: Any) -> OpenWork:
    if not row.thread:  # prepared, and its connection is gone
        return OpenWork(token=f"XA {row.id}", description=f"XA transaction {row.id}", stage=2)
    return OpenWork(
        token=f"transaction {row.thread} {row.began}",
        description=f"connection {row.thread}, in a transaction since {row.began}",
        stage=1,
    )
