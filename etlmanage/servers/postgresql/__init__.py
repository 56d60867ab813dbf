"""PostgreSQL. Nothing here outlives a transaction, so it works behind a transaction pooler."""

from etlmanage.servers.postgresql.server import server

__all__ = ["server"]
