"""What a text in the search box may mean: jobs, steps, an increment and an instance."""

from __future__ import annotations

import re

from sqlalchemy import Connection

from etlmanage.ledger import jobs
from etlmanage.ledger.rows import Values
from etlmanage.ledger.schema import tables, views
from etlmanage.model.limits import MAX_INTEGER
from etlmanage.model.records import JobRecord, job_label
from etlmanage.monitor import reports

_ID = re.compile(r"(?:#|instance |increment )?(\d[\d,_ ]{0,25})", re.ASCII | re.IGNORECASE)


def matches(text: str, name: str, work_item: str | None) -> bool:
    """Whether the job's label has each word of the text.

    The text may be copied from a command's output, as `load [DE]:` or `load --work-item 'DE'`.
    """
    label = job_label(name, work_item).casefold()
    return all(word in label for word in _words(text))


def distance(text: str, name: str, work_item: str | None) -> tuple[int, bool]:
    """A key that sorts the matches for a text: the exact one first, then those of whole words."""
    if not text:
        return 0, False
    wanted = {word.strip("[]") for word in _words(text)}
    present = {word.strip("[]") for word in _words(job_label(name, work_item))}
    return len(wanted - present), wanted != present


def _words(text: str) -> list[str]:
    words = (word.strip("'\":") or word for word in text.casefold().split())
    return [word for word in words if word != "--work-item"]


def steps(connection: Connection, text: str, matching_job_ids: set[int]) -> list[JobRecord]:
    """The steps that match, except those of the jobs that match themselves."""
    if not text:
        return []
    matching = [
        step
        for step in jobs.where(connection, tables.job.c.owner_id.is_not(None))
        if step.owner_id not in matching_job_ids and matches(text, step.shown, step.work_item)
    ]
    # The slashes of a step's name part its words, so that its own name is a whole one.
    words = text.replace("/", " ")
    return sorted(
        matching, key=lambda step: distance(words, step.shown.replace("/", " "), step.work_item)
    )


def by_id(connection: Connection, text: str) -> list[tuple[str, Values]]:
    """The increment and the instance with that id. A run without a source is both."""
    match = _ID.fullmatch(text)
    if not match:
        return []
    id = int(re.sub(r"\D", "", match[1]))
    if id > MAX_INTEGER:
        return []
    increments = [("increment", row) for row in reports.by_ids(connection, views.increments, [id])]
    instances = [("instance", row) for row in reports.by_ids(connection, views.instances, [id])]
    return increments + instances
