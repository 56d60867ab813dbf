"""The way out where right rows break a constraint, because a copy gets them in another order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from etlmanage.errors import RowsRefused
from etlmanage.servers.base import Constraint
from etlmanage.targets.base import TableName
from etlmanage.targets.sql.load import Load

_WHY = {
    Constraint.UNIQUE: "a row can arrive before another one has given up its value",
    Constraint.FOREIGN_KEY: "a row can be there while the one that it refers to is not",
}


@contextmanager
def advising(load: Load, table: TableName, key: Sequence[str] | None) -> Iterator[None]:
    """Add that way to a refusal by a unique or foreign key. `key` is the table's in `keys=`."""
    try:
        yield
    except RowsRefused as refusal:
        database, error = load.database, refusal.__cause__
        cause = getattr(error, "orig", None) or error
        if cause is None or not database.is_from_driver(cause):
            raise
        broken = database.server.broken_constraint(cause)
        # Without keys=, a unique key may be all that keeps a row from being there twice.
        if broken is None or (broken is Constraint.UNIQUE and not key):
            raise
        which = "that unique constraint or index"
        if broken is Constraint.FOREIGN_KEY:
            which = _foreign_key(load, table)
        raise RowsRefused(
            f"{table} cannot take this change ({database.reason(cause)}). If the rows are wrong, "
            f"mend them. If they are right, drop {which} in the target, and run again: a copy "
            f"does not change in the order in which its source did, so {_WHY[broken]}."
        ) from error


def _foreign_key(load: Load, table: TableName) -> str:
    """Words for the broken one. They list those that it may be, if the server names none."""
    target = load.database.server.target
    if target.names_broken_foreign_key:
        return "that foreign key"
    with load.own() as db:
        keys = target.foreign_keys(db, table.schema)
    suspects = [
        f"{child} ({', '.join(key['constrained_columns'])})"
        for child, of_child in keys.items()
        for key in of_child
        if table.name.lower() in (child.lower(), key["referred_table"].lower())
    ]
    return f"the foreign key on {' or '.join(suspects)}" if suspects else "that foreign key"
