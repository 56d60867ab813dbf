"""A SQL database as a target: rows and their receipt commit in one of its transactions."""

from __future__ import annotations

from etlmanage.db import DatabaseSpec, Role, open_database
from etlmanage.targets.sql.target import SqlTarget


def open_target(spec: DatabaseSpec) -> SqlTarget:
    return SqlTarget(open_database(spec, Role.TARGET))
