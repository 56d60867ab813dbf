"""Finding the control database, and bringing its schema up to date."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from pathlib import Path

from sqlalchemy import URL, Connection

from etlmanage import process
from etlmanage.db import Database, DatabaseSpec, Fault, Role, open_database
from etlmanage.db.database import LOCK_PATIENCE
from etlmanage.errors import DatabaseError, NotFound, UsageError
from etlmanage.ledger.tables import REVISION, VERSION_TABLE

FILE_NAME = "etlmanage.db"

log = logging.getLogger("etlmanage")


def locate(url: DatabaseSpec | None, where: Callable[[], Path], *, create: bool) -> Database:
    """`url`, else ETLMANAGE_URL, else the nearest etlmanage.db at or above a folder."""
    if url is not None:
        return open_database(url, Role.CONTROL)
    if named := os.environ.get("ETLMANAGE_URL"):
        return open_database(named, Role.CONTROL)
    folder = where()
    places = (place / FILE_NAME for place in (folder, *folder.parents))
    path = next((place for place in places if place.is_file()), None)
    if path is None:
        if not create:
            raise NotFound(
                f"There is no {FILE_NAME} in {folder} or above it. Name the control database "
                "with --url or ETLMANAGE_URL, or run a job first."
            )
        if process.is_installed(folder):
            raise UsageError(
                f"No control database is named, and a new one would land in {folder}, which "
                "belongs to a Python installation: other workers would not share it, and a "
                "reinstall would lose it. Set ETLMANAGE_URL, or pass url=."
            )
        path = folder / FILE_NAME
        log.warning("Creating the control database %s. Set ETLMANAGE_URL to use another.", path)
    elif process.is_installed(path.parent):
        log.warning(
            "The control database %s lies in a Python installation, and a reinstall would lose "
            "it. Move it while no job runs, and set ETLMANAGE_URL.",
            path,
        )
    return open_database(URL.create("sqlite", database=str(path)), Role.CONTROL)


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
    from etlmanage.ledger import migrate  # Alembic takes longer to import than a run takes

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
