"""A job's kept log has the lines of its steps, on whichever thread they run."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from etlmanage import ControlDb, job_instance
from tests.support.history import Boom


def warn(step, key="a"):
    logging.getLogger("script").warning("line of %s", key)


def on_own_threads(job):
    with ThreadPoolExecutor(1) as pool:
        job.partitions("part", warn, ["a"], executor=pool)


@pytest.mark.servers("sqlite")
@pytest.mark.parametrize(
    "work",
    [
        lambda job: job.partitions("part", warn, ["a", "b"]),
        lambda job: job.parallel({"one": warn}),
        lambda job: job.map(warn, job.items("keys", [1])),
        lambda job: job.parallel({"outer": lambda step: step.partitions("part", warn, ["a"])}),
        on_own_threads,
    ],
)
def test_the_job_keeps_each_line_of_its_steps_once(control_url, monkeypatch, work):
    logger = logging.getLogger("script")
    monkeypatch.setattr(logger, "handlers", [logging.StreamHandler()])
    with suppress(Boom), job_instance("load") as job:
        work(job)
        raise Boom
    [run] = [run for run in ControlDb().instances("load") if run["id"] == job.id]
    assert run["log"].splitlines().count("line of a") == 1
