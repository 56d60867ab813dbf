"""Tables and folders as OpenLineage names them: https://openlineage.io/docs/spec/naming"""

from __future__ import annotations

import posixpath
import re
from dataclasses import replace
from typing import NamedTuple

from sqlalchemy import URL, make_url

from etlmanage.db import odbc
from etlmanage.model.frozen import frozen
from etlmanage.secrets.masking import shown


class Dataset(NamedTuple):
    namespace: str
    name: str


class _Server(NamedTuple):
    scheme: str
    port: int | None = None
    schema: str | None = None
    """That of a table which is named without one."""


@frozen
class _Site:
    """Where a URL leads, as far as it says."""

    host: str | None
    port: int | str | None
    database: str | None
    schema: str | None


_SERVERS = {
    "postgresql": _Server("postgres", 5432, "public"),
    "postgres": _Server("postgres", 5432, "public"),
    "mysql": _Server("mysql", 3306),
    "mariadb": _Server("mysql", 3306),
    "mssql": _Server("mssql", 1433, "dbo"),
    "oracle": _Server("oracle", 1521),
}
_BUCKETS = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs"}
_AZURE = ("abfs", "abfss", "wasb", "wasbs")  # before the @ stands a container, not a user


def table(address: str, name: str) -> Dataset:
    """`address` is the name of a database or a target, and `name` is `[schema.]table`."""
    kind, plus, store = address.partition("+")
    if plus and kind.isalpha():  # a folder of tables, such as delta+s3://bucket/lake
        return place(f"{store.partition('?')[0].rstrip('/')}/{name}")
    url = make_url(address)
    server = _SERVERS.get(url.drivername, _Server(url.drivername))
    # The ledger has tracked tables in lower case, and only MySQL tells the cases apart.
    parts = (name if server.scheme == "mysql" else name.lower()).split(".")
    if server.scheme in ("sqlite", "duckdb"):  # the conventions have neither
        return Dataset(f"{server.scheme}://{url.database}", ".".join(parts).removeprefix("main."))
    site = _site(url, server)
    if len(parts) == 1 and site.schema:
        parts.insert(0, site.schema)
    if site.database and len(parts) < (2 if server.scheme == "mysql" else 3):
        parts.insert(0, site.database)
    return Dataset(f"{server.scheme}://{_authority(site, server)}", ".".join(parts))


def _site(url: URL, server: _Server) -> _Site:
    options = {key: values[0] for key, values in url.normalized_query.items()}
    site = _Site(
        host=url.host or options.get("host"),
        port=url.port or options.get("port"),
        database=url.database or options.get("database") or options.get("dbname"),
        schema=server.schema,
    )
    if odbc.OPTION in options:
        return _odbc_site(site, odbc.attributes(options[odbc.OPTION]))
    if server.scheme == "oracle":
        return _oracle_site(site, url.username, options)
    return site


def _odbc_site(site: _Site, attributes: dict[str, str]) -> _Site:
    """A server is written as [protocol:]host[,port]. Only the driver knows what a DSN means."""
    given = (attributes.get(keyword) for keyword in ("server", "address", "addr", "dsn"))
    host, _, port = next(filter(None, given), "").partition(",")
    host = re.sub(r"(?i)^(tcp|np|lpc|admin):", "", host.strip())
    host = re.sub(r"(?i)^(\.|\(local\))(?=$|\\)", "localhost", host)
    return replace(
        site,
        host=host,
        port=port.strip() or attributes.get("port"),
        database=attributes.get("database"),
    )


def _oracle_site(site: _Site, user: str | None, options: dict[str, str]) -> _Site:
    """The service stands for the database, and a user's schema has the user's name."""
    schema = user and user.rstrip("]").rpartition("[")[2].lower()  # a proxy is proxy[user]
    return replace(site, database=options.get("service_name") or site.database, schema=schema)


def _authority(site: _Site, server: _Server) -> str:
    host = (site.host or "localhost").lower()
    if host.startswith("/"):  # the folder of a socket
        host = "localhost"
    elif host.count(":") > 1:
        host = f"[{host}]"
    port = site.port or server.port
    has_port = re.search(r":\d+$", host)
    return f"{host}:{port}" if port and not has_port else host


def folder_of(location: str) -> Dataset:
    namespace, path = place(location)
    return Dataset(namespace, posixpath.dirname(path) or "/")


def place(location: str) -> Dataset:
    """A path or a URL. Of a file in an archive, such as zip://a.csv::s3://b/c.zip, the archive."""
    found = re.fullmatch(r"(?s)(?:.*::)?([a-z][\w+]*)://([^/]*)(.*)", location)
    if not found:
        return Dataset("file", shown(location))
    scheme, server, path = found.groups()
    path = shown(path.partition("?")[0] if scheme.startswith("http") else path)
    user, _, host = server.rpartition("@")
    if scheme in _BUCKETS:
        return Dataset(f"{_BUCKETS[scheme]}://{host}", path.lstrip("/"))
    if scheme in ("file", "sftp", "ssh", "ftp", "ftps"):
        host = re.sub(r":\d+$", "", host)
        return Dataset(f"file://{host}" if host else "file", path)
    container = f"{user.partition(':')[0]}@" if user and scheme in _AZURE else ""
    return Dataset(f"{scheme}://{container}{host}", path)


def tracked_table(tracked_by: str) -> str | None:
    """The `[schema.]table` of a source's column or expression. It reads one table at most."""
    text = re.sub(r"'[^']*'| in Unix \w+$", "", tracked_by)
    if re.fullmatch(r"(?!.* - )[\w$. -]+", text):  # a column, whose quotes the ledger leaves out
        return text.rpartition(".")[0] or None
    column = re.search(r"(?<![\w$.])((?:[^\W\d][\w$]*\.)+)[\w$]+(?![\w$.(])", text)
    return column[1].rstrip(".") if column else None
