"""Consumers and plans at two sizes, ten times apart."""

from contextlib import suppress
from functools import partial

import sqlalchemy as sa

from benchmarks.harness import medians, new_database, ratio, table, timed
from etlmanage import ControlDb, job_instance
from etlmanage.ledger import ids
from etlmanage.ledger.schema import tables
from tests.support import engine, sql

GOALS = {
    "An idle consumer, whose producer has had 70,000 partition keys, against 7,000": "flat",
    "An idle consumer, with 500,000 increments since one that stays failed, against 50,000": "flat",
    "`status`, likewise": "flat",
    "`len(plan)` for a year of minutes, against 36 days": "at once",
    "10,000 known keys from a generator, against 1,000": "10",
}


def run(bench):
    table(GOALS, [list(measure(server)) for server in bench.servers])


def measure(server):
    def compared(work, large, small):
        found = medians({one: partial(timed, partial(work, one)) for one in (large, small)}, 15)
        return f"{ratio(found[large], found[small])} (of {found[small] * 1000:.0f} ms)"

    yield compared(consume, *(with_partitions(server, keys) for keys in (70_000, 7000)))
    pinned = [with_failure(server, size) for size in (500_000, 50_000)]
    yield compared(consume, *pinned)
    yield compared(lambda url: ControlDb(url).status(), *pinned)

    with job_instance("minutes", url=new_database(server)) as job:
        minutes = partial(job.time_windows, start="2020-01-01", size="1m", timezone="Europe/Berlin")
        plans = {end: minutes(end, end=end) for end in ("2020-12-31", "2020-02-06")}
        yield compared(lambda end: len(plans[end]), *plans)

    url = new_database(server)
    yield compared(partial(take_keys, url), 10_000, 1000)


def consume(url):
    with job_instance("consumer", url=url) as job:
        for taken in job.upstream("producer"):
            with taken:
                pass


def take_keys(url, count):
    with job_instance(f"keys {count}", url=url) as job:
        for item in job.items("keys", (key for key in range(count))):
            with item:
                pass


def with_partitions(server, keys):
    url = new_database(server)
    with job_instance("producer", url=url) as job:
        job.partitions("part", lambda step, key: None, ["key"])
    [(step,)] = sql(url, "SELECT id FROM etl_job WHERE name LIKE '%key%'")
    copy(url, tables.job, tables.job.c.id == step, keys, ["id"], ["name", "key_hash"])
    return with_history(server, url, tables.increment.c.job_id == step, keys, "job_id")


def with_failure(server, size):
    url = new_database(server)
    with suppress(ZeroDivisionError), job_instance("producer", url=url, work_item="old") as job:
        for item in job.items("keys", [0]):
            with item:
                raise ZeroDivisionError
    with job_instance("producer", url=url, work_item="new"):
        pass
    return with_history(server, url, tables.increment.c.status == "done", size)


def with_history(server, url, model, size, *shifted):
    """Copies of one increment, which the consumer's `start` lets it pass over."""
    copy(url, tables.increment, model, size, ["id", "epoch", *shifted])
    copy(url, tables.instance, tables.instance.c.id == 1, size, ["id"])
    sql(url, "UPDATE etl_instance SET open_since = NULL WHERE id > 100")
    with engine(url).begin() as connection:
        ids.raise_counter(connection, size + 200)
    with job_instance("consumer", url=url) as job:
        list(job.upstream("producer", start=size + 200))
    if server.name == "postgresql":  # as autovacuum would have
        with engine(url, isolation_level="AUTOCOMMIT").connect() as connection:
            connection.exec_driver_sql("VACUUM ANALYZE")
    return url


def copy(url, of, model, times, numbers, names=()):
    """The copies' numbers begin 100 above the model's."""
    copies = sa.select(sa.literal(1, sa.BigInteger).label("n")).cte("copies", recursive=True)
    copies = copies.union_all(sa.select(copies.c.n + 1).where(copies.c.n < times))

    def copied(column):
        if column.name in numbers:
            return column + copies.c.n + 100
        if column.name in names:
            return sa.func.substr(column, 1, 30).concat(sa.cast(copies.c.n, sa.Text))
        return column

    rows = sa.select(*map(copied, of.c)).select_from(copies.join(of, sa.true())).where(model)
    sql(url, of.insert().from_select(of.c.keys(), rows))
