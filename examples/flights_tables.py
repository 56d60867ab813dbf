"""The databases and tables of the flights examples."""

import os

import sqlalchemy as sa

source = sa.create_engine(os.environ["SOURCE_URL"])
warehouse = sa.create_engine(os.environ["WAREHOUSE_URL"])


def flight_columns():
    numbers = ["year", "month", "day", "hour", "minute", "flight", "air_time", "distance"]
    numbers += ["dep_time", "sched_dep_time", "dep_delay"]
    numbers += ["arr_time", "sched_arr_time", "arr_delay"]
    return [
        sa.Column("time_hour", sa.DateTime, nullable=False),  # the scheduled hour, in UTC
        *(sa.Column(name, sa.String(6)) for name in ["carrier", "tailnum", "origin", "dest"]),
        *(sa.Column(name, sa.Integer) for name in numbers),
    ]


def increment_id():
    """Says which increment loaded a row. A replay deletes by it, hence the index."""
    return sa.Column("increment_id", sa.BigInteger, nullable=False, index=True)


def changing_columns():
    key = sa.Column("id", sa.Integer, primary_key=True, autoincrement=False)
    return [key, sa.Column("updated_at", sa.DateTime, nullable=False), *flight_columns()]


flights = sa.Table("flights", sa.MetaData(), *changing_columns(), sa.Index("by_time", "updated_at"))

metadata = sa.MetaData()
staging_flights = sa.Table("staging_flights", metadata, *changing_columns(), increment_id())
departures = sa.Table(
    "departures",
    metadata,
    sa.Column("day", sa.Date),
    sa.Column("carrier", sa.String(6)),
    sa.Column("route", sa.String(13)),
    sa.Column("delay", sa.Integer),
    increment_id(),
)
daily_delays = sa.Table(
    "daily_delays",
    metadata,
    sa.Column("day", sa.Date),
    sa.Column("carrier", sa.String(6)),
    sa.Column("departures", sa.Integer),
    sa.Column("mean_delay", sa.Float),
    increment_id(),
)
