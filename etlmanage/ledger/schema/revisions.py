"""Checking the control database's revision, and bringing it up to date."""

from __future__ import annotations

import os

from sqlalchemy import Connection

from etlmanage.db import Database, Fault
from etlmanage.db.database import LOCK_PATIENCE
from etlmanage.errors import DatabaseError, NotFound
from etlmanage.ledger.schema.tables import REVISION, VERSION_TABLE
from etlmanage.system import faults


def ready(database: Database, *, create: bool = True, migrate: bool = True) -> Database:
    """Check the schema once in a process. Migrate it if it is older or, with `create`, absent."""
    database.refresh()
    if "revision" in database.facts:
        return database
    is_missing_file = database.path is not None and not os.path.exists(database.path)
    stored = None if is_missing_file else revision(database)
    if stored is None and not create:
        raise NotFound(
            f"{database.name} holds no control database. Check the URL, or make one there "
            "with: etlmanage db upgrade"
        )
    if stored != REVISION:
        _refuse_newer(database, stored)
        if not migrate:
            raise DatabaseError(
                f"The schema of {database} is at revision {stored}, and this etlmanage needs "
                f"{REVISION}. Bring it up to date with: etlmanage db upgrade"
            )
        upgrade(database)
    database.facts["revision"] = REVISION
    database.refresh()  # the migration may have made its file
    return database


def revision(database: Database) -> str | None:
    """The revision that the database is at. None if it holds no control database."""

    def read(connection: Connection) -> str | None:
        return connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()

    try:
        return database.transact(read, write=False)
    except DatabaseError as error:
        if database.fault(error) is Fault.NO_TABLE:
            return None
        raise


def upgrade(database: Database) -> None:
    """Create or migrate the schema, while no other process does."""
    from etlmanage.ledger.schema import migrate  # Alembic takes longer to import than a run takes

    def migrate_under_lock() -> None:
        with faults.around("ledger migration"), database.connection() as connection:
            with database.server.schema_lock(connection, control=True):
                _refuse_newer(database, migrate.current(connection))
                migrate.upgrade(connection)

    try:
        database.retry(migrate_under_lock, outage=2, lock=LOCK_PATIENCE)
    except DatabaseError as error:
        if database.path or database.fault(error) is not Fault.NO_RIGHT:
            raise
        raise DatabaseError(
            f"Cannot bring the schema of {database} to revision {REVISION}: "
            f"{database.reason(error.__context__ or error)}. Have its owner run: "
            "etlmanage db upgrade"
        ) from None


def _refuse_newer(database: Database, stored: str | None) -> None:
    if stored is None:
        return
    is_known = stored.isdigit() and stored <= REVISION
    if not is_known:
        raise DatabaseError(
            f"The schema of {database} is at revision {stored}, and this etlmanage knows only up "
            f"to {REVISION}. Upgrade etlmanage on this machine."
        )
