"""Two jobs that follow flights.py: staging to core, and core to summary.

Each takes whatever the job before it has finished, and follows its replays, updates
and deletions.
"""

import sqlalchemy as sa
from flights_tables import daily_delays, departures, warehouse
from flights_tables import staging_flights as staged

from etlmanage import job_instance


def flights_that_left(upstream_id):
    day = sa.func.date(staged.c.time_hour).label("day")
    route = (staged.c.origin + "-" + staged.c.dest).label("route")
    return sa.select(day, staged.c.carrier, route, staged.c.dep_delay.label("delay")).where(
        staged.c.increment_id == upstream_id, staged.c.dep_time.is_not(None)
    )


def delays_by_carrier(upstream_id):
    group = departures.c.day, departures.c.carrier
    mean = sa.func.avg(departures.c.delay).label("mean_delay")
    return (
        sa.select(*group, sa.func.count().label("departures"), mean)
        .where(departures.c.increment_id == upstream_id)
        .group_by(*group)
    )


def follow(upstream, name, table, query):
    with job_instance(name, target=warehouse, tables=[table.name]) as job:
        for increment in job.upstream(upstream).progress(name):
            with increment:
                increment.write(table, increment.connection.execute(query(increment.key)))


follow("stage_flights", "core_departures", departures, flights_that_left)
follow("core_departures", "summarise_delays", daily_delays, delays_by_carrier)
