"""What an empty run and an empty increment cost, against the floor and DBOS."""

import statistics
from functools import partial

from benchmarks.harness import finished, medians, new_database, ratio, table, timed

GOALS = {
    "Whole process with one empty run: time": "1.2, below DBOS",
    "Whole process with one empty run: peak memory": "1.25, below DBOS",
    "One empty run in a warm process": "1.6, below DBOS",
    "One empty increment with a target": "3",
    "The floor itself: whole process; warm": "",
}
BATCH = 50


def run(bench):
    table(GOALS, [measure(bench, server) for server in bench.servers])


def measure(bench, server):
    starts = {
        "floor": partial(bench.program, "floor.py", new_database(server)),
        "ours": partial(bench.program, "instance.py", new_database(server)),
        "dbos": partial(bench.program, "workflow.py", new_database(server), peer="dbos"),
    }
    finished(starts["floor"]("create"))
    peaks = {name: [] for name in starts}

    def whole(name):
        return timed(lambda: peaks[name].append(int(finished(starts[name]("once")).lines[-1])))

    cold = medians({name: partial(whole, name) for name in starts}, 21)
    peak = {name: statistics.median(found) for name, found in peaks.items()}

    target = new_database(server)
    starts["increment"] = partial(bench.program, "increments.py", new_database(server), target)
    warm = {name: start("repeat") for name, start in starts.items()}

    def batch(name):
        warm[name].send(BATCH)
        return float(warm[name].wait_for("seconds").split()[0]) / BATCH

    each = medians({name: partial(batch, name) for name in warm}, 41)
    for process in warm.values():
        process.kill()
    return [
        *(
            f"{ratio(m['ours'], m['floor'])} (DBOS {ratio(m['dbos'], m['floor'])})"
            for m in (cold, peak, each)
        ),
        ratio(each["increment"], each["floor"]),
        f"{cold['floor'] * 1000:.0f} ms; {each['floor'] * 1000:.2f} ms",
    ]
