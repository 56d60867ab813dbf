"""64 different jobs at once, each in its own process, on a control database that starts empty."""

import multiprocessing
import time

from benchmarks.harness import table
from etlmanage import job_instance
from tests.support import sql

JOBS = 64
SECONDS = 10


def run(bench):
    url = bench.postgres.new_database()
    context = multiprocessing.get_context("fork")
    together = context.Barrier(JOBS)
    workers = [context.Process(target=work, args=(url, number, together)) for number in range(JOBS)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    errors = sum(worker.exitcode != 0 for worker in workers)
    [(runs, seconds)] = sql(
        url,
        "SELECT count(*), extract(epoch FROM max(ended_at) - min(started_at))"
        " FROM etl_instances WHERE status = 'succeeded'",
    )
    table(
        {"64 different jobs at once": "no error"},
        [[""], [f"{errors} errors, {runs / seconds:.0f} runs/s"]],
    )


def work(url, number, together):
    together.wait()
    until = None
    while until is None or time.monotonic() < until:
        with job_instance(f"job_{number}", url=url):
            until = until or time.monotonic() + SECONDS
