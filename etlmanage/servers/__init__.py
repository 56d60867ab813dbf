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
}


@cache
def server_named(backend: str) -> Server:
    """Any other kind is a plain `Server`, which can be a source."""
    module = _MODULES.get(backend)
    return import_module(f"{__name__}.{module}").server if module else Server()


def server_of(connection: Connection) -> Server:
    return server_named(connection.dialect.name)
