"""Writers with slow transactions against loaders that run over and over: `python -m tests.soak`.

Exits 1 if etlmanage lost or repeated a row or stood still, or if a plain watermark lost none,
for then the soak has shown nothing.
"""

import argparse
import logging
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import sqlalchemy as sa

from etlmanage import job_instance
from tests.support import Postgres, engine, sql
from tests.support.rows import create_table, numbers, put
from tests.support.shop import EVENTS, IDS

WRITERS = 8
STAMPS = ["now()"] * (WRITERS - 2) + [f"now() - interval '{n} min'" for n in (2, 7)]
"""Two writers stamp rows by a clock that is minutes behind."""
ROLLED_BACK = 0.2
DEFAULT_LAG = 5


@dataclass(frozen=True)
class Outcome:
    rows: int
    runs: int
    meanwhile: int
    """Rows loaded before the writers stopped."""
    lost: int
    repeated: int


def write(url, until, longest, chance, stamp):
    with engine(url).connect() as connection:
        while time.monotonic() < until:
            rows = chance.randint(1, 10)
            length = chance.uniform(0, longest) * chance.choice([1, 0.1, 0.01])
            for _ in range(rows):
                connection.exec_driver_sql(f"INSERT INTO events (at) VALUES ({stamp})")
                time.sleep(length / rows)
            (connection.rollback if chance.random() < ROLLED_BACK else connection.commit)()


def by_windows(table, column, source, control, target, lag):
    def run():
        with job_instance(table, url=control, target=target, tables=[table]) as job:
            options = {"db": source, "column": EVENTS.c[column]}
            if column == "at":
                options["replay_late"] = "1d"  # for the writers whose clocks are behind
                plan = job.time_windows("events", start="2024-01-01", lag=lag, **options)
            else:
                plan = job.offset_windows("events", start=0, **options)
            for window in plan:
                with window:
                    put(window, window.source.scalars(IDS.where(window.where())).all(), table)

    return run


def by_watermark(table, column, source, target):
    seen = []

    def run():
        newer = [EVENTS.c[column] > max(seen)] if seen else []
        if rows := sql(source, sa.select(EVENTS).where(*newer)):
            seen.append(max(getattr(row, column) for row in rows))
            sql(target, f"INSERT INTO {table} (n) VALUES {', '.join(f'({r.id})' for r in rows)}")

    return run


def soak(server, new_database, *, seconds, longest, lag=None, seed=0):
    """The outcome of each loader. Loaders have only SELECT on the source."""
    url, control, target = new_database(), new_database(), new_database()
    sql(url, "CREATE TABLE events (id bigserial PRIMARY KEY, at timestamptz DEFAULT now())")
    sql(url, "CREATE INDEX ON events (at)")
    source, writer = server.new_role(url, "SELECT"), server.new_role(url, "INSERT")
    loaders = {}
    for by, column in {"time": "at", "id": "id"}.items():
        ours, plain = f"etlmanage_by_{by}", f"watermark_by_{by}"
        loaders[ours] = by_windows(ours, column, source, control, target, lag)
        loaders[plain] = by_watermark(plain, column, source, target)
    for table, run in loaders.items():
        create_table(target, table)
        run()
    finished = threading.Event()

    def repeat(run):
        runs = 1
        while not finished.wait(0.2):
            run()
            runs += 1
        run()
        return runs

    with ThreadPoolExecutor(WRITERS + len(loaders)) as pool:
        until = time.monotonic() + seconds
        chances = [random.Random(f"{seed} {n}") for n in range(WRITERS)]
        each = zip(chances, STAMPS, strict=True)
        writers = [pool.submit(write, writer, until, longest, *one) for one in each]
        runs = {table: pool.submit(repeat, run) for table, run in loaders.items()}
        try:
            time.sleep(seconds)
            meanwhile = {table: len(numbers(target, table)) for table in loaders}
            for one in writers:
                one.result()
            time.sleep(DEFAULT_LAG if lag is None else lag)
        finally:
            finished.set()

    committed = {id for (id,) in sql(url, IDS)}
    outcomes = {}
    for table in loaders:
        loaded = Counter(numbers(target, table))
        outcomes[table] = Outcome(
            rows=len(committed),
            runs=runs[table].result(),
            meanwhile=meanwhile[table],
            lost=len(committed - set(loaded)),
            repeated=(loaded - Counter(committed)).total(),
        )
    return outcomes


def failures(outcomes):
    return [
        name
        for name, one in outcomes.items()
        if (one.lost or one.repeated or not one.meanwhile if "etlmanage" in name else not one.lost)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--longest", type=float, default=10, help="seconds of one transaction")
    parser.add_argument("--seed", type=int, default=0)
    options = vars(parser.parse_args())
    logging.getLogger("etlmanage").setLevel(logging.ERROR)  # nearly every run is held back
    with Postgres() as server:
        outcomes = soak(server, server.new_database, **options)
    print(f"{'loader':20}", *(f"{name:>10}" for name in Outcome.__dataclass_fields__))
    for name, outcome in outcomes.items():
        print(f"{name:20}", *(f"{n:10}" for n in vars(outcome).values()))
    if failed := failures(outcomes):
        sys.exit(f"Not as expected: {', '.join(failed)}")


if __name__ == "__main__":
    main()
