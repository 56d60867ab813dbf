"""A database as etlmanage uses it: its URL, its connections, and transactions that retry."""

from etlmanage.db.database import Database, DatabaseSpec, Role, close_all, open_database
from etlmanage.servers.faults import Fault

__all__ = ["Database", "DatabaseSpec", "Fault", "Role", "close_all", "open_database"]
