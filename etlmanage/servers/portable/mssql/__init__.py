"""What the portable path knows of SQL Server, from its manual. No test has run it."""

from etlmanage.servers.portable.mssql.server import server

__all__ = ["server"]
