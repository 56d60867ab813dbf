"""The flights into a Delta table, with etlmanage and without. It prints one figure."""

import sys
import time
from datetime import datetime
from itertools import pairwise

import pyarrow as pa
import sqlalchemy as sa
from deltalake import write_deltalake
from flight_tables import flights
from measured import with_driver

how, source_url, lake, control, copies = sys.argv[1:]
source = sa.create_engine(with_driver(source_url))
MONTHS = [datetime(2013 + n // 12, n % 12 + 1, 1) for n in range(14)]


def read(start, end):
    hour = flights.c.time_hour
    with source.connect() as connection:
        found = connection.execute(flights.select().where(hour >= start, hour < end))
        return pa.table(dict(zip(found.keys(), zip(*found.all(), strict=True), strict=True)))


def instance():
    from etlmanage import job_instance

    return job_instance("flights", url=control, target=f"delta+file://{lake}", tables=["flights"])


def windows(job, **options):
    bounds = {"start": MONTHS[0], "end": MONTHS[-1], "size": "1mo", "timezone": "UTC"}
    return job.time_windows("flights", **bounds, **options)


def bare():
    for month in pairwise(MONTHS):
        write_deltalake(f"{lake}/flights", read(*month), mode="append")
    return 0


def wrapped():
    with instance() as job:
        for window, month in zip(windows(job), pairwise(MONTHS), strict=True):
            with window:
                window.write("flights", read(*month))
    return 0


def tracked():
    with instance() as job:
        for window in windows(job, db=source, column=flights.c.time_hour):
            with window:
                window.write("flights", window.read())
    return 0


def bare_arrow():
    months = [read(*month) for month in pairwise(MONTHS)]
    began = time.perf_counter()
    for rows in months:
        write_deltalake(f"{lake}/flights", rows, mode="append")
    return time.perf_counter() - began


def wrapped_arrow():
    months = [read(*month) for month in pairwise(MONTHS)]
    with instance() as job:
        began = time.perf_counter()
        for window, rows in zip(windows(job), months, strict=True):
            with window:
                window.write("flights", rows)
        return time.perf_counter() - began


def one_commit():
    months = [read(*month) for month in pairwise(MONTHS)]
    with instance() as job:
        job.write("flights", (rows for _ in range(int(copies)) for rows in months))
    with open("/proc/self/status") as status:
        return next(line.split()[1] for line in status if line.startswith("VmHWM"))


print(globals()[how]())
