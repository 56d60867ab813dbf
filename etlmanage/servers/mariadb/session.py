"""The settings of a session that bear on values."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from etlmanage.servers.mariadb.types import is_mariadb
from etlmanage.values.rules import Zone
from etlmanage.values.temporal import zones

_ZONE_NAME = "IF(@@time_zone = 'SYSTEM', CONCAT('SYSTEM (', @@system_time_zone, ')'), @@time_zone)"
_SETTINGS = f"""
    SELECT @@sql_mode, @@time_zone, {_ZONE_NAME}, TIMESTAMPDIFF(SECOND, UTC_TIMESTAMP(), NOW()),
           @@character_set_results, @@character_set_client, @@collation_connection
"""
_FIXED_ZONE = re.compile(r"[+-][\d:]+|(Etc/)?UTC|SYSTEM \(UTC\)")


class Session:
    """A session's settings as they are now. A script may change them between two writes."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        (
            mode,
            self._time_zone,
            zone_name,
            offset_seconds,
            self._results_charset,
            self._client_charset,
            self._collation,
        ) = connection.exec_driver_sql(_SETTINGS).one()
        self.modes: list[str] = mode.split(",") if mode else []
        self.offset = timedelta(seconds=offset_seconds)
        self.has_fixed_offset = bool(_FIXED_ZONE.fullmatch(zone_name))

    @contextmanager
    def storing_as_given(self) -> Iterator[None]:
        """For this block, set a mode in which the server stores each value as it is given.

        Nothing is cut short, not even a time; 0 stays 0, and '' is not NULL.
        A trigger keeps the mode that it was created in.
        """
        modes = {*self.modes, "STRICT_ALL_TABLES", "NO_AUTO_VALUE_ON_ZERO"}
        modes -= {"EMPTY_STRING_IS_NULL", "TIME_TRUNCATE_FRACTIONAL"}  # the second is MySQL's
        if is_mariadb(self._connection):
            modes.add("TIME_ROUND_FRACTIONAL")
        with self._setting("sql_mode", to=",".join(sorted(modes)), back_to=",".join(self.modes)):
            yield

    @contextmanager
    def at_fixed_offset(self) -> Iterator[timedelta]:
        """For this block, set a time zone in which no hour is repeated, and yield its offset.

        That is the present offset, if the server lets it be set.
        """
        offset = self.offset if abs(self.offset) < timedelta(hours=13) else timedelta(0)
        hours, minutes = divmod(abs(offset) // timedelta(minutes=1), 60)
        sign = "-" if offset < timedelta(0) else "+"
        fixed_zone = f"{sign}{hours:02}:{minutes:02}"
        with self._setting("time_zone", to=fixed_zone, back_to=self._time_zone):
            yield offset

    @contextmanager
    def in_unicode(self) -> Iterator[None]:
        """For this block, have results sent in utf8mb4.

        In a narrower character set, the server would send "?" for what that lacks.
        """
        if self._results_charset == "utf8mb4":
            yield
            return
        driver: Any = self._connection.connection.driver_connection
        set_charset = getattr(driver, "set_character_set", None) or driver.set_charset_collation
        set_charset("utf8mb4")
        try:
            yield
        finally:
            if not self._connection.invalidated:
                set_charset(self._client_charset.replace("utf8mb3", "utf8"))
                self._set("collation_connection", self._collation)

    @contextmanager
    def _setting(self, variable: str, *, to: str, back_to: str) -> Iterator[None]:
        self._set(variable, to)
        try:
            yield
        finally:
            if not self._connection.invalidated:
                self._set(variable, back_to)

    def _set(self, variable: str, value: str) -> None:
        self._connection.exec_driver_sql(f"SET {variable} = %s", (value,))


def offset_at(instant: datetime) -> str:
    """Return SQL for the offset of the session's time zone at that instant, in seconds."""
    unix_time = int(instant.timestamp())
    return f"TIMESTAMPDIFF(SECOND, '1970-01-01', FROM_UNIXTIME({unix_time})) - {unix_time}"


def session_zone(connection: sa.Connection, owner: str) -> Zone:
    sampled = ", ".join(offset_at(instant) for instant in zones.SAMPLES)
    name, *offsets = connection.exec_driver_sql(f"SELECT {_ZONE_NAME}, {sampled}").one()
    return zones.of_session(owner, name, offsets)
