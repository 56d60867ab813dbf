"""Finding the control database."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from pathlib import Path

from sqlalchemy import URL

from etlmanage.db import Database, DatabaseSpec, Role, open_database
from etlmanage.errors import NotFound, UsageError
from etlmanage.system import process

FILE_NAME = "etlmanage.db"

log = logging.getLogger("etlmanage")


def locate(url: DatabaseSpec | None, where: Callable[[], Path], *, create: bool) -> Database:
    """The control database: `url`, else ETLMANAGE_URL, else the nearest etlmanage.db.

    `where` gives the folder from which the search goes up, and in which `create` puts a new file.
    """
    if url is not None:
        return open_database(url, Role.CONTROL)
    if url_from_environment := os.environ.get("ETLMANAGE_URL"):
        return open_database(url_from_environment, Role.CONTROL)
    folder = where()
    path = _nearest_file(folder)
    if path is None:
        path = _new_file(folder, create=create)
    elif process.is_installed(path.parent):
        log.warning(
            "The control database %s lies in a Python installation, and a reinstall would lose "
            "it. Move it while no job runs, and set ETLMANAGE_URL.",
            path,
        )
    return open_database(URL.create("sqlite", database=str(path)), Role.CONTROL)


def _nearest_file(start: Path) -> Path | None:
    for folder in (start, *start.parents):
        if (folder / FILE_NAME).is_file():
            return folder / FILE_NAME
    return None


def _new_file(folder: Path, *, create: bool) -> Path:
    """The path for a new control database, if one may be made in that folder."""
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
    return path
