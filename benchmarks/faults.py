"""Rows lost and repeated under each fault, for each way of loading one PostgreSQL table."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import timed
from tests.support import engine, sql

LOADERS = {
    "Hand-written watermark": ("by_watermark.py", "default", None),
    "dlt, defaults": ("by_dlt.py", "default", "dlt"),
    "dlt, remedies": ("by_dlt.py", "remedies", "dlt"),
    "etlmanage, defaults": ("by_etlmanage.py", "default", None),
    "etlmanage, remedies": ("by_etlmanage.py", "remedies", None),
}
DEFAULT_LAG = 5
INSERT = "INSERT INTO events (updated_at, amount) "


class Scene:
    """A source with ten days of rows, an empty target, and one way of loading."""

    def __init__(self, bench, loader, rows):
        self.bench, self.loader, self.name = bench, loader, "events"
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
        places = (self.source, self.target, self.state)
        return self.bench.program(program, *places, mode, *args, peer=peer, JOB=self.name)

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
        left = len({id for id, _ in got} - {id for id, _ in wanted})
        return f"{lost:,} / {repeated:,}" + f", {left:,} left over" * bool(left)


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


def back_dated_row(new_scene):
    scene = new_scene(1000)
    assert scene.load() == 0
    sql(scene.source, INSERT + "VALUES ('2024-01-03 12:00Z', -1)")
    return scene


def renamed_job(new_scene):
    scene = new_scene(1000)
    assert scene.load() == 0
    scene.name = "renamed"
    return scene


def truncated_target(new_scene):
    scene = new_scene(1000)
    assert scene.load() == 0
    sql(scene.target, "TRUNCATE warehouse.events")
    return scene


def another_database(new_scene):
    """One run reads a development copy, which has a newer row than any of the real source."""
    scene, copy = new_scene(1000), new_scene(1000)
    assert scene.load() == 0
    sql(scene.source, INSERT + "VALUES (now(), -1)")
    time.sleep(2)
    sql(copy.source, "INSERT INTO events VALUES (5000, -2, now(), now())")
    time.sleep(DEFAULT_LAG + 2)
    real, scene.source = scene.source, copy.source
    scene.load()
    scene.source = real
    return scene


def hard_delete(new_scene):
    scene = new_scene(1000)
    assert scene.load() == 0
    sql(scene.source, "DELETE FROM events WHERE id <= 10")
    return scene


FAULTS = {
    "Late commit": late_commit,
    "NULL cursor": null_cursor,
    "Tied timestamp": tied_timestamp,
    "Two starts at once": two_starts,
    "Five kills": kills,
    "Reload of one day": reload_of_one_day,
    "Back-dated row": back_dated_row,
    "Renamed job": renamed_job,
    "Truncated target": truncated_target,
    "Another database": another_database,
    "Hard delete": hard_delete,
}


def run(bench):
    print(f"\n| Rows lost / repeated | {' | '.join(LOADERS)} |\n{'|---' * (len(LOADERS) + 1)}|")
    for name, fault in FAULTS.items():

        def outcome(loader, fault=fault):
            return fault(lambda rows: Scene(bench, loader, rows)).result()

        # Side by side, since most of the time goes by in waiting. Kills need the machine alone.
        with ThreadPoolExecutor(1 if fault in (kills, two_starts) else len(LOADERS)) as pool:
            print(f"| {name} | {' | '.join(pool.map(outcome, LOADERS.values()))} |", flush=True)
