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
    """Whether the job has each word. Commands print `load [DE]:` and `load --work-item 'DE'`."""
    label = job_label(name, work_item).casefold()
    words = (word.strip("'\":") or word for word in text.casefold().split())
    return all(word in label for word in words if word != "--work-item")


def steps(connection: Connection, text: str, found: set[int]) -> list[JobRecord]:
    """The steps that match, except those of the jobs that were `found`."""
    every = jobs.where(connection, tables.job.c.owner_id.is_not(None)) if text else []
    others = (one for one in every if one.owner_id not in found)
    return [one for one in others if matches(text, one.shown, one.work_item)]


def by_id(connection: Connection, text: str) -> list[tuple[str, Values]]:
    """The increment and the instance with that id. A run without a source is both."""
    typed = _ID.fullmatch(text)
    id = int(re.sub(r"\D", "", typed[1])) if typed else None
    if id is None or id > MAX_INTEGER:
        return []
    kinds = {"increment": views.increments, "instance": views.instances}
    return [(kind, row) for kind in kinds for row in reports.by_ids(connection, kinds[kind], [id])]
