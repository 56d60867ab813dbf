"""Engines, clocks, and all that differs between databases."""

from etlmanage.db.database import Database, DatabaseSpec, Role, close_all, open_database
from etlmanage.db.server import Fault
from etlmanage.db.urls import server_of

__all__ = ["Database", "DatabaseSpec", "Fault", "Role", "close_all", "open_database", "server_of"]
