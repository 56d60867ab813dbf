"""A load's transaction where the server cannot be told to guard it, nor asked about it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from etlmanage.servers.base import Server
from etlmanage.servers.portable.watched import Watched
from etlmanage.servers.transaction import LoadTransaction, ended, refusal

flags = sa.Table(
    "etl_receipt_open",
    sa.MetaData(),
    sa.Column("increment_id", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("epoch", sa.BigInteger, primary_key=True, autoincrement=False),
)
_ADD_FLAG = sa.insert(flags)
_DELETE_FLAG = sa.delete(flags).where(*(one == sa.bindparam(one.name) for one in flags.c))

_CHANGES_NOTHING = re.compile(
    r"(?is)[\s(]*((select|with)\b(?=.*\bfrom\b)(?!.*\b(into|insert|update|delete|merge|exec\w*)\b)"
    r"|(show|savepoint|release|rollback|save\s+transaction)\b|if @@trancount = 0 begin)"
)
_LITERAL = re.compile(r"'[^'\n]*'")
_NAME = r"""(?:"[^"]+"|`[^`]+`|\[[^]]+]|[\w$]+)"""
_WRITTEN = re.compile(
    r"(?is)(?:\s|--[^\n]*\n|/\*.*?\*/)*(?:insert|update(?:\s+or\s+insert)?|delete|merge)\s+"
    rf"(?:(?:into|from)\s+)?(?:({_NAME})\.)?({_NAME})(?![\w$.])"
)


class FlaggedTransaction(LoadTransaction):
    """Each begins by inserting a flag for the attempt, and deletes it just before it commits.

    So a flag that is missing then proves a rollback, and one that others can see proves a commit
    without the receipt. What was written is judged by the text of the statements.
    """

    def __init__(self, connection: sa.Connection, server: Server) -> None:
        super().__init__(connection)
        self._server = server
        self._attempts: list[dict[str, int]] = []
        self._is_dirty = self._is_unwatched = self._is_rolled_back = False
        self._written: Counter[tuple[str | None, str]] = Counter()
        self._lasting: dict[str | None, set[str]] = {}
        sa.event.listen(connection, "before_cursor_execute", self._before_statement)

    def begin(self, lock_wait: float | None) -> None:
        self._is_rolled_back = False
        self.start(lock_wait)
        for attempt in self._attempts:
            self._flag(attempt)
        self._is_dirty, self.writes_at_begin = False, 0
        self._written.clear()

    def start(self, lock_wait: float | None) -> None:
        """For a server whose lock waits can be bounded."""

    def work_for(self, increment_id: int, epoch: int) -> None:
        if (attempt := {"increment_id": increment_id, "epoch": epoch}) not in self._attempts:
            self._flag(attempt)
            self._attempts.append(attempt)

    def committed_early(self, increment_id: int) -> bool:
        own = [one["epoch"] for one in self._attempts if one["increment_id"] == increment_id]
        found = sa.select(flags).where(flags.c.increment_id == increment_id)
        left = [dict(one) for one in self.connection.execute(found).mappings()]
        left = [one for one in left if one["epoch"] not in own]
        if left:
            self.connection.execute(_DELETE_FLAG, left)
        return bool(left)

    def commit(self) -> None:
        for attempt in self._attempts:
            if (
                self._server.target.rows_changed(self.connection.execute(_DELETE_FLAG, attempt))
                != 1
            ):
                self.spoiled = ended()
                raise self.spoiled
        self.connection.commit()

    def allow_rollback(self) -> None:
        self._is_rolled_back = True

    def is_open(self) -> bool:
        return not self._is_rolled_back

    def handed_out(self, connection: Any) -> Any:
        return Watched(connection, self)

    def may_have_written(self) -> None:
        self._is_dirty = True

    def is_dirty(self) -> bool:
        return self._is_dirty

    def writes(self) -> object:
        return sum(number for name, number in list(self._written.items()) if self._lasts(*name))

    def sending(self, sql: str) -> None:
        if not _CHANGES_NOTHING.match(_LITERAL.sub("''", sql)):
            self._is_dirty = True
            if found := _WRITTEN.match(sql):
                schema, name = (one and one.strip('"`[]').lower() for one in found.groups())
                self._written[schema, name] += 1

    def screen(self, sql: str) -> None:
        if self._is_rolled_back:
            raise ended()
        if found := self._server.target.ends_transaction.match(sql.lstrip()):
            self.refuse(found[0].split()[0].upper())

    def refuse(self, what: str) -> None:
        if self._is_rolled_back and what == "rollback()":  # SQLAlchemy's, after `allow_rollback`
            return
        error = refusal(f"{what} would end the target's transaction")
        if what.lower().startswith(("rollback", "abort")):  # the script believes its work undone
            self.spoiled = error
        raise error

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        was_dirty, self._is_unwatched = self._is_dirty, True
        try:
            yield
        finally:
            self._is_dirty, self._is_unwatched = was_dirty, False

    def _before_statement(self, _: object, cursor: object, sql: str, *rest: object) -> None:
        if not self._is_unwatched:
            self.sending(sql)

    def _flag(self, attempt: dict[str, int]) -> None:
        try:
            with self._unwatched():
                self.connection.execute(_ADD_FLAG, attempt)
        except DBAPIError as error:
            if not self._server.breaks_constraint(error):
                raise
            self.spoiled = ended()  # the last one was committed
            raise self.spoiled from None

    def _lasts(self, schema: str | None, name: str) -> bool:
        """SQLAlchemy lists no temporary table, and no view, which may lead to one."""
        if schema not in self._lasting:
            with self._unwatched():
                found = sa.inspect(self.connection).get_table_names(schema)
            self._lasting[schema] = set(map(str.lower, found))
        return name in self._lasting[schema]
