"""SQLite."""

from etlmanage.servers.sqlite.server import server

__all__ = ["server"]
