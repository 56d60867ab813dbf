"""`etlmanage mirror` beside Sling, dlt and a bare pipe, as whole processes."""

import statistics
import time
from collections import defaultdict
from itertools import count

from benchmarks.copying import peer_of, settle
from benchmarks.harness import finished
from benchmarks.programs import flight_tables as tables
from tests.support import MariaDb, engine, sql
from tests.support.proxy import Proxy

ROUNDS = 3
WAYS = {"etlmanage": "etlmanage", "sling": "Sling", "dlt": "dlt", "limit": "The limit"}
WORKS = ("first load", "nothing changed", "1% changed")
SMALL_TABLES = 200
_changes = count(9000)


def run(bench):
    postgres, sqlite = bench.postgres, bench.servers[0]
    print(f"\n| Work | {' | '.join(WAYS.values())} | Fastest peer / etlmanage |")
    print("|---" * (len(WAYS) + 2) + "|")
    source = with_flights(postgres)
    flights = compare(bench, "PostgreSQL", postgres, source, postgres, WAYS)
    small_tables(bench)
    with MariaDb(durable=True) as mariadb:
        peers = ["etlmanage", "sling", "dlt"]
        compare(bench, "MariaDB to PostgreSQL", mariadb, with_flights(mariadb), postgres, peers)
    compare(bench, "SQLite", sqlite, with_flights(sqlite), sqlite, ["etlmanage", "dlt"], rounds=1)

    print("\n| PostgreSQL | Bytes moved | Ten times the rows | Peak memory | The same, ten times |")
    print("|---|---|---|---|---|")
    moved = bytes_moved(bench, source)
    copies = "SELECT live.* FROM live_flights live, generate_series(1, 9)"
    sql(source, f"CREATE TABLE more AS {copies}")
    sql(source, "CREATE SEQUENCE ids START 336777")
    sql(source, "UPDATE more SET id = nextval('ids')")
    sql(source, "INSERT INTO live_flights SELECT * FROM more")
    sql(source, "DROP TABLE more")
    tenfold = measure_works(bench, postgres, source, postgres, ["etlmanage"], rounds=1)
    for work in WORKS:
        seconds, memory = flights[work]["etlmanage"]
        more_seconds, more_memory = tenfold[work]["etlmanage"]
        cells = [
            f"{moved[work]:.2%}",
            f"{more_seconds:.1f} s, {more_seconds / seconds:.1f} times",
            f"{memory:.0f} MiB",
            f"{more_memory:.0f} MiB",
        ]
        print(f"| {work} | {' | '.join(cells)} |", flush=True)


def with_flights(server):
    url = server.new_database()
    tables.fill_source(engine(url), tables.live_flights)
    return url


def new_places(bench, server, how):
    """A target, and a control database that is migrated, as on any later night."""
    target, state = server.new_database(), bench.postgres.new_database()
    if how == "etlmanage":
        finished(bench.program("instance.py", state, "once"))
    if how == "limit":
        columns = ", ".join(
            f"{c.name} {c.type.compile(engine(target).dialect)}" for c in tables.live_flights.c
        )
        sql(target, f"CREATE TABLE live_flights ({columns})")
    return target, state


def measure(bench, how, source, target, state):
    """Run one way once, and return its seconds and its peak memory in MiB."""
    sql(bench.postgres.admin_url(), "CHECKPOINT")
    began = time.perf_counter()
    done = finished(bench.program("mirrors.py", how, source, target, state, peer=peer_of(how)))
    return time.perf_counter() - began, int(done.lines[-1]) / 1024


def change_one_percent(source):
    """Update a row in each hundred. The value is new, and `updated_at` stays as it is."""
    sql(source, "UPDATE live_flights SET dep_delay = :n WHERE id % 100 = 0", n=next(_changes))


def measure_works(bench, source_server, source, target_server, ways, rounds=ROUNDS):
    """By work and way, the medians of seconds and memory. The ways take turns."""
    found = defaultdict(lambda: defaultdict(list))
    fingerprint = "SELECT count(*), sum(dep_delay) FROM live_flights"
    for _ in range(rounds):
        places = {how: new_places(bench, target_server, how) for how in ways}
        for work in WORKS:
            if work == "1% changed":
                change_one_percent(source)
            if source_server.name == "postgresql":
                settle(source_server, source)
            for how, (target, state) in places.items():
                found[work][how].append(measure(bench, how, source, target, state))
                assert sql(target, fingerprint) == sql(source, fingerprint), how
                if target_server.name == "postgresql":
                    settle(target_server, target)
        for target, _ in places.values():
            target_server.drop_database(target)
    return {work: medians_by_way(by_way) for work, by_way in found.items()}


def medians_by_way(found):
    return {
        how: list(map(statistics.median, zip(*runs, strict=True))) for how, runs in found.items()
    }


def compare(bench, title, *arguments, **options):
    found = measure_works(bench, *arguments, **options)
    for work, by_way in found.items():
        show(f"{title}: {work}", by_way)
    return found


def show(title, by_way):
    cells = [f"{by_way[how][0]:.2f} s" if how in by_way else "" for how in WAYS]
    fastest_peer = min(seconds for how, (seconds, _) in by_way.items() if peer_of(how))
    ratio = fastest_peer / by_way["etlmanage"][0]
    print(f"| {title} | {' | '.join(cells)} | {ratio:.2f} |", flush=True)


def small_tables(bench):
    source = bench.postgres.new_database()
    for number in range(SMALL_TABLES):
        rows = "SELECT n AS id, md5(n::text) AS name, now() AS at FROM generate_series(1, 100) n"
        sql(source, f"CREATE TABLE t{number} AS {rows}; ALTER TABLE t{number} ADD PRIMARY KEY (id)")
    places = {how: new_places(bench, bench.postgres, how) for how in ("etlmanage", "sling", "dlt")}
    for work in WORKS[:2]:
        by_way = {how: measure(bench, how, source, *urls) for how, urls in places.items()}
        for target, _ in places.values():
            assert sql(target, f"SELECT count(*) FROM t{SMALL_TABLES - 1}") == [(100,)]
        show(f"{SMALL_TABLES} small tables: {work}", by_way)


def bytes_moved(bench, source):
    """By work, the bytes to and from the source, as a share of those that the limit moves."""
    with Proxy(source) as proxy:

        def moved_by(how, places):
            before = proxy.bytes
            measure(bench, how, proxy.url, *places)
            return proxy.bytes - before

        whole = moved_by("limit", new_places(bench, bench.postgres, "limit"))
        places = new_places(bench, bench.postgres, "etlmanage")
        shares = {}
        for work in WORKS:
            if work == "1% changed":
                change_one_percent(source)
            shares[work] = moved_by("etlmanage", places) / whole
    return shares
