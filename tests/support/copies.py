"""Jobs that each copy a table of their own. They keep to the public API of 0.2.0."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from etlmanage import ControlDb, job_instance
from tests.support.databases import sql
from tests.support.lakes import Lake
from tests.support.release_scene import die

SUM = sa.text("SELECT sum(n) AS n FROM orders WHERE increment_id = :id GROUP BY increment_id")


def plain(window):
    window.write("orders", window.read())


@dataclass(frozen=True)
class Copy:
    """The job `name` tracks `orders (id, n, note)` by `n`, in windows of ten.

    Its source is a SQLite file, and so is its target unless `warehouse` names one.
    """

    folder: Path
    name: str
    warehouse: str | None = None

    @property
    def source(self):
        return f"sqlite:///{self.folder}/{self.name}-shop.db"

    @property
    def target(self):
        return self.warehouse or f"sqlite:///{self.folder}/{self.name}-dwh.db"

    def create(self, *numbers, has_keys=False):
        self.change("CREATE TABLE orders (id INTEGER PRIMARY KEY, n INT, note TEXT DEFAULT 'de')")
        self.change("CREATE INDEX by_n ON orders (n)")
        self.add(*numbers)
        if self.target.startswith("delta"):
            return self
        key = "PRIMARY KEY" if has_keys else ""
        orders = f"id INT {key}, n INT, note VARCHAR(200)"
        for table, columns in [("orders", orders), ("sums", "n INT")]:
            sql(self.target, f"CREATE TABLE {table} ({columns}, increment_id BIGINT)")
            sql(self.target, f"CREATE INDEX {table}_by_increment ON {table} (increment_id)")
        return self

    def change(self, statement):
        with closing(sqlite3.connect(sa.make_url(self.source).database)) as shop, shop:
            shop.execute("PRAGMA synchronous = OFF")
            shop.execute(statement)

    def add(self, *numbers):
        for n in numbers:
            self.change(f"INSERT INTO orders (id, n) VALUES ({n}, {n})")

    def load(self, block=plain, *, as_job=None, plan=None, deletes_missing=False, **options):
        """Run the job. Returns the start of each window that it was handed."""
        handed = []
        defaults = {"target": self.target, "tables": [] if "keys" in options else ["orders"]}
        tracked = {"db": self.source, "column": "orders.n", "start": 0, "size": 10, "lag": 0}
        with job_instance(as_job or self.name, **defaults | options) as job:
            for window in job.offset_windows("orders", **tracked | (plan or {})):
                with window:
                    handed.append(window.start)
                    block(window)
            if deletes_missing:
                job.delete_missing("orders", sql(self.source, "SELECT id FROM orders"))
        return handed

    def sum(self):
        """Run a consumer that stores one sum for each increment. Returns the total."""
        with job_instance(f"{self.name}_sums", target=self.target, tables=["sums"]) as job:
            for taken in job.upstream(self.name):
                with taken:
                    taken.write("sums", taken.connection.execute(SUM, {"id": taken.key}))
        return self.total()

    def total(self):
        return sum(n for (n,) in sql(self.target, "SELECT n FROM sums"))

    def copied(self):
        if self.target.startswith("delta"):
            return Lake(self.target).numbers("orders")
        return sorted(n for (n,) in sql(self.target, "SELECT n FROM orders"))

    def findings(self):
        """The kinds that are open for the job, and for those whose names begin with its own."""
        found = ControlDb().findings()
        return [row["kind"] for row in found if row["job"].startswith(self.name)]


def copy_and_die_after_the_commit(window):
    """The target then has a receipt of which the ledger has not heard."""

    from etlmanage import faults  # only 0.2.0 runs this, and has them there

    def die_after_the_target(point):
        if point.startswith("after target"):
            die()

    plain(window)
    faults.hooks.append(die_after_the_target)
