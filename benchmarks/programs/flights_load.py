"""examples/flights.py without its progress bar, and the same load without etlmanage."""

import os
import sys
from datetime import datetime, timedelta
from pathlib import Path

from measured import with_driver

how, source_url, warehouse_url, *control = sys.argv[1:]
os.environ.update(SOURCE_URL=with_driver(source_url), WAREHOUSE_URL=with_driver(warehouse_url))
sys.path.append(str(Path(__file__).parents[2] / "examples"))

from flights_tables import flights, source, staging_flights, warehouse  # noqa: E402

START, END, DAY = datetime(2013, 1, 1), datetime(2014, 1, 2), timedelta(days=1)


def copy(reading, where, writing, id):
    found = reading.execute(flights.select().where(where)).mappings()
    rows = [dict(row, increment_id=id) for row in found]
    writing.execute(staging_flights.insert(), rows)
    return len(rows)


def fill():
    import flights_data

    flights_data.fill(source, flights, flights_data.read_flights())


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
