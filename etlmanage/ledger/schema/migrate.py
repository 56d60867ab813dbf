"""Runs the Alembic revisions, and puts the report views in place after them."""

from __future__ import annotations

import re
import threading
from importlib.resources import files
from io import StringIO

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, inspect

from etlmanage.ledger.schema.tables import REVISION, VERSION_TABLE
from etlmanage.servers import server_of

TALEND_VIEW = "job_instance_status"
_CREATE_VIEW = r"^(?P<statement>CREATE VIEW (?P<name>\w+).*?);$"

_alembic_lock = threading.Lock()  # its `op` and `context` are globals


def current(connection: Connection) -> str | None:
    return _context(connection).get_current_revision()


def upgrade(connection: Connection) -> None:
    """Migrate, and create each view that is missing. The caller holds the lock, and commits."""
    if current(connection) == REVISION:
        _create_views(connection)
        return
    _drop_views(connection)
    _run_revisions(as_script=False, connection=connection)
    # On MariaDB a CREATE VIEW commits. Were the last revision on record by then, a process killed
    # among the views would leave a schema that no later start completes.
    script = ScriptDirectory.from_config(_config())
    previous_revision = str(script.get_revision(REVISION).down_revision or "base")
    _context(connection).stamp(script, previous_revision)
    _create_views(connection)
    _context(connection).stamp(script, REVISION)


def tables_sql(server: str) -> str:
    """The statements that the revisions run on an empty database."""
    output = StringIO()
    _run_revisions(as_script=True, dialect=server, output=output)
    return output.getvalue()


def shipped_sql(server: str, *parts: str) -> str:
    """The SQL in these files of schema/, such as "tables", "views" and "talend"."""
    paths = (files("etlmanage.schema") / server / f"{part}.sql" for part in parts)
    return "\n".join(path.read_text(encoding="utf-8") for path in paths)


def has_foreign_talend_object(connection: Connection) -> bool:
    """Whether the name of the Talend view is taken by a table, or by someone else's view."""
    inspector = inspect(connection)
    if TALEND_VIEW in map(str.lower, inspector.get_table_names()):
        return True
    for name in inspector.get_view_names():
        if name.lower() != TALEND_VIEW:
            continue
        if "etl_talend_instance" not in inspector.get_view_definition(name):
            return True
    return False


def _views(connection: Connection) -> dict[str, str]:
    """The CREATE statement of each view that is ours here, in an order that works."""
    parts = ["views"] if has_foreign_talend_object(connection) else ["views", "talend"]
    text = shipped_sql(server_of(connection).name, *parts)
    matches = re.finditer(_CREATE_VIEW, text, re.DOTALL | re.MULTILINE)
    return {match["name"]: match["statement"] for match in matches}


def _drop_views(connection: Connection) -> None:
    existing = inspect(connection).get_view_names()
    for name in reversed(_views(connection)):
        if name in existing:
            connection.exec_driver_sql(f"DROP VIEW {name}")


def _create_views(connection: Connection) -> None:
    existing = inspect(connection).get_view_names()
    for name, statement in _views(connection).items():
        if name not in existing:
            connection.exec_driver_sql(statement, execution_options={"no_parameters": True})


def _context(connection: Connection) -> MigrationContext:
    return MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})


def _config(**attributes: object) -> Config:
    config = Config(attributes={"version_table": VERSION_TABLE, **attributes})
    location = str(files("etlmanage.migrations"))
    config.set_main_option("script_location", location.replace("%", "%%"))
    return config


def _run_revisions(*, as_script: bool, **attributes: object) -> None:
    """Have Alembic run the revisions, or only write them out. env.py gets the `attributes`."""
    with _alembic_lock:
        command.upgrade(_config(**attributes), REVISION, sql=as_script)
