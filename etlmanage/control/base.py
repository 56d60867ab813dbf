"""What every command needs: the control database, and transactions on it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Concatenate

from sqlalchemy import Connection, TableClause

from etlmanage.db import Database, DatabaseSpec
from etlmanage.errors import DatabaseError
from etlmanage.ledger import location
from etlmanage.ledger.ledger import Ledger, P, T
from etlmanage.ledger.runs import instances, liveness
from etlmanage.ledger.runs.run_ledger import lease_seconds
from etlmanage.ledger.schema import revisions
from etlmanage.model.batches import batches
from etlmanage.monitor import listeners, reports
from etlmanage.monitor.reports import Row


class Base:
    def __init__(self, url: DatabaseSpec | None = None) -> None:
        self._url = url
        self._located: Database | None = None

    def _locate(self, *, create: bool = False) -> Database:
        """Find the control database, whatever the state of its schema."""
        if self._located is None:
            self._located = location.locate(self._url, Path.cwd, create=create)
        return self._located

    def _database(self, *, create: bool = False) -> Database:
        """Return the control database, with its schema ready for use."""
        return revisions.ready(self._locate(create=create), create=create)

    def _read(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return Ledger(self._database()).read(query, *args, **kwargs)

    def _read_in_batches(self, view: TableClause, ids: list[int]) -> Iterator[Row]:
        """Yield a view's rows by id. Neither memory nor a transaction grows with the history."""
        for batch in batches(ids):
            yield from self._read(reports.by_ids, view=view, ids=batch)

    def _write(self, change: Callable[[Connection], T]) -> T:
        listeners.follow_settings()  # a command may find runs dead
        return Ledger(self._database()).commit("command", change)

    def _refresh_and_read(self, query: Callable[[Connection], T]) -> T:
        """Run a query whose answer depends on which runs are alive."""
        self._database()  # here, so that its errors are not suppressed
        with suppress(DatabaseError):  # a user who may only read has the leases to go by
            self._refresh_liveness()
        return self._read(query)

    def _refresh_and_write(self, change: Callable[[Connection], T], *, dry_run: bool = False) -> T:
        """Make a change that depends on which runs are alive.

        With `dry_run` its transaction is one for reading, and `change` must not write.
        """
        self._refresh_liveness()
        return self._read(change) if dry_run else self._write(change)

    def _refresh_liveness(self) -> None:
        """Put on record what this machine knows better than the leases: who is dead, who alive."""
        running = self._read(instances.running)
        paused = [run for run in running if run.lease_expired and liveness.is_alive(run)]

        def correct(connection: Connection) -> None:
            liveness.declare_deaths(connection, running)
            for run in paused:
                instances.renew(connection, run.id, run.guid, lease_seconds())

        if paused or any(liveness.seems_dead(run) for run in running):
            self._write(correct)
