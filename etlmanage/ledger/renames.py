"""New names in the ledger. Each job that is touched relabels its receipts in its next run."""

from __future__ import annotations

import json

from sqlalchemy import Connection, update

from etlmanage.ledger import jobs
from etlmanage.ledger.schema import tables
from etlmanage.model.records import SourceRecord
from etlmanage.secrets.masking import shown_if_masked


def request_relabelling(connection: Connection, family_id: int, *also: int) -> None:
    """Have the job's next run relabel its receipts.

    `also` are other jobs, whose receipts bear a name that this one has taken.
    """
    already_due = json.loads(jobs.get(connection, family_id).relabel or "[]")
    ids = sorted({family_id, *also, *already_due})
    jobs.change(connection, family_id, relabel=json.dumps(ids), was_renamed=True)


def rename_source(
    connection: Connection, source: SourceRecord, name: str, **other_columns: object
) -> None:
    values = {"name": name, "shown_name": shown_if_masked(name), **other_columns}
    connection.execute(update(tables.source).where(tables.source.c.id == source.id).values(values))
    request_relabelling(connection, jobs.get(connection, source.job_id).family_id)
