"""Keep a copy of the flights, a day at a time. Kill it whenever you like, and run it again.

`make demo` fills the source and runs this. By hand, set SOURCE_URL and WAREHOUSE_URL.
"""

import sys

import sqlalchemy as sa
from flights_tables import flights, metadata, source, warehouse

from etlmanage import job_instance

metadata.create_all(warehouse)

with job_instance("stage_flights", target=warehouse, keys={"staging_flights": "id"}) as job:
    days = job.time_windows(
        "flights",
        db=source,
        column=flights.c.updated_at,
        timezone="UTC",
        start="2013-01-01",
        end=sys.argv[1] if sys.argv[1:] else "2014-01-02",  # leave this out for a live source
        size="1d",
    )
    for window in days.progress("stage_flights"):
        with window:  # the rows and the record of them commit together, or not at all
            window.write("staging_flights", window.read())
    with source.connect() as connection:
        job.delete_missing("staging_flights", connection.execute(sa.select(flights.c.id)))
