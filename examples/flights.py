"""Load flights into a warehouse, a day at a time. Kill it whenever you like, and run it again.

`make demo` fills the source and runs this. By hand, set SOURCE_URL and WAREHOUSE_URL.
"""

from flights_tables import flights, metadata, source, staging_flights, warehouse

from etlmanage import job_instance

metadata.create_all(warehouse)

with job_instance("stage_flights", target=warehouse, tables=["staging_flights"]) as job:
    days = job.time_windows(
        "flights",
        db=source,
        column=flights.c.time_hour,
        timezone="UTC",
        start="2013-01-01",
        end="2014-01-02",  # leave this out for a source that keeps growing
        size="1d",
    )
    for window in days.progress("stage_flights"):
        with window:  # the rows and the record of them commit together, or not at all
            found = window.source.execute(flights.select().where(window.where())).mappings()
            rows = [dict(row, increment_id=window.id) for row in found]
            if rows:
                window.connection.execute(staging_flights.insert(), rows)
            window.count(input=len(rows), output=len(rows))
