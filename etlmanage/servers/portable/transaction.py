"""A load's transaction where the server cannot be told to guard it, nor asked about it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from etlmanage.servers.base import Server
from etlmanage.servers.portable import statements
from etlmanage.servers.portable.watched import Watched
from etlmanage.servers.transaction import LoadTransaction, ended_error, refusal_error

flags = sa.Table(
    "etl_receipt_open",
    sa.MetaData(),
    sa.Column("increment_id", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("epoch", sa.BigInteger, primary_key=True, autoincrement=False),
)
_ADD_FLAG = sa.insert(flags)
_DELETE_FLAG = sa.delete(flags).where(*(column == sa.bindparam(column.name) for column in flags.c))


class FlaggedTransaction(LoadTransaction):
    """A transaction that first inserts an open flag, and deletes it just before it commits.

    So a flag that is missing then proves a rollback, and one that others can see proves a commit
    without the receipt. What was written is judged by the text of the statements.
    """

    def __init__(self, connection: sa.Connection, server: Server) -> None:
        super().__init__(connection)
        self._server = server
        self._own_flags: list[dict[str, int]] = []
        """A row of `flags` for each attempt whose work it holds."""
        self._is_dirty = False
        self._is_unwatched = False
        self._is_rolled_back = False
        self._writes_by_table: Counter[statements.SchemaAndTable] = Counter()
        self._lasting_tables: dict[str | None, set[str]] = {}
        """By schema."""
        sa.event.listen(connection, "before_cursor_execute", self._before_statement)

    def begin(self, lock_wait: float | None) -> None:
        self._is_rolled_back = False
        self.limit_lock_waits(lock_wait)
        for flag in self._own_flags:
            self._insert_flag(flag)
        self._is_dirty = False
        self.writes_at_begin = 0
        self._writes_by_table.clear()

    def limit_lock_waits(self, lock_wait: float | None) -> None:
        """Called first in each transaction, for a server whose lock waits can be bounded."""

    def work_for(self, increment_id: int, epoch: int) -> None:
        flag = {"increment_id": increment_id, "epoch": epoch}
        if flag not in self._own_flags:
            self._insert_flag(flag)
            self._own_flags.append(flag)

    def committed_early(self, increment_id: int) -> bool:
        query = sa.select(flags).where(flags.c.increment_id == increment_id)
        visible = [dict(row) for row in self.connection.execute(query).mappings()]
        own_epochs = [
            flag["epoch"] for flag in self._own_flags if flag["increment_id"] == increment_id
        ]
        left_behind = [flag for flag in visible if flag["epoch"] not in own_epochs]
        if left_behind:
            self.connection.execute(_DELETE_FLAG, left_behind)
        return bool(left_behind)

    def commit(self) -> None:
        for flag in self._own_flags:
            result = self.connection.execute(_DELETE_FLAG, flag)
            if self._server.target.rows_changed(result) != 1:
                self.spoiled = ended_error()
                raise self.spoiled
        self.connection.commit()

    def allow_rollback(self) -> None:
        self._is_rolled_back = True

    def is_open(self) -> bool:
        return not self._is_rolled_back

    def handed_out(self, connection: Any) -> Any:
        return Watched(connection, self)

    def mark_dirty(self) -> None:
        self._is_dirty = True

    def is_dirty(self) -> bool:
        return self._is_dirty

    def writes(self) -> object:
        counts = list(self._writes_by_table.items())  # another thread may be adding to them
        return sum(count for (schema, table), count in counts if self._is_lasting(schema, table))

    def note_statement(self, sql: str) -> None:
        """Record what a statement that is about to be sent may write."""
        if statements.may_write(sql):
            self._is_dirty = True
            if table := statements.written_table(sql):
                self._writes_by_table[table] += 1

    def check_statement(self, sql: str) -> None:
        """Raise if the transaction has ended, or if the statement would end it."""
        if self._is_rolled_back:
            raise ended_error()
        if ending := self._server.target.ends_transaction.match(sql.lstrip()):
            first_word = ending[0].split()[0]
            self.refuse(first_word.upper())

    def refuse(self, action: str) -> None:
        """Raise for a call or statement that would end the transaction."""
        if self._is_rolled_back and action == "rollback()":  # SQLAlchemy's, after `allow_rollback`
            return
        error = refusal_error(f"{action} would end the target's transaction")
        if action.lower().startswith(("rollback", "abort")):  # the script believes its work undone
            self.spoiled = error
        raise error

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        """For statements of our own, which must not count as the script's work."""
        was_dirty = self._is_dirty
        self._is_unwatched = True
        try:
            yield
        finally:
            self._is_dirty = was_dirty
            self._is_unwatched = False

    def _before_statement(self, _: object, cursor: object, sql: str, *rest: object) -> None:
        if not self._is_unwatched:
            self.note_statement(sql)

    def _insert_flag(self, flag: dict[str, int]) -> None:
        try:
            with self._unwatched():
                self.connection.execute(_ADD_FLAG, flag)
        except DBAPIError as error:
            if not self._server.breaks_constraint(error):
                raise
            self.spoiled = ended_error()  # the flag of the last transaction was committed
            raise self.spoiled from None

    def _is_lasting(self, schema: str | None, table: str) -> bool:
        """Whether it is a table that is not temporary. A view is not, since it may lead to one."""
        if schema not in self._lasting_tables:
            with self._unwatched():
                names = sa.inspect(self.connection).get_table_names(schema)
            self._lasting_tables[schema] = set(map(str.lower, names))
        return table in self._lasting_tables[schema]
