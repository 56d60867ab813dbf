"""Erasing the texts of old runs whose records stay. An error or a log may quote a row's values."""

from __future__ import annotations

from collections.abc import Collection
from datetime import datetime

from sqlalchemy import ColumnElement, Connection, Table, case, exists, or_, select, update

from etlmanage.ledger.runs.instances import OPEN
from etlmanage.ledger.schema.tables import attempt, finding, increment, instance, skipped_item
from etlmanage.model.frozen import frozen

ERASED = "Its text was purged."
"""Stands in for a message, because an attempt without one counts as finished."""


@frozen
class Texts:
    """The columns of one table that hold a run's texts."""

    table: Table
    id_column: str
    """The rows are gone through in the order of this column."""
    replacements: dict[str, str | None]
    """By column, what takes the place of a text."""


ALL = (
    Texts(
        table=instance,
        id_column="id",
        replacements={"message": ERASED, "traceback": None, "log": None},
    ),
    Texts(table=increment, id_column="id", replacements={"message": ERASED}),
    Texts(table=finding, id_column="id", replacements={"message": ERASED}),
    Texts(table=attempt, id_column="increment_id", replacements={"message": ERASED}),
    Texts(
        table=skipped_item,
        id_column="increment_id",
        replacements={"item": ERASED, "error": ERASED},
    ),
)


def find(
    connection: Connection, texts: Texts, cutoff: datetime, *, above: int, limit: int
) -> list[int]:
    """Read the next values of `id_column` whose rows have a text to erase."""
    id = texts.table.c[texts.id_column]
    query = select(id).where(id > above, _is_due(texts, cutoff)).distinct()
    return list(connection.scalars(query.order_by(id).limit(limit)))


def erase(connection: Connection, texts: Texts, cutoff: datetime, ids: Collection[int]) -> None:
    c = texts.table.c
    values = {
        name: replacement and case((c[name].is_not(None), replacement))
        for name, replacement in texts.replacements.items()
    }
    due = update(texts.table).where(c[texts.id_column].in_(ids), _is_due(texts, cutoff))
    connection.execute(due.values(values))


def _is_due(texts: Texts, cutoff: datetime) -> ColumnElement[bool]:
    """Whether it has a text of an old closed run, a dropped one, or an old accepted finding."""
    c = texts.table.c
    has_text = or_(*(c[name] != (new or "") for name, new in texts.replacements.items()))
    if texts.table is instance:
        return has_text & (c.ended_at < cutoff) & ~OPEN
    if texts.table is finding:
        return has_text & (c.accepted_at < cutoff)
    is_open_or_recent = OPEN | (instance.c.ended_at >= cutoff)
    is_due = has_text & ~exists().where(instance.c.id == c.instance_id, is_open_or_recent)
    if texts.table is increment:  # `check` quotes the error of one that is yet to be loaded
        return is_due & c.open_since.is_(None)
    return is_due
