"""SQLite."""

from etlmanage.servers.base import LOCK_WAIT
from etlmanage.servers.sqlite.server import server

__all__ = ["LOCK_WAIT", "server"]
