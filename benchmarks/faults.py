"""Rows lost and repeated under six faults, for each way of loading one PostgreSQL table."""

import random
import time
from collections import Counter

from benchmarks.harness import timed
from tests.support import engine, sql

LOADERS = {
    "Hand-written watermark": ("by_watermark.py", "default", None),
    "dlt, defaults": ("by_dlt.py", "default", "dlt"),
    "dlt, remedies": ("by_dlt.py", "remedies", "dlt"),
    "etlmanage, defaults": ("by_etlmanage.py", "default", None),
    "etlmanage, `coalesce`": ("by_etlmanage.py", "remedies", None),
}
DEFAULT_LAG = 5
INSERT = "INSERT INTO events (updated_at, amount) "


class Scene:
    """A source with ten days of rows, an empty target, and one way of loading."""

    def __init__(self, bench, loader, rows):
        self.bench, self.loader = bench, loader
        self.source, self.target, self.state = (bench.postgres.new_database() for _ in range(3))
        sql(
            self.source,
            "CREATE TABLE events (id bigserial PRIMARY KEY, amount int NOT NULL,"
            " created_at timestamptz(0) NOT NULL DEFAULT now(), updated_at timestamptz(0))",
        )
        spread = f"timestamptz '2024-01-01 00:00Z' + n * interval '10 days' / {rows}"
        sql(self.source, INSERT + f"SELECT {spread}, n FROM generate_series(0, {rows} - 1) n")

    def start(self, *args):
        program, mode, peer = self.loader
        return self.bench.program(
            program, self.source, self.target, self.state, mode, *args, peer=peer
        )

    def load(self, *args):
        return self.start(*args).wait(timeout=600)

    def result(self):
        time.sleep(DEFAULT_LAG + 2)
        if self.load() != 0:
            return "stops with an error"
        wanted, got = (
            sql(url, f"SELECT id, amount FROM {table}")
            for url, table in [(self.source, "events"), (self.target, "warehouse.events")]
        )
        lost = len(set(wanted) - set(got))
        repeated = sum(times - 1 for times in Counter(id for id, _ in got).values())
        return f"{lost:,} / {repeated:,}"


def late_commit(new_scene):
    scene = new_scene(1000)
    with engine(scene.source).begin() as slow:
        slow.exec_driver_sql(INSERT + "VALUES (now(), -1)")
        time.sleep(2)
        sql(scene.source, INSERT + "VALUES (now(), -2)")
        time.sleep(DEFAULT_LAG + 2)
        assert scene.load() == 0
    return scene


def null_cursor(new_scene):
    scene = new_scene(1000)
    assert scene.load() == 0
    sql(scene.source, INSERT + "VALUES (NULL, -1)")
    return scene


def tied_timestamp(new_scene):
    """A row comes later with the second of the last one. Its transaction is open meanwhile."""
    scene = new_scene(1000)
    with engine(scene.source).begin() as slow:
        second = slow.exec_driver_sql("SELECT now()").scalar()
        sql(scene.source, INSERT + "VALUES (:second, -1)", second=second)
        assert scene.load() == 0
        slow.exec_driver_sql(INSERT + "VALUES (now(), -2)")
    return scene


def two_starts(new_scene):
    scene = new_scene(1000)
    assert scene.load() == 0
    sql(scene.source, INSERT + "SELECT now(), n FROM generate_series(1, 50000) n")
    time.sleep(DEFAULT_LAG + 2)
    for process in [scene.start(), scene.start()]:
        process.wait(timeout=600)
    return scene


def kills(new_scene):
    whole = timed(new_scene(50_000).load)
    scene, moments = new_scene(50_000), random.Random(1)
    for _ in range(5):
        process = scene.start()
        time.sleep(whole * moments.uniform(0.2, 0.8))
        process.kill()
    return scene


def reload_of_one_day(new_scene):
    scene = new_scene(1000)
    assert scene.load() == 0
    day = ("2024-01-05T00:00:00+00:00", "2024-01-06T00:00:00+00:00")
    sql(scene.source, "UPDATE events SET amount = -amount WHERE amount BETWEEN 400 AND 499")
    assert scene.load(*day) == 0
    return scene


FAULTS = {
    "Late commit": late_commit,
    "NULL cursor": null_cursor,
    "Tied timestamp": tied_timestamp,
    "Two starts at once": two_starts,
    "Five kills": kills,
    "Reload of one day": reload_of_one_day,
}


def run(bench):
    print(f"\n| Rows lost / repeated | {' | '.join(LOADERS)} |\n{'|---' * (len(LOADERS) + 1)}|")
    for name, fault in FAULTS.items():
        scenes = (fault(lambda rows, one=one: Scene(bench, one, rows)) for one in LOADERS.values())
        print(f"| {name} | {' | '.join(scene.result() for scene in scenes)} |", flush=True)
