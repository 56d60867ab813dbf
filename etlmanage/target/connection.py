"""The connection that a job is handed: it does everything but end its transaction."""

from __future__ import annotations

import re
from typing import Any, NoReturn

from sqlalchemy import Connection, Engine, Result, TextClause
from sqlalchemy.sql.ddl import ExecutableDDLElement

from etlmanage.db import server_of
from etlmanage.db.server import OWNED
from etlmanage.errors import UsageError

_COMMENTS = re.compile(r"(\s+|--[^\n]*|/\*.*?\*/|\()*", re.DOTALL)
_READS = re.compile(r"(select|show|pragma|describe|explain|set|values)\b", re.IGNORECASE)
_WRITTEN_TABLE = re.compile(
    r"(?:(?:insert|replace|update|delete)(?:\s+(?:low_priority|high_priority|delayed|quick|ignore"
    r"|into|from)\b)*|load\s+data\b.*?\binto\s+table)\s*((?:`[^`]+`|[\w$.])+)",
    re.IGNORECASE | re.DOTALL,
)


class TargetConnection(Connection):
    """A SQLAlchemy connection in a transaction that etlmanage commits together with the receipt.

    The checks here give early, clear errors. What makes a stray commit impossible is each server's
    own guard (`Server.begin_load`).
    """

    __module__ = Connection.__module__  # Polars knows a connection by its class's module

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self.guarded = False
        self.maybe_written = False
        self.spoiled: str | None = None
        """Why this transaction must not be committed."""
        self.unsafe_tables: frozenset[str] = frozenset()

    @property
    def dbapi(self) -> Any:
        """The driver's own connection, in the same transaction: for COPY and the like."""
        self.maybe_written = True
        return self.connection.driver_connection

    def begin(self) -> Any:
        return self._refuse("begin()") if self.guarded else super().begin()

    def commit(self) -> None:
        return self._refuse("commit()") if self.guarded else super().commit()

    def rollback(self) -> None:
        return self._refuse("rollback()", spoil=True) if self.guarded else super().rollback()

    def close(self) -> None:
        """Does nothing, so that `with increment.connection as connection:` is harmless."""

    def execute(self, statement: Any, *args: Any, **kwargs: Any) -> Any:
        if self.guarded and not getattr(statement, "is_select", False):
            if isinstance(statement, TextClause):
                self._screen(statement.text)
            elif isinstance(statement, ExecutableDDLElement):
                self._screen(str(statement.compile(dialect=self.dialect)))
            elif getattr(statement, "is_dml", False):
                self.maybe_written = True
                self._screen_table(getattr(statement.table, "fullname", ""))
        return server_of(self).kept(super().execute(statement, *args, **kwargs))

    def exec_driver_sql(self, statement: str, *args: Any, **kwargs: Any) -> Any:
        if self.guarded:
            self._screen(statement)
        return server_of(self).kept(super().exec_driver_sql(statement, *args, **kwargs))

    def scalar(self, statement: Any, *args: Any, **kwargs: Any) -> Any:
        """SQLAlchemy's own does not go through `execute`."""
        result = self.execute(statement, *args, **kwargs)
        return result.scalar() if isinstance(result, Result) else result

    def _screen(self, sql: str) -> None:
        begins = _COMMENTS.match(sql)
        at = begins.end() if begins else 0
        if found := server_of(self).ends_transaction.match(sql, at):
            word = found[0].split()[0].upper()
            self._refuse(word, spoil=word in ("ROLLBACK", "ABORT"))
        if not _READS.match(sql, at):
            self.maybe_written = True
            if self.unsafe_tables and (written := _WRITTEN_TABLE.match(sql, at)):
                self._screen_table(written[1].replace("`", ""))

    def _screen_table(self, name: str) -> None:
        if name.lower() in self.unsafe_tables:
            raise no_transactions(name)

    def _refuse(self, what: str, *, spoil: bool = False) -> NoReturn:
        message = (
            f"{what} would end the target's transaction, and {OWNED}. "
            "To undo work, raise an exception or use begin_nested(). "
            "Run what commits by itself before the job, on a connection of your own."
        )
        if spoil:  # the script believes that its work is undone
            self.spoiled = message
        raise UsageError(message)


def no_transactions(table: str) -> UsageError:
    return UsageError(
        f"The target table {table} has an engine without transactions, so a killed run would leave "
        f"rows behind and load them twice. Run: ALTER TABLE {table} ENGINE=InnoDB"
    )
