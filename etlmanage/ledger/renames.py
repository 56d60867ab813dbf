"""New names in the ledger. Each job that is touched relabels its receipts in its next run."""

from __future__ import annotations

import json

from sqlalchemy import Connection, update

from etlmanage.ledger import jobs
from etlmanage.ledger.schema.tables import source
from etlmanage.model.records import SourceRecord
from etlmanage.secrets.masking import shown_if_other


def must_relabel(connection: Connection, family_id: int, *also: int) -> None:
    """`also` are other jobs, whose receipts bear a name that this one has taken."""
    waiting = json.loads(jobs.get(connection, family_id).relabel or "[]")
    ids = json.dumps(sorted({family_id, *also, *waiting}))
    jobs.change(connection, family_id, relabel=ids, was_renamed=True)


def rename_source(connection: Connection, one: SourceRecord, name: str, **more: object) -> None:
    names = {"name": name, "shown_name": shown_if_other(name), **more}
    connection.execute(update(source).where(source.c.id == one.id).values(names))
    must_relabel(connection, jobs.get(connection, one.job_id).family_id)
