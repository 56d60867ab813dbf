"""Advice for right rows that break a constraint, because a copy gets them in another order."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from etlmanage.errors import RowsRefused
from etlmanage.servers.faults import Constraint
from etlmanage.targets.sql.transactions import Load
from etlmanage.targets.table_names import TableName

_WHY = {
    Constraint.UNIQUE: "a row can arrive before another one has given up its value",
    Constraint.FOREIGN_KEY: "a row can be there while the one that it refers to is not",
}


@contextmanager
def advising_on_constraints(load: Load, table: TableName, *, has_key: bool) -> Iterator[None]:
    """Add that advice to a refusal by a unique or foreign key.

    `has_key` says whether the table is in `keys=`.
    """
    try:
        yield
    except RowsRefused as refusal:
        database = load.database
        error = refusal.__cause__
        driver_error = getattr(error, "orig", None) or error
        if driver_error is None or not database.is_from_driver(driver_error):
            raise
        broken = database.server.broken_constraint(driver_error)
        # Without keys=, a unique key may be all that keeps a row from being there twice.
        if broken is None or (broken is Constraint.UNIQUE and not has_key):
            raise
        if broken is Constraint.FOREIGN_KEY:
            constraint = _describe_foreign_key(load, table)
        else:
            constraint = "that unique constraint or index"
        raise RowsRefused(
            f"{table} cannot take this change ({database.reason(driver_error)}). If the rows are "
            f"wrong, mend them. If they are right, drop {constraint} in the target, and run again: "
            f"a copy does not change in the order in which its source did, so {_WHY[broken]}."
        ) from error


def _describe_foreign_key(load: Load, table: TableName) -> str:
    """Describe the broken foreign key. If the server names none, list those that it may be."""
    server = load.database.server.target
    if server.names_broken_foreign_key:
        return "that foreign key"
    with load.unguarded() as connection:
        keys_by_child = server.foreign_keys(connection, table.schema)
    candidates = []
    for child, keys in keys_by_child.items():
        for key in keys:
            if table.name.lower() in (child.lower(), key["referred_table"].lower()):
                candidates.append(f"{child} ({', '.join(key['constrained_columns'])})")
    if not candidates:
        return "that foreign key"
    return f"the foreign key on {' or '.join(candidates)}"
