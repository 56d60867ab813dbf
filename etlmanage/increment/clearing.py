"""Taking an increment's output back, and checking that a replay put it there again."""

from __future__ import annotations

from dataclasses import dataclass

from sqlalchemy import Connection, TableClause
from sqlalchemy.exc import IntegrityError

from etlmanage.db import Database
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
        rows = tables.count_rows(connection, found, id)  # a cascade would hide from rowcount
        if rows:
            _delete_alone(connection, found, id)
        return Deleted(found, rows)


def _delete_alone(connection: Connection, found: list[TableClause], id: int) -> None:
    """Raises ReplayRefused if a foreign key forbids it, or takes other increments' rows along."""
    tied = [
        (child, other, tables.count_rows(connection, [child], other))
        for child, other in tables.at_risk(connection, found, id)
    ]
    undone = f"Increment {id} was not cleared"
    try:
        tables.delete_rows(connection, found, id)
    except IntegrityError as error:
        raise ReplayRefused(
            f"{undone}: other rows refer to its rows ({Database.reason(error)}). List their table "
            "in tables=, retract them first, or drop the foreign key."
        ) from None
    for child, other, rows in tied:
        if tables.count_rows(connection, [child], other) < rows:
            raise ReplayRefused(
                f"{undone}: ON DELETE CASCADE would also delete rows of increment {other} from "
                f"{child.name}. Retract that increment first and replay it afterwards, or drop the "
                "foreign key."
            )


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
