"""How fresh the tables are that a mirror of the target reads, which is the most that it can be."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime
from functools import cached_property

from sqlalchemy import Connection, Row, select

from etlmanage.db.id_lists import among
from etlmanage.ledger import jobs, mirror_inputs, sources
from etlmanage.ledger.mirror_inputs import Writer
from etlmanage.ledger.schema import tables, views
from etlmanage.mirror.sides import Sides
from etlmanage.mirror.tables import MirroredTable
from etlmanage.model.places import Places
from etlmanage.model.records import JobRecord, SourceKind
from etlmanage.runtime.run import Run
from etlmanage.servers import sql_text
from etlmanage.servers.snapshots import Relation
from etlmanage.servers.sql_text import NamePart
from etlmanage.targets.table_names import TableName

_SourceTime = Row[tuple[int, int, int | None, datetime | None, int, str | None, str | None]]


class Inputs:
    """What the tables of one call read in the target, and the jobs that write there."""

    def __init__(self, run: Run, sides: Sides) -> None:
        self._run = run
        self._sides = sides

    def look(self, table: MirroredTable, source_id: int) -> datetime | None:
        """Record who writes what it reads, and give their earliest as-of time, if all have one."""
        read = self._read_by(table)
        rows = self._run.ledger.read(_source_times, [job.family_id for job in self._writers])
        written_by = [self._written_by(relation, rows) for relation in read if relation.is_table]
        self.record(source_id, {_writer(row) for of_table in written_by for row in of_table})
        if len(written_by) < len(read):  # a view may read anything
            return None
        return _earliest(_earliest(map(self._as_of_source, of_table)) for of_table in written_by)

    def record(self, source_id: int, writers: set[Writer]) -> None:
        """Put these on record as the writers of what a source reads, if that is a change."""
        if writers != self._on_record.get(source_id, set()):
            self._run.ledger.write_if_alive(mirror_inputs.store, source_id, writers)
            self._on_record[source_id] = writers

    @cached_property
    def _on_record(self) -> dict[int, set[Writer]]:
        return self._run.ledger.read(mirror_inputs.of_job, self._run.ledger.job.id)

    def _read_by(self, table: MirroredTable) -> list[Relation]:
        """For a query, the tables and views that it names as such, so one too many at worst."""
        origin = table.origin
        if isinstance(origin, Relation):
            return [origin]
        syntax = self._sides.source.server.target.syntax
        with self._sides.read_source() as source:
            dialect = source.connection.dialect
            sql = origin if isinstance(origin, str) else str(origin.compile(dialect=dialect))
            others = [name for name in source.schemas() if name != source.default_schema]
            relations = [found for schema in (None, *others) for found in source.relations(schema)]
        return [
            relation
            for name in sql_text.read_tables(sql, syntax)
            for relation in self._meant_by(name, relations)
            if not self._is_named(relation, str(table.name))
        ]

    def _meant_by(self, name: list[NamePart], relations: list[Relation]) -> list[Relation]:
        """If its schema has no such table, a search path may lead to that of any other."""
        *qualifiers, last = [part.text.lower() for part in name]
        schema = qualifiers[-1] if qualifiers else self._default_schema
        in_any_schema = [relation for relation in relations if relation.name.lower() == last]
        in_its_schema = [
            relation
            for relation in in_any_schema
            if (relation.schema or self._default_schema).lower() == schema
        ]
        return in_its_schema or in_any_schema

    @cached_property
    def _writers(self) -> list[JobRecord]:
        """The jobs and steps that have this target, and are not retired."""
        target = self._sides.target
        description = target.database.place().description
        c = tables.job.c
        return [
            job
            for job in self._run.ledger.read(jobs.where, c.retired_at.is_(None))
            if job.target == target.name
            or (description and Places.parse(job.places).description == description)
        ]

    def _written_by(self, table: Relation, rows: list[_SourceTime]) -> list[_SourceTime]:
        """The rows that give the time of a table: that of its mirror, or those of its jobs."""
        writer_ids = {job.id for job in self._writers}
        counted = [
            row
            for row in rows
            if row.kind == SourceKind.MIRROR
            and row.job_id in writer_ids
            and self._is_named(table, row.name)
        ]
        for job in self._writers:
            if any(self._is_named(table, name) for name in job.table_names):
                of_job = [row for row in rows if row.family_id == job.family_id]
                counted += _deciding([row for row in of_job if row.kind != SourceKind.MIRROR])
        return counted

    def _as_of_source(self, row: _SourceTime) -> datetime | None:
        """What this run has finished is ahead of the ledger, except for a mark."""
        looks = self._run.ledger.looks
        is_ahead = (
            looks.is_finished(row.source_id)
            and row.kind != SourceKind.TIME
            and (row.kind == SourceKind.MIRROR or not self._run.failures)
        )
        as_of: datetime | None = looks.limit_of(row.source_id) if is_ahead else row.as_of
        return as_of

    def _is_named(self, table: Relation, text: str) -> bool:
        schema, name = TableName.parse(text.lower())
        is_in_schema = (schema or self._default_schema) == (
            table.schema or self._default_schema
        ).lower()
        return text.lower() == str(table).lower() or (is_in_schema and name == table.name.lower())

    @cached_property
    def _default_schema(self) -> str:
        with self._sides.read_source() as source:
            return (source.default_schema or "").lower()


def _source_times(connection: Connection, family_ids: list[int]) -> list[_SourceTime]:
    view = views.freshness
    query = (
        select(view, sources.c.kind, sources.c.name)
        .outerjoin_from(view, tables.source, sources.c.id == view.c.source_id)
        .where(among(view.c.family_id, family_ids))
    )
    return list(connection.execute(query))


def _writer(row: _SourceTime) -> Writer:
    return Writer(row.family_id, row.source_id if row.kind == SourceKind.MIRROR else None)


def _deciding(rows: list[_SourceTime]) -> list[_SourceTime]:
    """Those of a job's rows whose earliest time is the job's."""
    lowest = min((row.precedence for row in rows), default=0)
    return [row for row in rows if row.precedence == lowest]


def _earliest(times: Iterable[datetime | None]) -> datetime | None:
    """None if one is unknown, or there is none."""
    all_times = list(times)
    known = [time for time in all_times if time]
    return min(known) if known and len(known) == len(all_times) else None
