"""Reading a query's values without loss. Each server has a subclass, as far as it needs one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import sqlalchemy as sa

from etlmanage.servers.reflected import type_of
from etlmanage.values.rows import feeds
from etlmanage.values.rows.feeds import Columns
from etlmanage.values.types import UNKNOWN, ColumnType


class Reader:
    """Making one learns the query's columns. `table` is given if they are all that table's own.

    Its values are as `writing/conversion.py` takes them. No type of SQLAlchemy's has touched them.
    """

    names: list[str]
    types: list[ColumnType]
    codes: list[Any]
    """The driver's own for those types."""

    def __init__(
        self, connection: sa.Connection, query: sa.Select[Any], table: sa.TableClause | None
    ) -> None:
        self.connection, self.query, self.table = connection, query, table
        self.until_closed = ExitStack()
        self.describe()

    def describe(self) -> None:
        """Set `names`, `types` and `codes`. Here that runs the query."""
        known = {name.lower(): kind for name, kind in self.types_in_table().items()}
        self._result = self.until_closed.enter_context(self.connection.execute(self.query))
        self.names = list(self._result.keys())
        self.codes = [column[1] for column in self._result.cursor.description]
        self.types = [known.get(name.lower(), UNKNOWN) for name in self.names]

    def types_in_table(self) -> dict[str, ColumnType]:
        if not isinstance(self.table, sa.TableClause):
            return {}
        columns = sa.inspect(self.connection).get_columns(self.table.name, self.table.schema)
        return {column["name"]: type_of(column["type"]) for column in columns}

    def portions(self) -> Iterator[Columns]:
        """The rows, a few megabytes at a time. No portion is empty."""
        return feeds.portions(iter(self._result.cursor.fetchone, None))

    def as_driver_gives(self, place: int) -> Callable[[Any], Any] | None:
        """For a script: what turns a value of that column, other than NULL, into the usual kind."""
        return None

    def close(self) -> None:
        self.until_closed.close()

    @contextmanager
    def tried(self, wrap: str) -> Iterator[tuple[sa.CursorResult[Any], str, Any]]:
        """Run the query inside `wrap`, in place of `{}`, as one that gives no rows.

        Yields that result, and the query's own SQL and parameters for `exec_driver_sql`.
        """
        sent: list[Any] = []

        def wrapped(_: object, __: object, sql: str, parameters: Any, *___: object) -> Any:
            sql += "\n"  # it may end in a comment
            sent[:] = sql, parameters
            return wrap.format(sql), parameters

        sa.event.listen(self.connection, "before_cursor_execute", wrapped, retval=True)
        try:
            result = self.connection.execute(self.query)
        finally:
            sa.event.remove(self.connection, "before_cursor_execute", wrapped)
        with result:
            yield result, sent[0], sent[1]
