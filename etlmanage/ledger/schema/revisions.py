"""Checking the control database's revision, and bringing it up to date."""

from __future__ import annotations

import os

from sqlalchemy import Connection

from etlmanage.db import Database, Fault
from etlmanage.db.database import LOCK_PATIENCE
from etlmanage.errors import DatabaseError, NotFound
from etlmanage.ledger.schema.tables import REVISION, VERSION_TABLE


def ready(database: Database, *, create: bool = True, migrate: bool = True) -> Database:
    """Check the schema once in a process. Migrate it if it is older or, with `create`, absent."""
    database.refresh()
    if "revision" not in database.facts:
        absent = database.path is not None and not os.path.exists(database.path)
        found = None if absent else revision(database)
        if found is None and not create:
            raise NotFound(
                f"{database.name} holds no control database. Check the URL, or make one there "
                "with: etlmanage db upgrade"
            )
        if found != REVISION:
            _refuse_newer(database, found)
            if not migrate:
                raise DatabaseError(
                    f"The schema of {database} is at revision {found}, and this etlmanage needs "
                    f"{REVISION}. Bring it up to date with: etlmanage db upgrade"
                )
            upgrade(database)
        database.facts["revision"] = REVISION
        database.refresh()
    return database


def revision(database: Database) -> str | None:
    def read(connection: Connection) -> str | None:
        return connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()

    try:
        return database.transact(read, write=False)
    except DatabaseError as error:
        if database.fault(error) is Fault.NO_TABLE:
            return None
        raise


def upgrade(database: Database) -> None:
    from etlmanage.ledger.schema import migrate  # Alembic takes longer to import than a run takes

    def locked() -> None:
        with database.connection() as connection:
            with database.server.schema_lock(connection, control=True):
                _refuse_newer(database, migrate.current(connection))
                migrate.upgrade(connection)

    try:
        database.retry(locked, outage=2, lock=LOCK_PATIENCE)
    except DatabaseError as error:
        if database.path or database.fault(error) is not Fault.NO_RIGHT:
            raise
        raise DatabaseError(
            f"Cannot bring the schema of {database} to revision {REVISION}: "
            f"{database.reason(error.__context__ or error)}. Have its owner run: "
            "etlmanage db upgrade"
        ) from None


def _refuse_newer(database: Database, found: str | None) -> None:
    if found is not None and not (found.isdigit() and found <= REVISION):
        raise DatabaseError(
            f"The schema of {database} is at revision {found}, and this etlmanage knows only up "
            f"to {REVISION}. Upgrade etlmanage on this machine."
        )
