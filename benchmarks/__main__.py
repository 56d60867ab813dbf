import argparse
import os
import platform
import sqlite3
from importlib.metadata import version

from benchmarks import (
    checks_growth,
    copying,
    counting,
    crowd,
    dashboard,
    delta,
    delta_growth,
    faults,
    flights,
    growth,
    keys_growth,
    large_values,
    many,
    memory,
    mirror,
    overhead,
    scale,
    trips,
)
from benchmarks.harness import Bench
from tests.support import Postgres, Sqlite, sql

PARTS = {
    part.__name__.split(".")[1]: part
    for part in (
        overhead,
        flights,
        trips,
        scale,
        growth,
        keys_growth,
        checks_growth,
        dashboard,
        many,
        memory,
        large_values,
        crowd,
        counting,
        copying,
        mirror,
        delta,
        delta_growth,
        faults,
    )
}

parser = argparse.ArgumentParser(prog="make bench")
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; default: all")
parser.add_argument("--times", type=int, default=1, help="multiply the size of the growth cases")
arguments = parser.parse_args()
chosen = [PARTS[name] for name in arguments.parts or PARTS]

with (
    Sqlite() as sqlite,
    Postgres(durable=True) as postgres,
    Bench(sqlite, postgres, times=arguments.times) as bench,
):
    [(server,)] = sql(postgres.new_database(), "SHOW server_version")
    print(
        f"{platform.machine()}, {os.cpu_count()} cores, fsync {bench.fsync_seconds() * 1e6:.0f} "
        f"µs, Python {platform.python_version()}, SQLAlchemy {version('sqlalchemy')}, SQLite "
        f"{sqlite3.sqlite_version}, PostgreSQL {server.split()[0]}\n"
    )
    print("| Measure | Goal | SQLite | PostgreSQL |\n|---|---|---|---|", flush=True)
    for part in chosen:
        part.run(bench)
