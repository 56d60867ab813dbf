"""A pytest plugin. Its `etl` fixture is a throwaway control database with a clock that you move."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

import pytest
from sqlalchemy import Connection, event

from etlmanage.api.entry import job_instance
from etlmanage.control import ControlDb
from etlmanage.control.lookup import find_job
from etlmanage.db import Role, open_database
from etlmanage.errors import NotFound
from etlmanage.ledger import ids
from etlmanage.ledger.runs import instances
from etlmanage.model import times
from etlmanage.model.limits import MAX_INTEGER
from etlmanage.model.records import InstanceRecord

T = TypeVar("T")


class Sandbox(ControlDb):
    """A `ControlDb` on a new SQLite file. `target` is the URL of an empty warehouse beside it."""

    def __init__(self, folder: Path) -> None:
        self.url = f"sqlite:///{folder / 'control.db'}"
        self._target_file = folder / "target.db"
        self.target = f"sqlite:///{self._target_file}"
        super().__init__(self.url)
        self._shift = timedelta(0)
        event.listen(self._locate().engine, "connect", self._shift_clock)
        self._database(create=True)

    @property
    def now(self) -> datetime:
        """The control database's clock, which ends time windows and dates every record."""
        return self._read(ids.clock)

    def advance(self, duration: times.Duration) -> None:
        self._shift += times.parse_duration(duration, "duration")

    def set_time(self, moment: times.Moment) -> None:
        """Move the clock to `moment` (UTC unless it has a zone), from where it runs on."""
        wanted = times.parse_moment(moment, times.parse_zone("UTC"), "moment")
        self._shift += wanted - self.now

    def last(self, job: str, *, work_item: object = None) -> InstanceRecord:
        """The latest run of a job, or of a step named `job/step`."""

        def read_latest(connection: Connection) -> InstanceRecord:
            job_id = find_job(connection, job, work_item).id
            latest = instances.previous(connection, job_id, MAX_INTEGER, None)
            if latest is None:
                raise NotFound(f"{job} has not run.")
            return latest

        self._refresh_liveness()
        return self._read(read_latest)

    def sql(self, statement: str, *parameters: Any) -> list[tuple[Any, ...]]:
        """Run and commit a statement on `target`, with `?` for each parameter. Returns its rows."""
        with closing(sqlite3.connect(self._target_file)) as connection, connection:
            return connection.execute(statement, parameters).fetchall()

    def step(self, function: Callable[..., T], *args: Any, **options: Any) -> T:
        """Run `function(step, *args)` alone, as the step `test/step`.

        `options` go to `job_instance`, where `target` defaults to this sandbox's.
        """
        options.setdefault("url", self.url)
        options.setdefault("target", self.target)
        with job_instance("test", **options) as job:
            return job.step("step", function, *args)

    def close(self) -> None:
        self._locate().close()
        open_database(self.target, Role.TARGET).close()

    def _shift_clock(self, connection: sqlite3.Connection, _: object) -> None:
        """Replace strftime on a new connection with one whose "now" is shifted.

        Every reading of SQLite's clock by etlmanage and its views is a call of strftime.
        """

        def strftime(form: str, moment: Any, *modifiers: str) -> Any:
            if moment == "now":
                modifiers = (f"{self._shift.total_seconds():+.3f} seconds", *modifiers)
            arguments = (form, moment, *modifiers)
            placeholders = ", ".join("?" for _ in arguments)
            with closing(sqlite3.connect(":memory:")) as unshifted:
                cursor = unshifted.execute(f"SELECT strftime({placeholders})", arguments)
                return cursor.fetchone()[0]

        connection.create_function("strftime", -1, strftime)


@pytest.fixture
def etl(
    tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch
) -> Iterator[Sandbox]:
    """A `Sandbox`, which every `job_instance` without a `url` uses during the test."""
    for name in list(os.environ):
        if name.startswith("ETLMANAGE_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OPENLINEAGE_DISABLED", "true")
    with closing(Sandbox(tmp_path_factory.mktemp("etlmanage"))) as sandbox:
        monkeypatch.setenv("ETLMANAGE_URL", sandbox.url)
        yield sandbox
