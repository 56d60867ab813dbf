"""MariaDB and MySQL as a source. Seeing other users' transactions takes the PROCESS privilege."""

from __future__ import annotations

import random
import time
from datetime import datetime, timedelta
from typing import Any
from uuid import uuid4

from sqlalchemy import ColumnElement, select
from sqlalchemy.exc import DBAPIError

from etlmanage.db.probes.base import CannotTell, ColumnFacts, OpenWork, Probe, Shape, fraction
from etlmanage.db.types import now

_TIMESTAMP = 7
_SHAPES = {
    **dict.fromkeys((1, 2, 3, 8, 9), Shape.INTEGER),
    **dict.fromkeys((_TIMESTAMP, 12), Shape.NAIVE),
    **dict.fromkeys((10, 14), Shape.DATE),
}
_DECIMAL = 246
_ACCESS_DENIED = 1227
_FRESH_TRIES = 30

# NOW() is the start of a statement, which may wait for a table lock before InnoDB knows of it.
_STATEMENTS = """
    SELECT id, user, {number} FROM information_schema.processlist
    WHERE id <> CONNECTION_ID() AND command IN ('Query', 'Execute', 'Bulk_execute', 'Connect')
      AND info IS NOT NULL AND info NOT REGEXP '^[[:space:]]*(select|show)[[:space:]]'
"""
_TRANSACTIONS = """
    SELECT /* {nonce} */ trx_mysql_thread_id, trx_started, trx_id, trx_query,
           trx_mysql_thread_id = CONNECTION_ID(), trx_rows_modified + trx_lock_structs > 0
    FROM information_schema.innodb_trx
"""


class ServerProbe(Probe):
    def clock(self) -> datetime:
        found: datetime = self.value(select(now()))
        return found

    def facts(self, column: ColumnElement[Any]) -> ColumnFacts:
        _, code, _, _, _, digits, _ = self.description(column)
        if code == _DECIMAL and not digits:
            return ColumnFacts(Shape.INTEGER)
        shown_at = None
        if code == _TIMESTAMP:
            [(seconds,)] = self.rows("SELECT TIMESTAMPDIFF(SECOND, UTC_TIMESTAMP(), NOW())")
            shown_at = timedelta(seconds=seconds)
        return ColumnFacts(_SHAPES.get(code, Shape.OTHER), fraction(digits or 0), shown_at)

    def check(self, column: ColumnElement[Any], *, ids: bool) -> None:
        try:
            self.rows("SELECT COUNT(*) FROM information_schema.innodb_metrics")
        except DBAPIError as error:
            if error.orig is None or error.orig.args[0] != _ACCESS_DENIED:
                raise
            raise CannotTell(
                "this user lacks the privilege to see them (GRANT PROCESS ON *.*)"
            ) from None
        applies = "SELECT 1 FROM information_schema.processlist WHERE user = 'system user'"
        if self.rows(applies) or self.rows("SELECT @@read_only") != [(0,)]:
            raise CannotTell(
                "it is a replica or a cluster node, whose rows are also written elsewhere"
            )

    def open_work(self, *, ids: bool) -> list[OpenWork]:
        # MySQL does not number statements; by its text, a repeated one only waits longer.
        number = (
            "query_id" if getattr(self.connection.dialect, "is_mariadb", False) else "CRC32(info)"
        )
        work = [
            OpenWork(token=f"statement {id} {query}", description=f"connection {id} of {user}")
            for id, user, query in self.rows(_STATEMENTS.format(number=number))
        ]
        for thread, began, id, _, mine, writes in self._fresh_transactions():
            if mine or (ids and not writes):
                continue
            token, what = (
                (f"{thread} {began}", f"connection {thread}") if thread else (id, f"XA {id}")
            )
            since = f"{what}, in a transaction since {began}"
            work.append(
                OpenWork(token=f"transaction {token}", description=since, stage=1 if thread else 2)
            )
        return work

    def _fresh_transactions(self) -> list[Any]:
        """INNODB_TRX is a cache, refilled only after 0.1 s unread. A fresh one shows this query."""
        for _ in range(_FRESH_TRIES):
            nonce = uuid4().hex
            self.connection.exec_driver_sql("START TRANSACTION WITH CONSISTENT SNAPSHOT")
            rows = self.rows(_TRANSACTIONS.format(nonce=nonce))
            if any(nonce in (row[3] or "") for row in rows):
                return rows
            time.sleep(random.uniform(0.11, 0.3))
        raise CannotTell(
            "something reads information_schema.innodb_trx so often that it stays stale"
        )
