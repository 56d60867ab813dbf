"""A load's transaction in DuckDB, and the guard that keeps a script from ending it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from etlmanage.servers.transaction import LoadTransaction, ended_error, refusal_error

# Methods of the driver's connection and cursors.
_REFUSED_ON_CURSOR = ("commit", "rollback", "begin")
_REFUSED_ON_CONNECTION = (*_REFUSED_ON_CURSOR, "close")
_RUNS_SQL = ("execute", "executemany", "sql", "query", "from_query", "append")

# Kinds of statement, as DuckDB's parser names them.
_WRITES = ("INSERT", "UPDATE", "DELETE", "MERGE_INTO", "COPY")
_READS = ("SELECT", "SET", "PRAGMA")

_HIDDEN_WRITE = re.compile(r"\b(insert|update|delete|merge)\b", re.IGNORECASE)  # in a SELECT
_TEMPORARY = re.compile(r"\btemp(orary)?\b", re.IGNORECASE)
_ROLLBACK = re.compile(r"rollback|abort", re.IGNORECASE)


class DuckTransaction(LoadTransaction):
    """DuckDB cannot refuse a COMMIT, so its parser is asked about each text before that runs.

    DuckDB numbers its queries. Each that is not known to have only read may have written.
    """

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._reads = 0
        self._writes = 0
        self._has_temporary_table = False

    def begin(self, lock_wait: float | None) -> None:
        self._id = self._select_number("txid_current()")
        self._guard(self.driver, _REFUSED_ON_CONNECTION)
        vars(self.driver)["cursor"] = partial(self._guarded_cursor, self.driver.cursor)
        self.writes_at_begin = self._writes
        self._possible_writes_at_begin = self._possible_writes()

    def commit(self) -> None:
        self.unguard()
        if self._select_number("txid_current()") != self._id:
            raise ended_error()
        self.connection.commit()

    def unguard(self) -> None:
        for name in (*_REFUSED_ON_CONNECTION, *_RUNS_SQL, "cursor"):
            vars(self.driver).pop(name, None)

    def writes(self) -> object:
        return self._writes

    def is_dirty(self) -> bool:
        return self._possible_writes() != self._possible_writes_at_begin

    def may_discard(self) -> bool:
        if not self.is_dirty():
            return True
        try:  # a transaction may write to one database only, so this fails if it has written
            self.connection.exec_driver_sql(
                "ATTACH ':memory:' AS etlmanage_probe; CREATE TABLE etlmanage_probe.t (n INT)"
            )
        except DBAPIError:
            self.spoiled = refusal_error(
                "The work on job.connection was not committed before a step"
            )
            return False
        return True

    def _possible_writes(self) -> int:
        """A number that rises with each query that is not known to have only read."""
        return self._select_number("current_query_id()") - self._reads

    def _select_number(self, expression: str) -> int:
        return int(self.connection.exec_driver_sql(f"SELECT {expression}").one()[0])

    def _guarded_cursor(self, make_cursor: Callable[[], Any]) -> Any:
        cursor = make_cursor()
        self._guard(cursor, _REFUSED_ON_CURSOR)
        return cursor

    def _guard(self, handle: Any, refused: Iterable[str]) -> None:
        """Hide the methods of a connection or cursor behind attributes of the instance."""
        for name in refused:
            vars(handle)[name] = partial(self._refuse, name)
        for name in _RUNS_SQL:
            vars(handle)[name] = partial(self._run, getattr(handle, name))

    def _run(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call one of the driver's methods that run SQL, and count its reads and writes.

        DuckDB looks for an unknown table among its direct caller's variables, so a script must
        register its DataFrames. `python_scan_all_frames` is no remedy: the variables here would
        hide the script's, and those of any calling function would stand in for a missing table.
        """
        if method.__name__ == "append":
            kinds = ["INSERT"]
        else:
            kinds = self._inspect(args[0] if args else kwargs.get("query", ""))
        result = method(*args, **kwargs)
        if method.__name__ == "execute":  # the others run a SELECT later, or many times
            self._reads += len([kind for kind in kinds if kind in _READS])
        # Once there is a temporary table, a write may have gone to that.
        if not self._has_temporary_table and any(kind in _WRITES for kind in kinds):
            self._writes += 1
        return result

    def _inspect(self, query: Any) -> list[str]:
        """Refuse a query that would end the transaction, and list the kinds of its statements.

        A read that may hide a write is left out. `query` is text, or a parsed statement.
        """
        statements = [query]
        if isinstance(query, str):
            if query.lower().startswith("register"):  # a word of the SQLAlchemy dialect's own
                return []
            statements = self.driver.extract_statements(query)
        kinds = []
        for statement in statements:
            kind = statement.type.name
            if kind == "TRANSACTION":
                self._refuse("rollback" if _ROLLBACK.search(statement.query) else "commit")
            if kind == "CREATE" and _TEMPORARY.search(statement.query):
                self._has_temporary_table = True
            if kind in _READS and _HIDDEN_WRITE.search(statement.query):
                continue
            kinds.append(kind)
        return kinds

    def _refuse(self, action: str, *_: object) -> NoReturn:
        error = refusal_error(f"A {action} would end the target's transaction")
        if action == "rollback":  # the script believes its work undone
            self.spoiled = error
        raise error
