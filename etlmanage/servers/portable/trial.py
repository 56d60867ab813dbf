"""The test on first use: the guarantees rest on a rollback, a primary key and a row count."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from etlmanage.errors import UsageError
from etlmanage.servers.base import Server

_RECIPE = (
    "leave target= out and pass cleanup=, as under 'A target without transactions' in the "
    "manual's recipes."
)


def run(db: sa.Connection, server: Server, table: sa.Table, row: Mapping[str, Any]) -> None:
    """`row` has a key that no real one has. It is never committed."""
    add = sa.insert(table).values(row)
    mine = table.c.increment_id == row["increment_id"]
    db.execute(add.values(epoch=0))
    counted = db.execute(sa.update(table).where(mine).values(epoch=row["epoch"])).rowcount
    try:
        db.execute(add)
        has_key = False
    except DBAPIError as error:
        if not server.breaks_constraint(error):
            raise
        has_key = True
    with suppress(sa.exc.NotSupportedError):
        db.rollback()
    if db.execute(sa.select(*table.primary_key).where(mine)).all():
        with suppress(DBAPIError):
            db.execute(sa.delete(table).where(mine))
            db.commit()
        raise UsageError(
            f"This target does not roll back: a trial row stayed in {table.name}. So a killed run "
            "would load rows twice. If its connection autocommits or its tables lack "
            f"transactions, change that. Otherwise {_RECIPE}"
        )
    if not has_key:
        raise UsageError(
            f"This target does not enforce the primary key of {table.name}: it took a trial row "
            "twice. So two runs could both commit an increment. If the table lacks that key, add "
            f"it. Otherwise {_RECIPE}"
        )
    if counted != 1:
        raise UsageError(
            f"This target reported {counted} rows for an update of one, so a run could not tell "
            f"that it was taken over. If row counts are off, turn them on. Otherwise {_RECIPE}"
        )
