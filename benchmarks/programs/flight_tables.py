"""The flights as they were published, and with the key and time of a table that changes."""

import sys
from pathlib import Path

import sqlalchemy as sa

NUMBERS = "year month day hour minute flight air_time distance dep_time sched_dep_time dep_delay"
NUMBERS += " arr_time sched_arr_time arr_delay"


def table(name, *more):
    return sa.Table(
        name,
        sa.MetaData(),
        sa.Column("time_hour", sa.DateTime, nullable=False),
        *(sa.Column(one, sa.String(6)) for one in ["carrier", "tailnum", "origin", "dest"]),
        *(sa.Column(one, sa.Integer) for one in NUMBERS.split()),
        *more,
    )


def changing():
    key = sa.Column("id", sa.Integer, primary_key=True, autoincrement=False)
    return key, sa.Column("updated_at", sa.DateTime, nullable=False)


def increment_id():
    return sa.Column("increment_id", sa.BigInteger, nullable=False, index=True)


flights = table("flights", sa.Index("by_time", "time_hour"))
staging_flights = table("staging_flights", increment_id())
live_flights = table("live_flights", *changing(), sa.Index("by_update", "updated_at"))
keyed_flights = table("keyed_flights", *changing(), increment_id())


def fill_source(engine, into):
    sys.path.append(str(Path(__file__).parents[2] / "examples"))
    import flights_data

    flights_data.fill(engine, into, flights_data.read_flights())
