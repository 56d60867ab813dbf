"""Taking an increment's output back, and checking that a replay put it there again."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Select
from sqlalchemy.exc import IntegrityError

from etlmanage.db import Database
from etlmanage.errors import CannotClear, ReplayRefused
from etlmanage.records import Action, IncrementRecord
from etlmanage.target import tables
from etlmanage.target.foreign_keys import ForeignKeys
from etlmanage.target.load import Load
from etlmanage.target.tables import TableName

_SHRINK = "If fewer rows are right, replay it with --allow-shrink."


@dataclass(frozen=True)
class Deleted:
    rows: dict[TableName, int]
    dependents: list[tuple[TableName, Select[Any], int]]
    """Rows of no increment that a foreign key took along: where, how to count them, how many."""
    copies: dict[TableName, int]
    """Its rows in tables of the same name: a backup, unless the replay adds to them."""


def delete_rows(
    load: Load,
    names: tuple[TableName, ...],
    id: int,
    control_guid: str,
    *,
    spare: TableName | None,
    required: bool,
) -> Deleted:
    """With `required`, an earlier attempt has committed. Else a table need not be there yet."""
    with load.own() as connection:
        found = tables.resolve(connection, names, spare=spare, required=required)
        # Counted first, because a cascade would hide from rowcount.
        rows = {one: tables.count_rows(connection, one, id) for one in found}
        copies: dict[TableName, int] = {}
        for one in (one for one in found if required and one.schema is None):
            guid = None if rows[one] else control_guid
            for other in tables.namesakes_with_rows(connection, one, id, guid):
                if not rows[one]:
                    raise _in_namesake(id, other)
                copies[other] = tables.count_rows(connection, other, id)
        dependents = _delete_alone(connection, found, id) if any(rows.values()) else []
        # The table itself is among them if the receipts lie in another schema.
        copies = {one: n for one, n in copies.items() if tables.has_rows(connection, one, id)}
    if any(rows.values()):
        load.watch_locks(f"increment {id}")
    return Deleted(rows, dependents, copies)


def _in_namesake(id: int, other: TableName) -> ReplayRefused:
    return ReplayRefused(
        f"Increment {id} was not cleared: it has rows in {other}, which is not the table that "
        f"{other.name} means before the script changes its search path or schema. Name the "
        f'schema: tables=["{other}"].'
    )


def _delete_alone(
    connection: Connection, found: list[TableName], id: int
) -> list[tuple[TableName, Select[Any], int]]:
    """Raises ReplayRefused if a foreign key forbids it, or takes other increments' rows along."""
    keys, taken = ForeignKeys(connection, found), []
    for one in keys.dependents(id):
        if one.other_increment is not None:
            harm = "delete" if one.key.on_delete == "CASCADE" else "change"
            raise ReplayRefused(
                f"Increment {id} was not cleared: ON DELETE {one.key.on_delete} would also {harm} "
                f"rows of increment {one.other_increment} in {one.key.child}. Retract that "
                "increment first and replay it afterwards, or drop the foreign key."
            )
        taken.append((one.key.child, one.unmarked, connection.scalar(one.unmarked) or 0))
    try:
        for name in keys.children_first():
            tables.delete_rows(connection, name, id)
    except IntegrityError as error:
        raise ReplayRefused(
            f"Increment {id} was not cleared: other rows refer to its rows "
            f"({Database.reason(error)}). List their table in tables=, retract them first, or drop "
            "the foreign key."
        ) from None
    return taken


def guard_replay(load: Load, record: IncrementRecord, deleted: Deleted, counted: int) -> None:
    with load.own() as connection:
        rows = {one: tables.count_rows(connection, one, record.id) for one in deleted.rows}
        for other, before in deleted.copies.items():
            if tables.count_rows(connection, other, record.id) > before:
                raise _in_namesake(record.id, other)
        lost = [
            (name, before - (connection.scalar(count) or 0))
            for name, count, before in deleted.dependents
        ]
    undone = f"The replay of increment {record.id} of {record.job} was rolled back"
    if counted > 0 and not any(rows.values()):
        raise ReplayRefused(
            f"{undone}: it counted {counted:,} output rows, and no row in tables= carries its id, "
            "so they could never be cleared. Write the id into each row's increment_id."
        )
    if record.allow_shrink:
        return
    for name, before in deleted.rows.items():
        if rows[name] < before:
            raise ReplayRefused(
                f"{undone}: it would have replaced {before:,} rows with {rows[name]:,} in {name}. "
                f"The source may have expired or moved on. {_SHRINK}"
            )
    for name, number in lost:
        if number > 0:
            raise ReplayRefused(
                f"{undone}: a foreign key would have deleted or changed {number:,} rows in {name}, "
                f"which the script did not write again. {_SHRINK}"
            )


def refused_at_commit(ids: list[int], error: BaseException) -> ReplayRefused:
    """For a deferred constraint, which is checked only then."""
    reason = Database.reason(error.__context__ or error)
    return ReplayRefused(
        f"The replay or retraction of increment {', '.join(map(str, ids))} was rolled back: it "
        f"breaks a constraint ({reason}). If other rows refer to its rows, list their table in "
        "tables=, retract them first, or drop the foreign key."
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
