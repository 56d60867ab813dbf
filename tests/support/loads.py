"""Small jobs on the plain tables of `rows`, and a look at their ledger."""

import sqlalchemy as sa

from etlmanage import ControlDb, job_instance
from tests.support.rows import put


class Boom(Exception):
    """A script's own failure."""


def ledger(job, **filters):
    return list(ControlDb().increments(job, **filters))


def statuses(job, **filters):
    return [row["status"] for row in ledger(job, **filters)]


def load_windows(target, end=30, *, start=0, rows=range, name="load", **options):
    """Load the numbers `rows(start, end)` of each window of ten. Returns the windows."""
    handed = []
    with job_instance(name, target=target, **{"tables": ["loaded"], **options}) as job:
        for window in job.offset_windows("ids", start=start, end=end, size=10):
            with window:
                handed.append(window)
                put(window, rows(window.start, window.end))
    return handed


def failing_at(*starts):
    """For `rows=`: fail in the windows that begin there."""

    def rows(start, end):
        if start in starts:
            raise Boom
        return range(start, end)

    return rows


def read(increment, table):
    """The numbers in the rows of `table` that are this increment's input."""
    found = sa.select(sa.column("n")).select_from(sa.table(table))
    return increment.connection.scalars(found.where(increment.where("increment_id"))).all()


def consume(target, name, of="load", table="loaded", **options):
    """Copy the rows of each upstream increment from `table` into the table `name`."""
    handed = []
    with job_instance(name, target=target, **{"tables": [name], **options}) as job:
        for increment in job.upstream(of):
            with increment:
                handed.append(increment)
                put(increment, read(increment, table), name)
    return handed


def load_one(target, body, name="load", **options):
    """Run `body(item)` as the one increment of a job."""
    with job_instance(name, target=target, **options) as job:
        for item in job.items("items", ["only"]):
            with item:
                body(item)
