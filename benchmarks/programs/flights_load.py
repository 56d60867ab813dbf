"""The flights by daily windows and hand-written inserts, with etlmanage and without."""

import sys
from datetime import datetime, timedelta

import sqlalchemy as sa
from flight_tables import fill_source, flights, staging_flights
from measured import with_driver

how, source_url, warehouse_url, *control = sys.argv[1:]
source, warehouse = (sa.create_engine(with_driver(url)) for url in (source_url, warehouse_url))

START, END, DAY = datetime(2013, 1, 1), datetime(2014, 1, 2), timedelta(days=1)


def copy(reading, where, writing, id):
    found = reading.execute(flights.select().where(where)).mappings()
    rows = [dict(row, increment_id=id) for row in found]
    writing.execute(staging_flights.insert(), rows)
    return len(rows)


def fill():
    fill_source(source, flights)


def plain():
    staging_flights.create(warehouse)
    time = flights.c.time_hour
    for number in range((END - START).days):
        day = START + number * DAY
        with source.connect() as reading, warehouse.begin() as writing:
            copy(reading, (time >= day) & (time < day + DAY), writing, number)


def wrapped():
    from etlmanage import job_instance

    staging_flights.create(warehouse)
    with job_instance("flights", url=control[0], target=warehouse, tables=[staging_flights]) as job:
        for window in job.time_windows(
            "flights",
            db=source,
            column=flights.c.time_hour,
            timezone="UTC",
            start=START,
            end=END,
            size=DAY,
        ):
            with window:
                rows = copy(window.source, window.where(), window.connection, window.id)
                window.count(input=rows, output=rows)


{"fill": fill, "plain": plain, "wrapped": wrapped}[how]()
