"""Tables and folders as OpenLineage names them: https://openlineage.io/docs/spec/naming"""

from __future__ import annotations

import posixpath
import re
from dataclasses import replace
from typing import NamedTuple

from sqlalchemy import URL, make_url

from etlmanage.db import odbc
from etlmanage.model.frozen import frozen
from etlmanage.secrets.masking import shown_path


class Dataset(NamedTuple):
    """A tuple, so that datasets can be sorted."""

    namespace: str
    name: str


@frozen
class _Server:
    """A kind of server, with the defaults for what a URL leaves out."""

    scheme: str
    port: int | None = None
    schema: str | None = None
    """The schema of a table that is named without one."""


@frozen
class _Site:
    """Where a URL leads, as far as it says."""

    host: str | None
    port: int | str | None
    database: str | None
    schema: str | None


_POSTGRES = _Server(scheme="postgres", port=5432, schema="public")
_MYSQL = _Server(scheme="mysql", port=3306)
_SERVERS = {
    "postgresql": _POSTGRES,
    "postgres": _POSTGRES,
    "mysql": _MYSQL,
    "mariadb": _MYSQL,
    "mssql": _Server(scheme="mssql", port=1433, schema="dbo"),
    "oracle": _Server(scheme="oracle", port=1521),
}
_BUCKET_SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs"}
_AZURE_SCHEMES = ("abfs", "abfss", "wasb", "wasbs")
"""In these, a container stands before the @, not a user."""


def table(address: str, name: str) -> Dataset:
    """Name a table. `address` is that of a database or a target, `name` is `[schema.]table`."""
    kind, plus, store = address.partition("+")
    if plus and kind.isalpha():  # a folder of tables, such as delta+s3://bucket/lake
        folder = store.partition("?")[0].rstrip("/")
        return _of_location(f"{folder}/{name}")
    url = make_url(address)
    server = _SERVERS.get(url.drivername, _Server(scheme=url.drivername))
    # The ledger has tracked tables in lower case, and only MySQL tells the cases apart.
    is_mysql = server.scheme == "mysql"
    parts = name.split(".") if is_mysql else name.lower().split(".")
    if server.scheme in ("sqlite", "duckdb"):  # the conventions have neither
        return Dataset(f"{server.scheme}://{url.database}", ".".join(parts).removeprefix("main."))
    site = _site(url, server)
    if len(parts) == 1 and site.schema:
        parts.insert(0, site.schema)
    parts_of_full_name = 2 if is_mysql else 3
    if site.database and len(parts) < parts_of_full_name:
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
    """Read the site from an ODBC string, where a server is [protocol:]host[,port].

    A DSN stands for the host, since only the driver knows what it means.
    """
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
    schema = None
    if user:
        schema = user.rstrip("]").rpartition("[")[2].lower()  # a proxy is proxy[user]
    return replace(site, database=options.get("service_name") or site.database, schema=schema)


def _authority(site: _Site, server: _Server) -> str:
    """The `host:port` of a namespace."""
    host = (site.host or "localhost").lower()
    if host.startswith("/"):  # the folder of a socket
        host = "localhost"
    elif host.count(":") > 1:  # IPv6
        host = f"[{host}]"
    port = site.port or server.port
    has_port = re.search(r":\d+$", host)
    return f"{host}:{port}" if port and not has_port else host


def folder_of(location: str) -> Dataset:
    """Name the folder of a file."""
    namespace, path = _of_location(location)
    return Dataset(namespace, posixpath.dirname(path) or "/")


def _of_location(location: str) -> Dataset:
    """Name a path or a URL. A file in an archive, as zip://a.csv::s3://b/c.zip, is the archive."""
    match = re.fullmatch(r"(?s)(?:.*::)?([a-z][\w+]*)://([^/]*)(.*)", location)
    if not match:
        return Dataset("file", shown_path(location))
    scheme, server, path = match.groups()
    if scheme.startswith("http"):
        path = path.partition("?")[0]
    path = shown_path(path)
    user, _, host = server.rpartition("@")
    if scheme in _BUCKET_SCHEMES:
        return Dataset(f"{_BUCKET_SCHEMES[scheme]}://{host}", path.lstrip("/"))
    if scheme in ("file", "sftp", "ssh", "ftp", "ftps"):
        host = re.sub(r":\d+$", "", host)
        return Dataset(f"file://{host}" if host else "file", path)
    container = f"{user.partition(':')[0]}@" if user and scheme in _AZURE_SCHEMES else ""
    return Dataset(f"{scheme}://{container}{host}", path)


def tracked_table(tracked_by: str) -> str | None:
    """The `[schema.]table` of a source's column or expression. It reads one table at most."""
    # Without literals and the unit, which may look like names.
    text = re.sub(r"'[^']*'| in Unix \w+$", "", tracked_by)
    if re.fullmatch(r"(?!.* - )[\w$. -]+", text):  # a column, whose quotes the ledger leaves out
        return text.rpartition(".")[0] or None
    # In an expression, the first qualified name that is no function.
    column = re.search(r"(?<![\w$.])((?:[^\W\d][\w$]*\.)+)[\w$]+(?![\w$.(])", text)
    return column[1].rstrip(".") if column else None
