"""All that differs between kinds of database: one module each, named as SQLAlchemy names it."""

from __future__ import annotations

from functools import cache
from importlib import import_module

from sqlalchemy import Connection

from etlmanage.servers.base import Server

_MODULES = {
    "sqlite": "sqlite",
    "postgresql": "postgresql",
    "postgres": "postgresql",
    "mariadb": "mariadb",
    "mysql": "mariadb",
    "duckdb": "duckdb",
    "firebird": "portable.firebird",
    "mssql": "portable.mssql",
    "oracle": "portable.oracle",
}


@cache
def server_named(backend: str) -> Server:
    server: Server = import_module(f"{__name__}.{_MODULES.get(backend, 'portable')}").server
    return server


def server_of(connection: Connection) -> Server:
    """By the URL, as `Database` goes: a dialect may keep the name of the one that it extends."""
    return server_named(connection.engine.url.get_backend_name())
