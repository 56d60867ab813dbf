"""The settings of a session that bear on values."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from etlmanage.servers.mariadb.types import is_mariadb
from etlmanage.values.rules import Zone
from etlmanage.values.temporal import zones

OFFSET_AT = "TIMESTAMPDIFF(SECOND, '1970-01-01', FROM_UNIXTIME({0})) - {0}"
_ZONE = "IF(@@time_zone = 'SYSTEM', CONCAT('SYSTEM (', @@system_time_zone, ')'), @@time_zone)"
_SETTINGS = f"""
    SELECT @@sql_mode, @@time_zone, {_ZONE}, TIMESTAMPDIFF(SECOND, UTC_TIMESTAMP(), NOW()),
           @@character_set_results, @@character_set_client, @@collation_connection
"""
_FIXED_ZONE = re.compile(r"[+-][\d:]+|(Etc/)?UTC|SYSTEM \(UTC\)")


class Session:
    """As it is now. A script may change it between two writes."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        mode, self._zone, name, seconds, *charsets = connection.exec_driver_sql(_SETTINGS).one()
        self._of_results, self._of_client, self._collation = charsets
        self.modes: list[str] = mode.split(",") if mode else []
        self.offset = timedelta(seconds=seconds)
        self.has_fixed_offset = bool(_FIXED_ZONE.fullmatch(name))

    @contextmanager
    def storing_as_given(self) -> Iterator[None]:
        """Meanwhile nothing is cut short, not even a time; 0 stays 0, and '' is not NULL.

        A trigger keeps the mode that it was created in.
        """
        modes = {*self.modes, "STRICT_ALL_TABLES", "NO_AUTO_VALUE_ON_ZERO"}
        modes -= {"EMPTY_STRING_IS_NULL", "TIME_TRUNCATE_FRACTIONAL"}  # the second is MySQL's
        if is_mariadb(self._connection):
            modes.add("TIME_ROUND_FRACTIONAL")
        with self._with("sql_mode", ",".join(sorted(modes)), ",".join(self.modes)):
            yield

    @contextmanager
    def at_fixed_offset(self) -> Iterator[timedelta]:
        """Meanwhile no hour is repeated. The offset is the present one, if that can be set."""
        offset = self.offset if abs(self.offset) < timedelta(hours=13) else timedelta(0)
        hours, minutes = divmod(abs(offset) // timedelta(minutes=1), 60)
        sign = "-" if offset < timedelta(0) else "+"
        with self._with("time_zone", f"{sign}{hours:02}:{minutes:02}", self._zone):
            yield offset

    @contextmanager
    def in_unicode(self) -> Iterator[None]:
        """In a narrower character set, the server would send "?" for what that lacks."""
        if self._of_results == "utf8mb4":
            yield
            return
        driver: Any = self._connection.connection.driver_connection
        change = getattr(driver, "set_character_set", None) or driver.set_charset_collation
        change("utf8mb4")
        try:
            yield
        finally:
            if not self._connection.invalidated:
                change(self._of_client.replace("utf8mb3", "utf8"))
                self._set("collation_connection", self._collation)

    @contextmanager
    def _with(self, variable: str, value: str, before: str) -> Iterator[None]:
        self._set(variable, value)
        try:
            yield
        finally:
            if not self._connection.invalidated:
                self._set(variable, before)

    def _set(self, variable: str, value: str) -> None:
        self._connection.exec_driver_sql(f"SET {variable} = %s", (value,))


def session_zone(connection: sa.Connection, owner: str) -> Zone:
    offsets = ", ".join(OFFSET_AT.format(int(instant.timestamp())) for instant in zones.SAMPLES)
    name, *seconds = connection.exec_driver_sql(f"SELECT {_ZONE}, {offsets}").one()
    return zones.of_session(owner, name, seconds)
