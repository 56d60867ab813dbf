"""A mirrored table as a source of its job."""

from __future__ import annotations

from typing import Any

from sqlalchemy import Connection

from etlmanage.ledger import increments, sources
from etlmanage.mirror.copies import Ownership
from etlmanage.mirror.sides import Sides
from etlmanage.mirror.tables import MirroredTable
from etlmanage.model.frozen import frozen
from etlmanage.model.records import IncrementRecord, Piece, SourceKind, SourceRecord
from etlmanage.sources.base import Reading, Run, Source
from etlmanage.targets.job_output import Output
from etlmanage.targets.table_names import TableName


@frozen
class Work:
    """All that a look at one table, or its load, must know. It can be sent to another process."""

    sides: Sides
    table: MirroredTable
    source: SourceRecord
    ownership: Ownership
    max_share: float

    def __repr__(self) -> str:
        return repr(self.table)


class MirrorReading(Reading):
    """An attempt at a table's increment. Without `work`, it is only finished as it is."""

    def __init__(self, work: Work | None = None) -> None:
        self.work = work

    def output(self, of_job: Output) -> Output:
        tables: tuple[TableName, ...] = (self.work.table.name,) if self.work else ()
        return Output(target=of_job.target, tables=tables, is_mirror=True)

    def evidence(self) -> dict[str, Any]:
        return {"place": tuple(self.work.sides.source.place())} if self.work else {}


class MirrorSource(Source):
    kind = SourceKind.MIRROR

    def __init__(self, work: Work) -> None:
        super().__init__(work.source.name)
        self.work = work
        self.record = work.source

    def reserve(self, connection: Connection, piece: Piece) -> bool:
        """Allow one open increment at a time, since each is about the whole table."""
        sources.get(connection, self.record.id, lock=True)
        is_open = (increments.OPEN, increments.c.status.not_in(("done", "skipped")))
        return not increments.has_any(connection, self.record, *is_open)

    def reading(self, run: Run, record: IncrementRecord) -> Reading:
        return MirrorReading(self.work)
