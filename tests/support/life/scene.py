"""A shop, the job `copy` that loads its orders by day, and the job `sums` that consumes that."""

import os
import shutil
import signal
import sqlite3
import tempfile
import traceback
from contextlib import closing
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cache
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from etlmanage import ControlDb, EtlManageError, job_instance
from etlmanage.db import close_all

try:
    from etlmanage.system import faults
except ModuleNotFoundError:  # a test also has 0.2.0 play this
    from etlmanage import faults

FIRST_DAY = date(2024, 3, 1)
IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
"""Waiting for a disk takes as long as the runs, and makes no difference to a killed process."""
SUM = sa.text("""SELECT date(at) AS day, sum(v) AS v FROM orders
                 WHERE increment_id = :key GROUP BY 1""")


class Row(NamedTuple):
    """One version of an order. No other has its `v`, a power of two, so a sum shows its rows."""

    id: int
    day: int
    v: int


class Load(NamedTuple):
    """The latest finished load of a window."""

    increment_id: int
    generation: int


@dataclass(frozen=True)
class Setup:
    is_plain: bool
    has_keys: bool
    deletes_missing: bool = False


SETUPS = {
    "plain": Setup(is_plain=True, has_keys=False),
    "plain_keyed": Setup(is_plain=True, has_keys=True),
    "plain_deleting": Setup(is_plain=True, has_keys=True, deletes_missing=True),
    "transforming": Setup(is_plain=False, has_keys=False),
    "transforming_keyed": Setup(is_plain=False, has_keys=True),
}


def day_of(text):
    return (date.fromisoformat(text[:10]) - FIRST_DAY).days


def noon(day):
    return f"{FIRST_DAY + timedelta(day)} 12:00:00"


@cache
def empty_control():
    """The bytes of a control database, since migrating one takes longer than several runs."""
    with tempfile.TemporaryDirectory() as folder:
        ControlDb(f"sqlite:///{folder}/control.db").upgrade()
        close_all()
        with closing(sqlite3.connect(f"{folder}/control.db")) as control:
            control.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return Path(folder, "control.db").read_bytes()


class Scene:
    def __init__(self, setup):
        self.setup = setup
        self.folder = Path(tempfile.mkdtemp(prefix="etlmanage-life-", dir=IN_MEMORY))
        self.today = 0
        """The first day that is not over, and so not loaded."""
        (self.folder / "control.db").write_bytes(empty_control())
        os.environ["ETLMANAGE_URL"] = self._url("control")
        self._sql("shop", "CREATE TABLE orders (id INTEGER PRIMARY KEY, v BIGINT, at DATETIME)")
        self._sql("shop", "CREATE INDEX by_time ON orders (at)")
        key = "PRIMARY KEY" if setup.has_keys else ""
        label = "" if setup.is_plain else "label TEXT,"
        tables = {
            "orders": f"id INTEGER {key}, v BIGINT, at DATETIME, {label}",
            "sums": "day TEXT, v BIGINT,",
        }
        for name, columns in tables.items():
            self._sql("dwh", f"CREATE TABLE {name} ({columns} increment_id BIGINT)")
            self._sql("dwh", f"CREATE INDEX {name}_by_increment ON {name} (increment_id)")

    def close(self):
        close_all()
        shutil.rmtree(self.folder)

    # What other programs do.

    def put_in_source(self, row):
        self._sql("shop", "REPLACE INTO orders VALUES (?, ?, ?)", row.id, row.v, noon(row.day))

    def delete_in_source(self, row):
        self._sql("shop", "DELETE FROM orders WHERE id = ?", row.id)

    def delete_in_copy(self, row):
        self._sql("dwh", "DELETE FROM orders WHERE v = ?", row.v)

    # What the warehouse holds.

    def copied(self):
        rows = self._sql("dwh", "SELECT id, at, v FROM orders")
        return sorted(Row(id, day_of(at), v) for id, at, v in rows)

    def sums(self):
        return sorted((day_of(day), v) for day, v in self._sql("dwh", "SELECT day, v FROM sums"))

    def loads(self):
        """By day. From the receipts, because the ledger lags behind them after a kill."""
        if not self._sql("dwh", "SELECT 1 FROM sqlite_master WHERE name = 'etl_receipt'"):
            return {}
        query = """SELECT range_start, increment_id, generation FROM etl_receipt
                   WHERE job = 'copy' AND outcome = 'done' AND range_start IS NOT NULL"""
        return {day_of(start): Load(*load) for start, *load in self._sql("dwh", query)}

    # The jobs.

    def run(self, job):
        """Run a job to its end. Returns the error with which etlmanage failed it, if any."""
        try:
            {"copy": self._copy, "sums": self._sums}[job]()
        except EtlManageError as error:
            return error
        return None

    def kill(self, job, point):
        """Run a job in a process that dies at its `point`th named point, if it gets that far."""
        close_all()
        if pid := os.fork():
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            assert code in (0, -signal.SIGKILL), f"{job} crashed"
            return
        passed = []

        def die_at_the_point(name):
            passed.append(name)
            if len(passed) == point:
                os.kill(os.getpid(), signal.SIGKILL)

        faults.hooks.append(die_at_the_point)
        try:
            self.run(job)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def _copy(self):
        declared = {"keys": {"orders": "id"}} if self.setup.has_keys else {"tables": ["orders"]}
        days = {"start": FIRST_DAY, "end": FIRST_DAY + timedelta(self.today), "size": "1d"}
        tracked = {"db": self._url("shop"), "column": "orders.at", "timezone": "UTC"}
        with job_instance("copy", target=self._url("dwh"), **declared) as job:
            for window in job.time_windows("orders", **tracked, **days):
                with window:
                    rows = window.read()
                    if not self.setup.is_plain:
                        rows = [{**row, "label": f"order {row['id']}"} for row in rows]
                    window.write("orders", rows)
            if self.setup.deletes_missing:
                present = [id for (id,) in self._sql("shop", "SELECT id FROM orders")]
                job.delete_missing("orders", present)

    def _sums(self):
        with job_instance("sums", target=self._url("dwh"), tables=["sums"]) as job:
            for taken in job.upstream("copy"):
                with taken:
                    taken.write("sums", taken.connection.execute(SUM, {"key": taken.key}))

    def _url(self, name):
        return f"sqlite:///{self.folder}/{name}.db"

    def _sql(self, name, statement, *parameters):
        with closing(sqlite3.connect(self.folder / f"{name}.db", isolation_level=None)) as db:
            db.execute("PRAGMA synchronous = OFF")
            return db.execute(statement, parameters).fetchall()
