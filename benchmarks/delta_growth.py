"""Whether an increment in Delta costs more for each one that the run has written before it."""

import shutil
from statistics import mean

from benchmarks.harness import finished, new_database, ratio, table

INCREMENTS = 600


def run(bench):
    count = INCREMENTS * bench.times
    goal = {f"The last hundred of {count:,} one-row Delta increments, against the first": "flat"}
    table(goal, [measure(bench, server, count) for server in bench.servers])


def measure(bench, server, count):
    lake = bench.folder / "growing_lake"
    program = bench.program("delta_increments.py", new_database(server), lake, count)
    seconds = list(map(float, finished(program).lines))
    assert len(seconds) == count
    shutil.rmtree(lake)
    first, last = mean(seconds[1:101]), mean(seconds[-100:])  # the very first makes the table
    return [f"{ratio(last, first)} (of {first * 1000:.0f} ms)"]
