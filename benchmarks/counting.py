"""What all counting adds to a load and to an idle run, and `verify` beside reladiff."""

from functools import partial

from benchmarks.harness import (
    PROGRAMS,
    QUIET,
    finished,
    medians,
    new_database,
    peer_python,
    ratio,
    table,
    timed,
)
from benchmarks.programs import flight_tables as tables
from tests.support import engine, sql

GOALS = {
    "All counting: the flights load by `write()`, daily windows": "1.10",
    "An idle run after it, as a whole process": "1.10",
    "An idle run with ten times as many windows": "1.10",
    "`verify`, against reladiff on all columns; on SQLite, against reading the source": "below 1",
    "The same, against reladiff when that compares only the keys": "",
}
READ = """import sqlite3, sys
for row in sqlite3.connect(sys.argv[1]).execute("SELECT * FROM live_flights"): pass"""


def run(bench):
    table(GOALS, [list(measure(bench, server)) for server in bench.servers])


def measure(bench, server):
    tables.fill_source(engine(source := new_database(server)), tables.live_flights)
    sql(source, "ANALYZE")
    last = {}

    def load(how, size="1d"):
        for url in last.pop((how, size), ()):
            server.drop_database(url)
        last[how, size] = target, control = new_database(server), new_database(server)
        tables.keyed_flights.create(engine(target))
        finished(bench.program("instance.py", control, "once"))
        return again(how, size)

    def again(how, size):
        return timed(
            lambda: finished(bench.program("counted.py", how, source, *last[how, size], size))
        )

    def compared(work, rounds):
        found = medians({how: partial(work, how) for how in ("on", "off")}, rounds)
        return f"{ratio(found['on'], found['off'])} (of {found['off']:.2f} s)"

    yield compared(load, 3)
    yield compared(partial(again, size="1d"), 11)
    load("on", "144m"), load("off", "144m")
    yield compared(partial(again, size="144m"), 11)

    target, control = last["on", "1d"]
    script = ["python", PROGRAMS / "counted.py", "on", source, target, control, "1d"]
    commands = {"verify": ["etlmanage", "verify", "flights", "--url", control, "--", *script]}
    if server.name == "sqlite":
        commands["peer"] = ["python", "-c", READ, source.removeprefix("sqlite:///")]
    else:
        sides = [source, "live_flights", target, "keyed_flights"]
        commands["keys"] = [peer_python("reladiff"), "-m", "reladiff", *sides, "-k", "id"]
        others = (f"--columns={one.name}" for one in tables.live_flights.c if one.name != "id")
        commands["peer"] = [*commands["keys"], *others]

    def whole(name):
        return timed(lambda: finished(bench.command(*commands[name], env=QUIET)))

    found = medians({name: partial(whole, name) for name in commands}, 3)
    for peer in map(found.get, ("peer", "keys")):
        yield f"{ratio(found['verify'], peer)} (of {peer:.2f} s)" if peer else ""
