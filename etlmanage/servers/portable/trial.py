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
    "leave target= out and pass cleanup=, as under 'A target without transactions' in the manual."
)


def run(connection: sa.Connection, server: Server, table: sa.Table, row: Mapping[str, Any]) -> None:
    """Raise UsageError unless the server rolls back, enforces the table's key and counts rows.

    `row` has a key that no real one has. It is never committed.
    """
    insert_row = sa.insert(table).values(row)
    is_trial_row = table.c.increment_id == row["increment_id"]
    connection.execute(insert_row.values(epoch=0))
    update_row = sa.update(table).where(is_trial_row).values(epoch=row["epoch"])
    rows_updated = connection.execute(update_row).rowcount
    try:
        connection.execute(insert_row)
        has_key = False
    except DBAPIError as error:
        if not server.breaks_constraint(error):
            raise
        has_key = True
    with suppress(sa.exc.NotSupportedError):
        connection.rollback()
    if connection.execute(sa.select(*table.primary_key).where(is_trial_row)).all():
        with suppress(DBAPIError):
            connection.execute(sa.delete(table).where(is_trial_row))
            connection.commit()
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
    if rows_updated != 1:
        raise UsageError(
            f"This target reported {rows_updated} rows for an update of one, so a run could not "
            f"tell that it was taken over. If row counts are off, turn them on. Otherwise {_RECIPE}"
        )
