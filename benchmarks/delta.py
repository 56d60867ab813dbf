"""The flights by month into a Delta table, against bare `write_deltalake` calls."""

import shutil
from functools import partial

from deltalake import DeltaTable

from benchmarks.flights import FLIGHTS
from benchmarks.harness import finished, medians, new_database, ratio, table, timed
from tests.support import sql

GOALS = {
    "The flights by month into Delta, both reading alike": "1.20",
    "The same with a tracked column and `read()`": "",
    "The same from Arrow data in memory, the loop alone": "",
    "Peak memory of one Delta commit of 40 times the flights, against 10 times": "flat",
}


def run(bench):
    table(GOALS, [measure(bench, server) for server in bench.servers])


def measure(bench, server):
    source, lake = new_database(server), bench.folder / "lake"
    finished(bench.program("flights_load.py", "fill", source, source))
    sql(source, "ANALYZE")

    def load(how, copies=1):
        """The seconds of the whole process, and the figure that it prints."""
        control, said = new_database(server), []
        finished(bench.program("instance.py", control, "once"))  # migrated beforehand
        program = partial(bench.program, "to_delta.py", how, source, lake, control, copies)
        seconds = timed(lambda: said.extend(finished(program()).lines))
        files = DeltaTable(lake / "flights").get_add_actions()
        assert sum(files["num_records"].to_pylist()) == FLIGHTS * copies
        shutil.rmtree(lake)
        return seconds, float(said[-1])

    def compared(figure, bare, *others):
        found = medians({how: lambda how=how: load(how)[figure] for how in (bare, *others)}, 3)
        return [f"{ratio(found[how], found[bare])} (of {found[bare]:.1f} s)" for how in others]

    large, small = (load("one_commit", copies)[1] for copies in (40, 10))
    return [
        *compared(0, "bare", "wrapped", "tracked"),
        *compared(1, "bare_arrow", "wrapped_arrow"),
        f"{ratio(large, small)} (of {small / 1024:.0f} MB)",
    ]
