"""DuckDB, as a target."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from sqlalchemy import URL, Connection, CursorResult, Index, NullPool
from sqlalchemy.engine.cursor import FullyBufferedCursorFetchStrategy
from sqlalchemy.exc import DBAPIError

from etlmanage.db.server import Fault, Server
from etlmanage.db.transaction import LoadTransaction, ended, refusal

_ENDINGS = ("commit", "rollback", "begin", "close")
_RUNNERS = ("execute", "executemany", "sql", "query", "from_query")
# These only spare a long INSERT from being parsed twice. A SELECT may hold a write too.
_MAY_END = re.compile(r"\b(begin|start|commit|end|rollback|abort)\b", re.IGNORECASE)
_MAY_WRITE = re.compile(r"\b(insert|update|delete|merge)\b", re.IGNORECASE)


class _Transaction(LoadTransaction):
    """DuckDB cannot refuse a COMMIT, so its parser is asked about each text before that runs.

    It numbers its queries, and each that is not known to have only read counts as a write.
    """

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._reads = 0

    def begin(self, lock_wait: float | None) -> None:
        self._id = self._ask("txid_current()")
        driver = self.driver
        vars(driver).update(
            {name: partial(self._refuse, name) for name in _ENDINGS},
            **{name: self._screened(getattr(driver, name)) for name in _RUNNERS},
            cursor=partial(self._cursor, driver.cursor),
        )
        self.writes_at_begin = self.writes()

    def commit(self) -> None:
        self.unguard()
        if self._ask("txid_current()") != self._id:
            raise ended()
        self.connection.commit()

    def unguard(self) -> None:
        for name in (*_ENDINGS, *_RUNNERS, "cursor"):
            vars(self.driver).pop(name, None)

    def writes(self) -> object:
        return self._ask("current_query_id()") - self._reads

    def may_discard(self) -> bool:
        if not self.is_dirty():
            return True
        try:  # a transaction may write to one database only, so this fails if it has written
            self.connection.exec_driver_sql(
                "ATTACH ':memory:' AS etlmanage_probe; CREATE TABLE etlmanage_probe.t (n INT)"
            )
        except DBAPIError:
            self.spoiled = refusal("The work on job.connection was not committed before a step")
            return False
        return True

    def _ask(self, what: str) -> int:
        return int(self.connection.exec_driver_sql(f"SELECT {what}").one()[0])

    def _cursor(self, make: Callable[[], Any]) -> Any:
        cursor = make()
        vars(cursor).update(
            {name: partial(self._refuse, name) for name in _ENDINGS if name != "close"},
            **{name: self._screened(getattr(cursor, name)) for name in _RUNNERS},
        )
        return cursor

    def _screened(self, run: Callable[..., Any]) -> Callable[..., Any]:
        runs_once = run.__name__ == "execute"  # the others run it lazily, or many times

        def call(query: Any, *args: Any, **kwargs: Any) -> Any:
            kinds = self._kinds(query if isinstance(query, str) else query.query)
            result = run(query, *args, **kwargs)
            if runs_once:
                self._reads += sum(kind in ("SELECT", "SET", "PRAGMA") for kind in kinds)
            return result

        return call

    def _kinds(self, sql: str) -> list[str]:
        """Those of its statements, unless it may write. Refuses to end the transaction."""
        may_write = _MAY_WRITE.search(sql)
        if sql.lower().startswith("register") or (may_write and not _MAY_END.search(sql)):
            return []  # "register" is a word of the SQLAlchemy dialect's own
        statements = self.driver.extract_statements(sql)
        for one in statements:
            if one.type.name == "TRANSACTION":
                self._refuse("rollback" if re.search("(?i)rollback|abort", one.query) else "commit")
        return [] if may_write else [one.type.name for one in statements]

    def _refuse(self, what: str, *_: object) -> NoReturn:
        error = refusal(f"A {what} would end the target's transaction")
        if what == "rollback":
            self.spoiled = error
        raise error


class DuckDB(Server):
    name = "duckdb"
    extra = "duckdb"
    can_target = embedded = True
    has_savepoints = False

    def engine_options(self, url: URL, *, writes: bool) -> dict[str, Any]:
        return {"poolclass": NullPool}  # an open connection locks every other process out

    def fault(self, error: BaseException) -> Fault:
        text = str(error)
        if "Could not set lock" in text:
            return Fault.LOCKED
        if "conflict" in text.lower():
            return Fault.CONFLICT
        if "transaction is aborted" in text:
            return Fault.ABORTED
        if text.startswith("IO Error: Cannot open file"):
            return Fault.NO_LOGIN
        missing = text.startswith("Catalog Error: Table") and "does not exist" in text
        return Fault.NO_TABLE if missing else Fault.OTHER

    def has_index(self, connection: Connection, index: Index) -> bool:
        return True  # it has none: DuckDB scans fast, and its indexes trip over repeated updates

    def kept(self, result: CursorResult[Any]) -> CursorResult[Any]:
        # A connection has one result at a time: the next statement would end this one in silence.
        if getattr(result, "cursor", None) is not None and result.returns_rows:
            result.cursor_strategy = FullyBufferedCursorFetchStrategy(result.cursor)
        return result

    def rows_changed(self, result: CursorResult[Any]) -> int:
        return int(result.one()[0])

    def load_transaction(self, connection: Connection) -> LoadTransaction:
        return _Transaction(connection)

    def foreign_keys(self, connection: Connection, schema: str | None) -> dict[str, list[Any]]:
        return {}  # it cannot delete a parent and its child in one transaction in any order
