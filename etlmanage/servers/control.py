"""A server's part as the control database."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from sqlalchemy import Connection, Table, func, insert, select
from sqlalchemy.exc import IntegrityError


class Sql(NamedTuple):
    """A statement as the driver takes it."""

    text: str
    parameters: Any = None
    must_change: bool = False
    """Whether `Unchanged` is raised if it changes no row."""


class Unchanged(Exception):
    """A statement that must change a row has found none, and none after it was carried out."""


class Answer(NamedTuple):
    """What the server replied to one statement."""

    changed_rows: int
    rows: Sequence[Any]
    last_id: Any


class ControlPart:
    """The part of a server that can be the control database.

    This standard one sends each statement by itself, and draws ids by inserting into a table.
    """

    large_query_setting: str | None = None
    """A statement that goes ahead of a query with a large plan, and lasts for its transaction."""

    def begin_batch(self, connection: Connection, *, write: bool) -> list[str] | None:
        """Return the statements that open a batch, in place of a call of `Server.begin`.

        None means that there are no batches: `send` takes only one statement at a time.
        """
        return None

    def send(self, connection: Connection, statements: Sequence[Sql]) -> list[Answer]:
        """Run the statements on the driver's own connection, and return an answer for each."""
        [statement] = statements
        cursor = connection.connection.cursor()
        cursor.execute(statement.text, statement.parameters or ())
        rows = cursor.fetchall() if cursor.description else ()
        answer = Answer(
            changed_rows=cursor.rowcount, rows=rows, last_id=getattr(cursor, "lastrowid", None)
        )
        cursor.close()
        if statement.must_change and not answer.changed_rows:
            raise Unchanged
        return [answer]

    def next_id(self, counter: Table) -> str:
        """Return SQL that draws an id, and gives it as its result or as the id of a new row."""
        return f"INSERT INTO {counter.name} VALUES (NULL)"

    def last_id(self, connection: Connection, counter: Table) -> int:
        """Return the highest id that has been drawn, or 0."""
        return connection.scalar(select(func.max(counter.c.id))) or 0

    def raise_counter(self, connection: Connection, counter: Table, to: int) -> None:
        """Make sure that every id drawn from now on is higher than `to`."""
        if self.last_id(connection, counter) < to:
            with suppress(IntegrityError):  # another process has raised it meanwhile
                connection.execute(insert(counter), {"id": to})

    def storable(self, connection: Connection, text: str) -> str:
        """Return the text with escapes for the characters that the database may not hold."""
        return text
