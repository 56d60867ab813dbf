"""DuckDB, as a source and as a target."""

from etlmanage.servers.duckdb.server import server

__all__ = ["server"]
