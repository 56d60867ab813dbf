"""Steps that a worker process can import, and what the record says about them."""

import os
import signal
import sys
from pathlib import Path

from tests.support import rows
from tests.support.databases import sql


class Boom(Exception):
    pass


def fail(*_):
    raise Boom("on purpose")


def load(step, *numbers):
    """A step that writes these numbers and returns their sum."""
    rows.put(step, numbers)
    return sum(numbers)


def load_item(item):
    rows.put(item, [item.key])
    return item.key


def say(*words):
    """In one write, so that the lines of parallel workers do not mix."""
    os.write(sys.stdout.fileno(), f"{' '.join(map(str, words))}\n".encode())


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_once(marker):
    """Kill this process, unless one has died here before."""
    if not Path(marker).exists():
        Path(marker).touch()
        die()


def statuses(url):
    """The status of the latest instance of each job and step."""
    return dict(sql(url, "SELECT job, status FROM etl_instances ORDER BY id"))


def outputs(url, job):
    """`count_output` of each instance of a job or step, oldest first."""
    found = sql(url, "SELECT count_output FROM etl_instances WHERE job = :j ORDER BY id", j=job)
    return [count for (count,) in found]


def running(url):
    """What the tables themselves still have as running."""
    return [
        (table, id)
        for table in ("etl_instance", "etl_increment")
        for (id,) in sql(url, f"SELECT id FROM {table} WHERE status = 'running'")
    ]


def unresolved(url):
    """The runs and increments that a later run, or an operator, has yet to deal with."""
    return [
        (table, id)
        for table in ("etl_instance", "etl_increment")
        for (id,) in sql(url, f"SELECT id FROM {table} WHERE open_since IS NOT NULL")
    ]
