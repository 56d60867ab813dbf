"""Whether a long history slows anything down."""

from datetime import datetime, timezone
from functools import partial
from time import perf_counter

import sqlalchemy as sa

from benchmarks.harness import medians, new_database, ratio, table, timed
from etlmanage import ControlDb, job_instance
from etlmanage.ledger import ids
from etlmanage.ledger.schema import tables
from etlmanage.targets.sql.receipts import receipt
from tests.support import engine, sql

GOALS = {
    "Start, with a million runs and increments, against none": "1.2",
    "Plan, likewise": "1.2",
    "Checkpoint, likewise": "1.2",
    "`status` with a million, against a thousand": "2",
}
JOBS = 10
LONG_AGO = datetime(2020, 1, 1, tzinfo=timezone.utc)


def run(bench):
    table(GOALS, [measure(server) for server in bench.servers])


def measure(server):
    none, thousand, million = (Warehouse(server, size) for size in (0, 1000, 1_000_000))
    cells = []
    for phase in ("start", "plan", "checkpoint"):
        found = medians({one: partial(one.seconds, phase) for one in (none, million)}, 101)
        cells.append(ratio(found[million], found[none]))
    found = medians(
        {one: partial(timed, ControlDb(one.url).status) for one in (thousand, million)}, 51
    )
    return [*cells, ratio(found[million], found[thousand])]


class Warehouse:
    """Ten jobs, whose history is copies of one real run, with a receipt for each increment."""

    def __init__(self, server, size):
        self.url, self.target = new_database(server), new_database(server)
        self.ends = dict.fromkeys(range(JOBS), 0)
        for number in self.ends:
            self.load(number)
        if size:
            self.multiply(size // JOBS)
        for number in self.ends:
            self.load(number)
        for url in (self.url, self.target):
            if server.name == "postgresql":  # as autovacuum would have
                with engine(url, isolation_level="AUTOCOMMIT").connect() as connection:
                    connection.exec_driver_sql("VACUUM ANALYZE")

    def seconds(self, phase):
        return self.load(0)[phase]

    def load(self, number):
        self.ends[number] += 1
        began = perf_counter()
        with job_instance(f"job_{number}", url=self.url, target=self.target) as job:
            started = perf_counter()
            for window in job.offset_windows("ids", start=0, end=self.ends[number]):
                planned = perf_counter()
                with window:
                    window.checkpoint(0)
                    checkpoint = timed(partial(window.checkpoint, 1))
        return {"start": started - began, "plan": planned - started, "checkpoint": checkpoint}

    def multiply(self, times):
        copies = sa.select(sa.literal(1, sa.BigInteger).label("n")).cte("copies", recursive=True)
        copies = copies.union_all(sa.select(copies.c.n + 1).where(copies.c.n < times))
        n, stride = copies.c.n, 2 * JOBS
        bounds = {"offset_start": n, "offset_end": n + 1}
        bounds |= {f"range_{name[7:]}": sa.cast(value, sa.Text) for name, value in bounds.items()}
        shifted = [
            "id",
            "increment_id",
            "epoch",
            "finished_epoch",
            "instance_id",
            "root_id",
            "origin_id",
        ]

        def copied(column):
            if column.name in shifted:
                return column + n * stride
            if column.name.endswith("_at") and column.name != "stop_requested_at":
                return sa.literal(LONG_AGO, column.type)
            return bounds.get(column.name, column)

        for url, one in [
            (self.url, tables.instance),
            (self.url, tables.increment),
            (self.target, receipt),
        ]:
            rows = sa.select(*map(copied, one.c)).select_from(copies.join(one, sa.true()))
            with engine(url).begin() as connection:
                connection.execute(one.insert().from_select(one.c.keys(), rows))
        with engine(self.url).begin() as connection:
            ids.raise_counter(connection, (times + 1) * stride)
        sql(self.url, tables.source.update().values(offset_frontier=times + 1))
        self.ends = dict.fromkeys(self.ends, times + 1)
