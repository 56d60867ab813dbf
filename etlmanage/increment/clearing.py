"""Taking an increment's output back, and checking that a replay put it there again."""

from __future__ import annotations

from dataclasses import dataclass

from sqlalchemy import TableClause

from etlmanage.errors import CannotClear, ReplayRefused
from etlmanage.records import Action, IncrementRecord
from etlmanage.target import tables
from etlmanage.target.load import Load
from etlmanage.target.tables import TableName


@dataclass(frozen=True)
class Deleted:
    tables: list[TableClause]
    rows: int


def delete_rows(
    load: Load, names: tuple[TableName, ...], id: int, *, spare: TableName | None, required: bool
) -> Deleted:
    """Without `required`, a table that is not there yet has no rows to delete."""
    with load.own() as connection:
        found = tables.resolve(connection, names, spare=spare, required=required)
        return Deleted(found, tables.delete_rows(connection, found, id))


def guard_replay(load: Load, record: IncrementRecord, deleted: Deleted, counted: int) -> None:
    with load.own() as connection:
        rows = tables.count_rows(connection, deleted.tables, record.id)
    undone = f"The replay of increment {record.id} of {record.job} was rolled back"
    if counted > 0 and not rows:
        raise ReplayRefused(
            f"{undone}: it counted {counted:,} output rows, and no row in tables= carries its id, "
            "so they could never be cleared. Write the id into each row's increment_id."
        )
    if rows < deleted.rows and not record.allow_shrink:
        raise ReplayRefused(
            f"{undone}: it would have replaced {deleted.rows:,} rows with {rows:,}. The source may "
            "have expired or moved on. If fewer rows are right, replay it with --allow-shrink."
        )


def cannot_clear(record: IncrementRecord, job_arguments: str, why: str) -> CannotClear:
    move = f"etlmanage skip {job_arguments} --increment {record.id} --reason ..."
    if record.source_id is None and (record.is_loading or record.is_abandoned):
        move = f"etlmanage abandon {record.piece.scope_id} --keep-rows"
    elif record.action is Action.REPLAY:
        move += f", or: etlmanage replay {job_arguments} --increment {record.id} --keep-rows"
    return CannotClear(
        f"Increment {record.id} of {record.job} must be cleared, because {why}, and the job "
        "declares no way to do that. Pass tables= or cleanup= to job_instance, or keep its rows: "
        f"{move}"
    )
