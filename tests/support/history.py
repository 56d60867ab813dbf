"""Scenes in a control database, for the tests of commands and reports."""

import json
from contextlib import suppress
from datetime import datetime, timedelta, timezone

import sqlalchemy as sa

from etlmanage import job_instance
from etlmanage.ledger.schema.tables import instance
from tests.support.databases import sql
from tests.support.processes import cli


class Boom(Exception):
    pass


def succeed(name, counts=(), **options):
    with job_instance(name, **options) as job:
        job.count(**dict(counts))
    return job.id


def fail(name, message="boom", **options):
    with suppress(Boom), job_instance(name, **options) as job:
        raise Boom(message)
    return job.id


def load_days(name, until, fail_on=None, **options):
    """Daily windows of ten rows each, from 1 March 2024 up to that day of the month."""
    with suppress(Boom), job_instance(name, cleanup=lambda increment: None, **options) as job:
        for window in job.time_windows("days", start="2024-03-01", end=day(until), size="1d"):
            with window:
                if window.start.day == fail_on:
                    raise Boom(f"day {fail_on} is bad")
                window.count(output=10)
    return job.id


def consume(name, upstream, **narrowed):
    with job_instance(name, cleanup=lambda increment: None) as job:
        for taken in job.upstream(upstream, **narrowed):
            with taken:
                taken.count(output=1)
    return job.id


def day(number):
    return datetime(2024, 3, number, tzinfo=timezone.utc)


def backdate(url, ids, *, days, seconds=1):
    """As if these runs had started at noon UTC that many days ago, and taken `seconds`."""
    noon = datetime.now(timezone.utc).replace(hour=12, minute=0, second=0, microsecond=0)
    start = noon - timedelta(days=days)
    times = {"started_at": start, "ended_at": start + timedelta(seconds=seconds)}
    sql(url, sa.update(instance).where(instance.c.id.in_(ids)).values(times))
    return start


def ok(*args):
    """What the command prints. It has to succeed."""
    result = cli(*args)
    assert result.exit_code == 0, result.output
    return result.stdout


def listed(*args):
    return json.loads(ok(*args, "--format", "json"))


def refused(*args, code=1):
    """The command's error, which has to be one line and all that it prints."""
    result = cli(*args)
    assert (result.exit_code, result.stdout) == (code, ""), result.output
    [line] = result.stderr.splitlines()
    return line


def pick(rows, *names):
    return [tuple(row[name] for name in names) if names[1:] else row[names[0]] for row in rows]
