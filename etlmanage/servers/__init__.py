"""All that differs between kinds of database: one package each, named as SQLAlchemy names it.

Each package offers its `Server` object as `server`. Each has these files, as far as it needs them:

    server.py       the `Server`: its errors, its locks, and the way to the parts below
    connections.py  settings of a connection that several parts need
    control.py      its part as the control database, where the standard one will not do
    target.py       its part as a target
    transaction.py  the guarded transaction of a load
    source.py       its `Probe`
    types.py        what its columns can hold
    reads.py        its `Reader`
    inserts.py      its `Inserter`
    snapshots.py    its `Snapshot`, through which a mirror reads and hashes
    definitions.py  its `Definition`: the types and DDL of the tables that etlmanage makes

The last six are imported on first use, since an empty run needs none of them.

In portable/ and its packages, columns.py takes the place of types.py. Those of Firebird, SQL Server
and Oracle also hold the server's `Reader`.
"""

from __future__ import annotations

from functools import cache
from importlib import import_module

from sqlalchemy import Connection

from etlmanage.servers.base import Server

_PACKAGES = {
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
    """Return the server for a URL's backend name. An unknown one gets the portable server."""
    package = _PACKAGES.get(backend, "portable")
    server: Server = import_module(f"{__name__}.{package}").server
    return server


def server_of(connection: Connection) -> Server:
    """Return the server that a connection leads to.

    Like `Database`, this goes by the URL: a dialect may keep the name of the one that it extends.
    """
    return server_named(connection.engine.url.get_backend_name())
