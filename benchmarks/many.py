"""Whether ten times the work items or partitions take more than ten times as long."""

from contextlib import suppress
from functools import partial

from benchmarks.harness import medians, new_database, ratio, table, timed
from etlmanage import ControlDb, WorkFailed, job_instance
from etlmanage.dashboard import create_app
from etlmanage.ledger.schema import tables
from etlmanage.model.encoding import digest
from tests.support import engine, sql

GOALS = {
    "`status`, 5,000 work items against 500, half of them failed": "12",
    "`check`, likewise": "12",
    "The dashboard's overview, likewise": "12",
    "Resuming 5,000 partitions against 500, with one left": "12",
    "A first run of 500 partitions with a source each, against 50": "12",
}


def run(bench):
    table(GOALS, [measure(server) for server in bench.servers])


def measure(server):
    few, many = (reports(with_work_items(server, size)) for size in (500, 5000))
    cells = [growth(one, other, 3) for one, other in zip(few, many, strict=True)]
    cells.append(growth(*(resuming(server, size) for size in (500, 5000)), 5))
    few, many = (first_run(server, size) for size in (50, 500))
    return [*cells, ratio(many, few)]


def growth(few, many, rounds):
    found = medians({one: partial(timed, one) for one in (few, many)}, rounds)
    return ratio(found[many], found[few])


def reports(url):
    control, client = ControlDb(url), create_app(url).test_client()

    def overview():
        assert client.get("/").status_code == 200

    return control.status, control.check, overview


def with_work_items(server, size):
    """Copies of one run that has succeeded and one that has failed."""
    url, stride = new_database(server), 10
    for item in (0, 1):
        with suppress(ZeroDivisionError), job_instance("load", url=url, work_item=item) as job:
            for window in job.offset_windows("ids", start=0, end=1):
                with window:
                    window.count(output=1 // item)
    ids = ("id", "job_id", "family_id", "source_id", "instance_id", "root_id", "origin_id", "epoch")

    def copied(row, n):
        new = {**row, **{name: row[name] + n * stride for name in ids if name in row}}
        if "work_item" in row:
            new.update(work_item=str(new["id"]), key_hash=digest("load", str(new["id"])))
        return new

    with engine(url).begin() as connection:
        for one in (tables.job, tables.instance, tables.source, tables.increment):
            rows = connection.execute(one.select()).mappings().all()
            copies = [copied(row, n) for n in range(1, size // 2) for row in rows]
            connection.execute(one.insert(), copies)
    if server.name == "postgresql":  # as autovacuum would have
        sql(url, "ANALYZE")
    return url


def resuming(server, size):
    """A function that resumes the run. Its first partition fails each time."""
    url = new_database(server)

    def resume():
        with suppress(WorkFailed), job_instance("load", url=url, params={"day": 1}) as job:
            job.partitions("part", lambda step, key: 1 / key, range(size), workers=1)

    resume()
    return resume


def first_run(server, size):
    url, target = new_database(server), new_database(server)
    sql(target, "CREATE TABLE facts (n INTEGER, increment_id BIGINT)")
    sql(target, "CREATE INDEX facts_by_increment ON facts (increment_id)")

    def load(step, key):
        for window in step.offset_windows("ids", start=0, end=1):
            with window:
                window.write("facts", [{"n": key}])

    with job_instance("load", url=url, target=target, tables=["facts"]) as job:
        return timed(partial(job.partitions, "part", load, range(size), workers=1))
