"""The flights load by daily windows, against the same script with one commit a day."""

from functools import partial

from benchmarks.harness import finished, medians, new_database, ratio, table, timed
from tests.support import sql

FLIGHTS = 336_776


def run(bench):
    table(
        {"The flights load by daily windows": "1.15"},
        [[measure(bench, server)] for server in bench.servers],
    )


def measure(bench, server):
    source = new_database(server)
    finished(bench.program("flights_load.py", "fill", source, source))
    sql(source, "ANALYZE")

    def load(how):
        urls = [new_database(server), new_database(server)]
        if how == "wrapped":  # migrated beforehand, as it is on every night but the first
            finished(bench.program("instance.py", urls[1], "once"))
        seconds = timed(lambda: finished(bench.program("flights_load.py", how, source, *urls)))
        assert sql(urls[0], "SELECT count(*) FROM staging_flights") == [(FLIGHTS,)]
        for url in urls:
            server.drop_database(url)
        return seconds

    found = medians({how: partial(load, how) for how in ("plain", "wrapped")}, 3)
    return f"{ratio(found['wrapped'], found['plain'])} (of {found['plain']:.1f} s)"
