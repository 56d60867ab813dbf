"""From the URL that a user wrote to an engine, with a clear error where that fails."""

from __future__ import annotations

import os
import re
from typing import Any

from sqlalchemy import URL, Dialect, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, NoSuchModuleError

from etlmanage.db import odbc
from etlmanage.errors import DatabaseError, UsageError
from etlmanage.secrets import masking
from etlmanage.servers import server_named
from etlmanage.servers.base import Server

_FORMS = "sqlite:///path/to/file.db, postgresql://user@host/db or mysql://user@host/db"


def server_for(url: URL) -> Server:
    return server_named(url.get_backend_name())


def parse(spec: str | URL, what: str) -> URL:
    """The URL with its default driver, and a file's path made absolute.

    `what` names the database in an error, as in "the target".
    """
    try:
        url = make_url(spec.strip() if isinstance(spec, str) else spec)
    except (ArgumentError, ValueError):
        # Not shown: where the password lies in text that does not parse is anyone's guess.
        raise UsageError(
            f"The URL of {what} cannot be read. Write it as {_FORMS}, with special characters "
            "in the password escaped (@ as %40)."
        ) from None
    if isinstance(spec, str) and _has_bare_at(spec, url):
        raise UsageError(f"The password in the URL of {what} holds an @. Write that as %40.")
    if url.port is not None and not 0 < url.port < 65536:
        raise UsageError(f"The port in the URL of {what} is not between 1 and 65535. Correct it.")
    url = url.set(drivername=url.drivername.lower())
    server = server_for(url)
    backend, plus_sign, driver = url.drivername.partition("+")
    if server.driver and not plus_sign:
        url = url.set(drivername=server.driver)
    elif backend == "postgres":
        url = url.set(drivername=f"postgresql+{driver}")
    if server.embedded and url.database and is_file(url) and "uri" not in url.query:
        url = url.set(database=os.path.abspath(os.path.expanduser(url.database)))
    return url


def _has_bare_at(text: str, url: URL) -> bool:
    """Whether the password holds an @ that is not escaped.

    The password would end at the first @, and its rest be taken for the host, and shown.
    """
    if url.password is None:
        return False
    after_scheme = text.partition("://")[2]
    after_user = after_scheme.partition(":")[2]
    after_first_at = after_user.partition("@")[2]
    before_options = re.split(r"\?\w+=", after_first_at)[0]
    return "@" in before_options


def is_file(url: URL) -> bool:
    """Whether an embedded database is in a file, and not in memory."""
    name = url.database or ":memory:"
    return ":memory:" not in name and url.query.get("mode") != "memory"


def shown(url: URL) -> str:
    """The URL without its secrets or its driver. The secrets are masked from now on."""
    for secret in secrets(url):
        masking.remember(secret)
    if server_for(url).embedded:
        return f"{url.get_backend_name()}:///{url.database or ''}"
    secret_options = _secret_options(url)
    plain = url.difference_update_query(secret_options)
    if odbc.OPTION in secret_options:  # it is all that tells one database from another
        place = odbc.place_only(url.normalized_query[odbc.OPTION][0])
        if not masking.holds_password(place):  # as it does after a forgotten semicolon
            plain = plain.update_query_dict({odbc.OPTION: place})
    return str(plain.set(drivername=url.get_backend_name()))


def secrets(url: URL) -> list[str]:
    """The password, and the values of the options that are secrets or hold one."""
    values = [url.password, *(url.query[name] for name in _secret_options(url))]
    return [str(value) for value in values if value]


def without_secrets(url: URL) -> URL:
    return url.difference_update_query(_secret_options(url))._replace(password=None)


def _secret_options(url: URL) -> list[str]:
    return [
        name
        for name, value in url.query.items()
        if masking.names_secret(name) or masking.holds_password(str(value))
    ]


def new_engine(url: URL, what: str, *, writes: bool) -> Engine:
    server = server_for(url)
    if server.drivers and url.get_driver_name() not in server.drivers:
        raise _wrong_driver(url, what)
    try:
        engine = create_engine(url, **server.engine_options(url, writes=writes))
    except (ImportError, NoSuchModuleError) as error:
        move = _how_to_install(server, error)
        raise DatabaseError(f"There is no driver for {what}, {shown(url)}. {move}.") from None
    except (ArgumentError, TypeError, ValueError) as error:
        reason = masking.mask(str(error).splitlines()[0])
        raise UsageError(
            f"The URL of {what} is not valid ({reason}). Write it as {_FORMS}."
        ) from None

    def connect_or_explain(dialect: Dialect, _: object, arguments: Any, options: Any) -> object:
        try:
            return dialect.connect(*arguments, **options)
        except (TypeError, ValueError, OSError) as error:  # PyMySQL, given sslmode= for example
            raise UsageError(
                f"The driver does not take the options in the URL of {what}, {shown(url)} "
                f"({masking.mask(str(error))}). Correct or remove them."
            ) from None

    if url.query:
        event.listen(engine, "do_connect", connect_or_explain)
    return engine


def _how_to_install(server: Server, error: ImportError | NoSuchModuleError) -> str:
    if server.extra:
        return f"Install etlmanage with its extra: pip install '.[{server.extra}]'"
    if isinstance(error, ImportError):
        return f"Install the package that provides {error.name!r}"
    return f"Install its SQLAlchemy dialect, or write the URL as {_FORMS}"


def check_driver(engine: Engine, what: str) -> None:
    """Refuse a driver that etlmanage does not know.

    How a transaction is guarded and how an error is read depend on the driver.
    """
    server = server_for(engine.url)
    if engine.dialect.is_async or (server.drivers and engine.dialect.driver not in server.drivers):
        raise _wrong_driver(engine.url, what)


def _wrong_driver(url: URL, what: str) -> UsageError:
    drivers = ", ".join(server_for(url).drivers) or "another"
    return UsageError(
        f"etlmanage does not work through the driver {url.drivername}, which {what} was given. "
        f"Use {drivers}, without asyncio, or pass a URL that names no driver."
    )
