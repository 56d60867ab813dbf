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
        """Call `query(connection, ...)` in a transaction that only reads."""
        return self.database.transact(
            lambda connection: query(connection, *args, **kwargs),
            write=False,
            patience=self._patience,
        )

    def write(
        self, change: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call `change(connection, ...)` and commit. It must do no harm if it is made twice."""
        return self.commit(change.__name__, lambda connection: change(connection, *args, **kwargs))

    def commit(
        self,
        name: str,
        change: Callable[[Connection], T],
        was_committed: Callable[[Connection, T], bool] | None = None,
    ) -> T:
        """Call `change(connection)`, commit, and publish its events.

        `name` names the crash points around the commit. If the commit gets no answer,
        `was_committed` finds out whether it took effect. Without that, the change is made again.
        """

        def change_with_events(connection: Connection) -> tuple[T, list[events.Event]]:
            outbox: list[events.Event] = []
            connection.info[events.OUTBOX] = outbox
            return change(connection), outbox

        def took_effect(connection: Connection, outcome: tuple[T, list[events.Event]]) -> bool:
            result, _ = outcome
            return was_committed is not None and was_committed(connection, result)

        with faults.around(f"ledger {name}"):
            result, outbox = self.database.transact(
                change_with_events, patience=self._patience, was_committed=took_effect
            )
        events.publish(outbox, self.database)
        return result
