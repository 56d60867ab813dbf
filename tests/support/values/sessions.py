"""The drivers and session settings under which values are sent."""

import itertools
from dataclasses import dataclass

import sqlalchemy as sa

from tests.support.databases import engine

SOURCES = ["postgresql", "mariadb", "sqlite", "duckdb"]
TARGETS = [*SOURCES, "delta", "firebird"]
WAYS = ["copy", "python"]
DRIVERS = {
    "postgresql": ["psycopg", "psycopg2"],
    "mariadb": ["pymysql", "mysqldb", "mysqlconnector"],
}
SETTINGS = {
    "postgresql": {
        "default": "",
        "sql": "DateStyle=SQL,DMY IntervalStyle=sql_standard extra_float_digits=-15",
        "german": "DateStyle=German IntervalStyle=iso_8601 extra_float_digits=0"
        " bytea_output=escape",
    },
    "mariadb": {
        "default": "DEFAULT",
        "lax": "''",
        "odd": "'ANSI,TRADITIONAL,NO_BACKSLASH_ESCAPES,EMPTY_STRING_IS_NULL,"
        "PAD_CHAR_TO_FULL_LENGTH,TIME_ROUND_FRACTIONAL'",
    },
    "duckdb": {"default": "", "zoned": ""},
}
"""Any but the default comes with a zone of its side."""


@dataclass(frozen=True, kw_only=True)
class Zone:
    name: str
    offset: str
    """In January 2025. MariaDB is given this, since it knows no names until they are loaded."""


UTC = Zone(name="UTC", offset="+00:00")
BERLIN = Zone(name="Europe/Berlin", offset="+01:00")
HOSTILE_ZONES = {
    "source": Zone(name="America/St_Johns", offset="-03:30"),
    "target": Zone(name="Asia/Kathmandu", offset="+05:45"),
}


@dataclass(frozen=True, kw_only=True)
class Session:
    side: str
    server: str
    driver: str | None
    settings: str | None

    def __str__(self):
        return "+".join(filter(None, [self.server, self.driver, self.settings]))

    @property
    def zone(self):
        """None where sessions have no zone."""
        if self.settings is None:
            return None
        return UTC if self.settings == "default" else HOSTILE_ZONES[self.side]

    def database(self, plain):
        """What to give etlmanage for the database at that URL."""
        if self.settings is None:
            return plain
        if self.server == "duckdb":  # which takes no zone in a URL
            made, statement = engine(plain), f"SET SESSION TimeZone = '{self.zone.name}'"
            sa.event.listen(made, "connect", lambda connection, _: connection.execute(statement))
            return made
        url, settings = sa.make_url(plain), SETTINGS[self.server][self.settings]
        if self.server == "postgresql":
            options = [f"TimeZone={self.zone.name}", *settings.split()]
            query = {"options": " ".join(f"-c {option}" for option in options)}
        else:
            query = {"init_command": f"SET time_zone = '{self.zone.offset}', sql_mode = {settings}"}
        url = url.set(drivername=f"{url.drivername}+{self.driver}")
        return url.update_query_dict(query).render_as_string(hide_password=False)


@dataclass(frozen=True, kw_only=True)
class Trip:
    source: Session
    target: Session
    way: str
    """A plain "copy", or rows that pass through "python"."""
    is_keyed: bool = False
    """Whether the values update rows that are there, by way of a temporary table."""

    def __str__(self):
        return f"{self.source}-to-{self.target}-{self.way}" + ("-keyed" if self.is_keyed else "")

    @property
    def may_bypass_python(self):
        return self.way == "copy" and self.source.driver == self.target.driver == "psycopg"


def sessions(side, server):
    choices = itertools.product(DRIVERS.get(server, [None]), SETTINGS.get(server, [None]))
    return [
        Session(side=side, server=server, driver=driver, settings=settings)
        for driver, settings in choices
    ]


def all_trips():
    return [
        Trip(source=source, target=target, way=way)
        for servers in itertools.product(SOURCES, TARGETS)
        for source in sessions("source", servers[0])
        for target in sessions("target", servers[1])
        for way in WAYS
    ]


def covering_trips():
    """Each pair by each way, with drivers and settings taking turns on both sides."""
    pairs = itertools.product(enumerate(SOURCES), enumerate(TARGETS), enumerate(WAYS))
    return [
        Trip(
            source=_in_turn("source", source, column, shift),
            target=_in_turn("target", target, row, shift),
            way=way,
            is_keyed=target != "delta" and row == (column + shift + 1) % len(SOURCES),
        )
        for (row, source), (column, target), (shift, way) in pairs
    ]


def _in_turn(side, server, turn, shift):
    """With these steps, PostgreSQL's own pair has psycopg and hostile settings for the copy."""
    drivers, settings = DRIVERS.get(server, [None]), list(SETTINGS.get(server, [None]))
    step = 1 if side == "source" else 2
    return Session(
        side=side,
        server=server,
        driver=drivers[(turn + shift) % len(drivers)],
        settings=settings[(turn + step + 2 * shift) % len(settings)],
    )
