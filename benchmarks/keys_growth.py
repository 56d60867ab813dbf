"""A keyed table whose every row is of another increment, at two sizes, ten times apart."""

from benchmarks.harness import finished, new_database, ratio, table
from tests.support import engine, many_holders, sql

DELETING, TAKING = 50_000, 5000


def run(bench):
    deleting, taking = DELETING * bench.times, TAKING * bench.times
    goals = {
        f"`delete_missing` of one row among {_sizes(deleting)}: peak memory": "flat",
        "Its time": "10",
        f"A window that updates a row from each of {_sizes(taking)}: peak memory": "flat",
        "Its run's time": "10",
        "Its receipt": "flat",
    }
    table(goals, [list(measure(bench, server, deleting, taking)) for server in bench.servers])


def _sizes(large):
    return f"{large:,} increments, against {large // 10:,}"


def measure(bench, server, deleting, taking):
    for what, size in (("delete", deleting), ("take", taking)):
        large, small = (once(bench, server, what, n) for n in (size, size // 10))
        for unit in ("MB", "s", "bytes") if what == "take" else ("MB", "s"):
            yield f"{ratio(large[unit], small[unit])} (of {small[unit]:.3g} {unit})"


def once(bench, server, what, size):
    control, target = new_database(server), new_database(server)
    many_holders.fill(control, target, size)
    if server.name == "postgresql":  # as autovacuum would have
        for url in (control, target):
            with engine(url, isolation_level="AUTOCOMMIT").connect() as connection:
                connection.exec_driver_sql("VACUUM ANALYZE")
    program = bench.program("many_holders.py", control, target, what, size, "once")
    seconds, peak = map(float, finished(program).lines[-2:])
    [(receipt,)] = sql(target, "SELECT max(length(counters)) FROM etl_receipt")
    for url in (control, target):
        server.drop_database(url)
    return {"MB": peak / 1024, "s": seconds, "bytes": receipt}
