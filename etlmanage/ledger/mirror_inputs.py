"""The jobs that write what a mirror of the target reads. A problem of theirs blocks it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import Connection, delete, insert, select

from etlmanage.ledger.schema.tables import mirror_input, source

c = mirror_input.c


class Writer(NamedTuple):
    family_id: int
    source_id: int | None
    """Its mirror of the table. None if its script writes the table."""


def of_job(connection: Connection, job_id: int) -> dict[int, set[Writer]]:
    """By source of this job or step, the writers on record."""
    query = select(c.source_id, c.writer_id, c.writer_source_id).join_from(mirror_input, source)
    writers = defaultdict(set)
    for row in connection.execute(query.where(source.c.job_id == job_id)):
        writers[row.source_id].add(Writer(row.writer_id, row.writer_source_id))
    return writers


def store(connection: Connection, source_id: int, writers: Iterable[Writer]) -> None:
    connection.execute(delete(mirror_input).where(c.source_id == source_id))
    for place, writer in enumerate(writers):
        row = {"writer_id": writer.family_id, "writer_source_id": writer.source_id}
        connection.execute(insert(mirror_input), {"source_id": source_id, "place": place, **row})
