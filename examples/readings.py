"""A chunked job with a parameter, and one partition for each file that it finds at run time.

    export WAREHOUSE_URL=sqlite:///warehouse.db
    python examples/readings.py examples/data/readings 2024-03

readings_server.py starts the same job over HTTP.
"""

import os
import sys
from functools import partial
from pathlib import Path

import sqlalchemy as sa

from etlmanage import job_instance

warehouse = sa.create_engine(os.environ["WAREHOUSE_URL"])
readings = sa.Table(
    "readings",
    sa.MetaData(),
    sa.Column("month", sa.String(7)),
    sa.Column("meter", sa.String(40)),
    sa.Column("kwh", sa.Double),
    sa.Column("increment_id", sa.BigInteger, index=True),
)
readings.create(warehouse, checkfirst=True)


def forget_month(month, step):
    step.connection.execute(readings.delete().where(readings.c.month == month))


def read(path, step):
    with path.open(encoding="utf-8-sig") as lines:
        yield from lines


def parse(line):
    if line.startswith("#") or line.isspace():
        return None  # filtered out
    meter, kwh = line.split()
    return {"meter": meter, "kwh": float(kwh)}  # a ValueError skips the line, and is recorded


def write(month, step, items):
    rows = [dict(item, month=month, increment_id=step.increment_id) for item in items]
    step.connection.execute(readings.insert(), rows)


def load_region(folder, step, region):
    step.chunked(
        "lines",
        read=partial(read, folder / f"{region}.log"),
        process=parse,
        write=partial(write, folder.name),
        size=500,
        skip=ValueError,
        skip_limit=10,
    )


def load_month(root, month, on_start=print):
    """Load the folder `root/month`. `on_start` gets the instance's id before the work begins."""
    params = {"month": month}
    with job_instance("readings", params=params, target=warehouse, tables=["readings"]) as job:
        on_start(job.id)
        folder = Path(root, month)
        regions = sorted(path.stem for path in folder.glob("*.log"))
        if not regions:
            raise FileNotFoundError(f"There is no .log file in {folder}")
        job.step("forget", partial(forget_month, folder.name))
        job.partitions("regions", partial(load_region, folder), regions, workers=4)


if __name__ == "__main__":
    load_month(*sys.argv[1:])
