"""Runs the Alembic revisions, and puts the report views in place after them."""

from __future__ import annotations

import threading
from importlib.resources import files
from io import StringIO

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from sqlalchemy import Connection

from etlmanage.store.schema import REVISION, VERSION_TABLE

_alembic = threading.Lock()  # its `op` and `context` are globals


def _run(*, sql: bool, **attributes: object) -> None:
    config = Config(attributes={"version_table": VERSION_TABLE, **attributes})
    location = str(files("etlmanage.migrations"))
    config.set_main_option("script_location", location.replace("%", "%%"))
    with _alembic:
        command.upgrade(config, REVISION, sql=sql)


def current(connection: Connection) -> str | None:
    context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
    return context.get_current_revision()


def upgrade(connection: Connection) -> None:
    """The caller holds the schema lock, and commits."""
    if current(connection) != REVISION:
        _run(sql=False, connection=connection)


def as_sql(dialect: str) -> str:
    """The statements that `upgrade` runs on an empty database of this SQLAlchemy dialect."""
    output = StringIO()
    _run(sql=True, dialect=dialect, output=output)
    return output.getvalue()
