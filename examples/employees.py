"""Copy employees in six partitions side by side, then run a chain of steps.

Each step runs only if the one before succeeded. After a failure, a run on the same day picks up
at what is unfinished. WAREHOUSE_URL needs a table `employees (last_name, department)`.
"""

import os
from datetime import date

import sqlalchemy as sa

from etlmanage import job_instance

warehouse = sa.create_engine(os.environ["WAREHOUSE_URL"])
employees = sa.table("employees", sa.column("last_name"), sa.column("department"))
metadata = sa.MetaData()
directory = sa.Table(
    "directory",
    metadata,
    sa.Column("last_name", sa.String(100)),
    sa.Column("department", sa.String(100)),
    sa.Column("increment_id", sa.BigInteger, index=True),
)
headcounts = sa.Table(
    "headcounts", metadata, sa.Column("department", sa.String(100)), sa.Column("people", sa.Integer)
)
metadata.create_all(warehouse)


def empty_directory(step):
    step.connection.execute(directory.delete())


def copy_letter(step, letter):
    query = employees.select().where(employees.c.last_name.istartswith(letter))
    found = step.connection.execute(query).mappings()
    rows = [dict(row, increment_id=step.increment_id) for row in found]
    if rows:
        step.connection.execute(directory.insert(), rows)
    step.count(input=len(rows), output=len(rows))
    return len(rows)


def check_departments(step):
    """A fault found here is put right in `directory`: the copy is finished, and will not rerun."""
    query = sa.select(directory.c.last_name).where(directory.c.department.is_(None))
    if names := step.connection.scalars(query).all():
        raise ValueError(f"No department in the table directory for: {', '.join(names)}")


def publish_headcounts(step):
    counts = sa.select(directory.c.department, sa.func.count()).group_by(directory.c.department)
    step.connection.execute(headcounts.delete())
    step.connection.execute(headcounts.insert().from_select(headcounts.columns, counts))


today = date.today().isoformat()
with job_instance(
    "employees", params={"day": today}, target=warehouse, tables=["directory"]
) as job:
    job.step("empty", empty_directory)
    copied = job.partitions("copy", copy_letter, "ABCDEF", workers=6)
    job.step("check", check_departments)
    job.step("publish", publish_headcounts)

print(f"Copied {sum(copied.values())} employees.")
