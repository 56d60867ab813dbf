"""`verify` and a late row, in a long history of windows against one a tenth as long."""

import statistics

import sqlalchemy as sa

from benchmarks.growth import copy
from benchmarks.harness import finished, new_database, ratio, table
from etlmanage import ControlDb
from etlmanage.ledger import ids
from etlmanage.ledger.schema.tables import increment
from etlmanage.targets.sql.receipts import receipt
from tests.support import engine, sql

WINDOWS = 52_560


def run(bench):
    large = WINDOWS * bench.times
    sizes = f"{large:,} windows, against {large // 10:,}"
    goals = {
        f"`verify` of five among {sizes}: time": "flat",
        "The same: peak memory": "flat",
        "`verify` of all, likewise: time": "10",
        "The same: its peak memory": "flat",
        "Mending one late row, likewise: time": "flat",
        "The same: that run's peak memory": "flat",
    }
    table(goals, [list(measure(bench, server, large)) for server in bench.servers])


def measure(bench, server, large):
    histories = [History(bench, server, size) for size in (large, large // 10)]
    for prepare, rounds in (
        (History.verify_five, 3),
        (History.verify_all, 1),
        (History.add_late, 3),
    ):
        found = [[history.run(prepare) for history in histories] for _ in range(rounds)]
        for place, unit in enumerate(("s", "MiB")):
            long, short = (statistics.median(r[side][place] for r in found) for side in (0, 1))
            yield f"{ratio(long, short)} (of {short:.3g} {unit})"
    for history in histories:
        history.require_right()


class History:
    """Copies of one real window, with its row and its receipt. The newest window is real too."""

    def __init__(self, bench, server, size):
        self._bench, self._last, self._late = bench, size + 101, 0
        self._urls = source, target, control = [new_database(server) for _ in range(3)]
        sql(source, "CREATE TABLE s (id BIGINT PRIMARY KEY, n BIGINT)")
        sql(target, "CREATE TABLE o (id BIGINT, n BIGINT, increment_id BIGINT)")
        sql(source, "INSERT INTO s VALUES (0, 0)")
        self.run()
        rows = sa.table("s", sa.column("id"), sa.column("n"))
        copy(source, rows, sa.true(), size, ["id", "n"])
        rows = sa.table("o", sa.column("id"), sa.column("n"), sa.column("increment_id"))
        copy(target, rows, sa.true(), size, ["id", "n", "increment_id"])
        [(first,)] = sql(control, "SELECT id FROM etl_increment")
        copy(control, increment, sa.true(), size, ["id", "epoch", "offset_start", "offset_end"])
        copy(target, receipt, sa.true(), size, ["increment_id", "epoch", "finished_epoch"])
        for url, id in ((control, increment.c.id), (target, receipt.c.increment_id)):
            start, end = (sa.cast(id - first + step, sa.Text) for step in (0, 1))
            sql(url, id.table.update().values(range_start=start, range_end=end))
        sql(control, f"UPDATE etl_increment SET receipted_at = started_at WHERE id > {first}")
        sql(control, f"UPDATE etl_source SET offset_frontier = {self._last}")
        with engine(control).begin() as connection:
            ids.raise_counter(connection, size + 200)
        sql(source, "CREATE INDEX by_n ON s (n)")
        sql(target, "CREATE INDEX by_increment ON o (increment_id)")
        sql(source, f"INSERT INTO s VALUES ({self._last}, {self._last})")
        for url in self._urls if server.name == "postgresql" else ():
            sql(url, "ANALYZE")  # as autovacuum would have
        self.run()

    def run(self, prepare=lambda _: None):
        prepare(self)
        seconds, peak = finished(self._bench.program("numbered.py", *self._urls)).stdout.split()
        return float(seconds), int(peak) / 1024

    def verify_five(self):
        ControlDb(self._urls[2]).verify("copy", start=1000, end=1005)

    def verify_all(self):
        ControlDb(self._urls[2]).verify("copy")

    def add_late(self):
        self._late += 1
        sql(self._urls[0], f"INSERT INTO s VALUES ({-self._late}, {self._last - self._late})")

    def require_right(self):
        source, target, control = self._urls
        assert sql(source, "SELECT count(*) FROM s") == sql(target, "SELECT count(*) FROM o")
        unverified = "SELECT count(*) FROM etl_increments WHERE verified_at IS NULL"
        assert sql(control, unverified) == [(self._late,)] and not ControlDb(control).check()
