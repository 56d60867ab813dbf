"""Round trips to a control database on PostgreSQL, counted by a proxy."""

from benchmarks.harness import table
from etlmanage import job_instance
from tests.support import sql
from tests.support.proxy import Proxy

ROUNDS = 9


# Each case yields before and after what is counted.


def empty_run(url, target):
    while True:
        yield
        with job_instance("empty", url=url):
            pass
        yield


def window(url, target):
    with job_instance("windows", url=url, target=target) as job:
        windows = iter(job.offset_windows("ids", start=0, end=10**6, size=1))
        while True:
            yield
            with next(windows) as one:
                one.count(input=1)
            yield


def idle_consumer(url, target, *, after_load=False):
    def load(name, plan):
        with job_instance(name, url=url, target=target, tables=["loaded"]) as job:
            for one in plan(job):
                with one:
                    one.write("loaded", [{"n": one.id}])

    for number in range(10**6):
        if after_load or not number:
            load("producer", lambda job, key=number: job.items("keys", [key]))
            load("consumer", lambda job: job.upstream("producer"))
        yield
        load("consumer", lambda job: job.upstream("producer"))
        yield


def first_idle_consumer(url, target):
    return idle_consumer(url, target, after_load=True)


CASES = {
    empty_run: ("Round trips: a warm empty run", 6),
    window: ("Round trips: a window, to the control database", 5),
    idle_consumer: ("Round trips: an idle consumer's run", 20),
    first_idle_consumer: ("Round trips: the same, right after a run that loaded", 20),
}


def run(bench):
    cells = []
    for case in CASES:
        target = bench.postgres.new_database()
        sql(target, "CREATE TABLE loaded (n BIGINT, increment_id BIGINT PRIMARY KEY)")
        with Proxy(bench.postgres.new_database()) as proxy:
            cells.append(count(proxy, case, target))
    table(dict(CASES.values()), [[""] * len(cells), map(str, cells)])


def count(proxy, case, target):
    """The median, which leaves out the first run and the heartbeat's look once a second."""
    steps, counts = case(proxy.url, target), []
    for _ in range(ROUNDS):
        next(steps)
        before = proxy.round_trips
        next(steps)
        counts.append(proxy.round_trips - before)
    steps.close()
    return sorted(counts)[ROUNDS // 2]
