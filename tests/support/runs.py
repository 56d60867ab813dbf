"""The record of runs as it is stored, and a job that stops halfway for a test to act on."""

import os

import sqlalchemy as sa

from tests.support.databases import engine, sql

PAUSE = "pause()"

FREEZE = "import signal; signal.raise_signal(signal.SIGSTOP)"

PAUSING_LOAD = f"""
    import sys
    from etlmanage import job_instance
    from tests.support.rows import put
    from tests.support.waiting import pause

    with job_instance("load", target=sys.argv[1], tables=["loaded"]) as job:
        for window in job.offset_windows("ids", start=0, end=6, size=2):
            with window:
                put(window, [window.start])
                if window.start == 2:
                    {PAUSE}
                put(window, [window.start + 1])
"""
"""Loads 0 to 5. Waits for a line with 0 and 1 committed, and 2 written."""

WAITING_JOB = f"""
    from etlmanage import job_instance
    from tests.support.waiting import pause

    with job_instance("load") as job:
        {PAUSE}
"""


def paused(script, source, *args, **options):
    process = script.spawn(source, *args, **options)
    process.wait_for("paused")
    return process


def runs(url, job=None):
    """Rows of the table, oldest first: unlike the view, it does not judge by the lease."""
    found = sql(
        url,
        "SELECT i.*, j.name AS job, j.work_item"
        " FROM etl_instance i JOIN etl_job j ON j.id = i.job_id ORDER BY i.id",
    )
    return [row for row in found if job in (None, row.job)]


def endings(url, job=None):
    return [(row.status, row.return_code) for row in runs(url, job)]


def move_to_another_host(url):
    """From here on, only their leases tell whether the running instances are alive."""
    sql(url, "UPDATE etl_instance SET machine = 'another' WHERE status = 'running'")


def let_leases_run_out(url):
    sql(url, "UPDATE etl_instance SET lease_expires_at = started_at")


def wait_until_frozen(process):
    assert os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED).si_code == os.CLD_STOPPED


def everything_stored(url):
    """The text of every row of every table."""
    tables = sa.inspect(engine(url)).get_table_names()
    return "\n".join(
        str(value) for t in tables for row in sql(url, f"SELECT * FROM {t}") for value in row
    )
