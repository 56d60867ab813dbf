"""Transactions on the control database."""

from __future__ import annotations

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection

from etlmanage.db import Database
from etlmanage.ledger import events
from etlmanage.system import faults

P = ParamSpec("P")
T = TypeVar("T")


class Ledger:
    """The one way to read or change the control database. It publishes events after a commit.

    The functions of this package take a connection and never commit. Here each gets a transaction,
    and is run again after a conflict, or an outage of up to `patience` seconds.
    """

    def __init__(self, database: Database, patience: float = 2.0) -> None:
        self.database = database
        self._patience = patience

    def read(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return self.database.transact(
            lambda db: query(db, *args, **kwargs), write=False, patience=self._patience
        )

    def write(
        self, change: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """For a change that does no harm if it is made twice."""
        return self.commit(change.__name__, lambda db: change(db, *args, **kwargs))

    def commit(
        self,
        name: str,
        change: Callable[[Connection], T],
        was_committed: Callable[[Connection, T], bool] | None = None,
    ) -> T:
        """`name` is that of its fault points. `was_committed` looks, if a commit got no answer."""

        def work(connection: Connection) -> tuple[T, list[events.Event]]:
            outbox: list[events.Event] = []
            connection.info[events.OUTBOX] = outbox
            return change(connection), outbox

        def look(connection: Connection, done: tuple[T, list[events.Event]]) -> bool:
            return bool(was_committed and was_committed(connection, done[0]))

        with faults.around(f"ledger {name}"):
            result, outbox = self.database.transact(
                work, patience=self._patience, was_committed=look
            )
        events.publish(outbox, self.database)
        return result
