"""The transaction of a load on SQL Server."""

from __future__ import annotations

from contextlib import closing

from etlmanage.servers.portable.mssql.connections import set_lock_timeout
from etlmanage.servers.portable.transaction import FlaggedTransaction
from etlmanage.servers.transaction import ended_error


class SqlServerTransaction(FlaggedTransaction):
    def limit_lock_waits(self, lock_wait: float | None) -> None:
        set_lock_timeout(self.connection, lock_wait)

    def note_statement(self, sql: str) -> None:
        # Once the server has rolled back, as after a deadlock, pymssql begins no new transaction.
        # Each statement would commit by itself, and so would a receipt for the rows that are lost.
        if self.connection.dialect.driver == "pymssql":
            with closing(self.driver.cursor()) as cursor:
                cursor.execute("SELECT @@TRANCOUNT")
                open_transactions = cursor.fetchall()[0][0]
                if not open_transactions:
                    self.spoiled = ended_error()
                    raise self.spoiled
        super().note_statement(sql)
