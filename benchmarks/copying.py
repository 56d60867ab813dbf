"""`read()` and `write()` from PostgreSQL to PostgreSQL, beside dlt, Sling and a bare pipe."""

import statistics
import time

from benchmarks.harness import finished
from benchmarks.programs import flight_tables as tables
from tests.support import engine, sql

FLIGHTS = 336_776
ROUNDS = 3
APPENDING = {
    "limit": "The limit: `COPY TO` piped into `COPY FROM`",
    "etlmanage": "etlmanage: `write(table, read())`",
    "etlmanage, ten months": "The same, in windows of ten months",
    "dicts": "etlmanage, with a dict of each row in between",
    "dicts, ten months": "The same, in windows of ten months",
    "sling": "Sling, incremental",
    "dlt fastest": "dlt at its fastest: connectorx, Parquet through ADBC",
    "dlt": "dlt, defaults",
}
MERGING = {
    "keys": "etlmanage with `keys=`",
    "dlt merge": "dlt's `merge`, at its fastest",
    "sling merge": "Sling, incremental with a primary key",
}
TENTH = "UPDATE live_flights SET dep_delay = :n, updated_at = :at WHERE id % 10 = 0"


def run(bench):
    server = bench.postgres
    source = server.new_database()
    for table in (tables.flights, tables.live_flights):
        tables.fill_source(engine(source), table)
    settle(server, source)

    def places():
        target, state = server.new_database(), server.new_database()
        for table in (tables.staging_flights, tables.keyed_flights):
            table.create(engine(target))
        finished(bench.program("instance.py", state, "once"))  # migrated, as on any later night
        return target, state

    def measure(how, target, state, *more):
        sql(server.admin_url(), "CHECKPOINT")
        began, peer = time.perf_counter(), peer_of(how)
        done = finished(bench.program("copies.py", how, source, target, state, *more, peer=peer))
        return time.perf_counter() - began, int(done.lines[-1]) / 1024

    found = {}
    for turn in range(ROUNDS + 1):
        for how in APPENDING if turn == 1 else list(APPENDING)[:-1]:  # dlt's defaults only once
            urls = places()
            found.setdefault(how, []).append(measure(how, *urls))
            table = "warehouse.flights" if peer_of(how) else "staging_flights"
            assert sql(urls[0], f"SELECT count(*) FROM {table}") == [(FLIGHTS,)]
            drop(server, urls)
        copies = {how: places() for how in MERGING}
        for how, urls in copies.items():
            found.setdefault((how, "first load"), []).append(measure(how, *urls))
            settle(server, urls[0])
        sql(source, TENTH, n=9000 + turn, at="2014-02-10")
        settle(server, source)
        for how, urls in copies.items():
            found.setdefault((how, "a tenth updated"), []).append(measure(how, *urls, "2014-03-01"))
            table = "keyed_flights" if how == "keys" else "warehouse.live_flights"
            right = (
                f"SELECT count(*), count(*) FILTER (WHERE dep_delay = {9000 + turn}) FROM {table}"
            )
            assert sql(urls[0], right) == [(FLIGHTS, FLIGHTS // 10)]
            drop(server, urls)
        sql(source, "UPDATE live_flights SET updated_at = time_hour WHERE id % 10 = 0")
        settle(server, source)
    show(found)


def peer_of(how):
    return next((peer for peer in ("dlt", "sling") if how.startswith(peer)), None)


def settle(server, url):
    with engine(server.admin_url(url), isolation_level="AUTOCOMMIT").connect() as connection:
        connection.exec_driver_sql("VACUUM ANALYZE")


def drop(server, urls):
    for url in urls:
        server.drop_database(url)


def show(found):
    def medians(key):
        return [
            statistics.median(part) for part in zip(*(found[key][1:] or found[key]), strict=True)
        ]

    print("\n| The flights by month | Time | Times the limit | Peak memory |\n|---|---|---|---|")
    for key in (*APPENDING, *(one for one in found if one not in APPENDING)):
        name = APPENDING.get(key) or f"{MERGING[key[0]]}: {key[1]}"
        seconds, memory = medians(key)
        ratio = seconds / medians("limit")[0]
        print(f"| {name} | {seconds:.2f} s | {ratio:.2f} | {memory:.0f} MiB |", flush=True)
