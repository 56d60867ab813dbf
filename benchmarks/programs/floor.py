"""The least that a record of a run can cost: one committed INSERT and one committed UPDATE."""

import sys

import sqlalchemy as sa
from measured import serve, with_driver

engine = sa.create_engine(with_driver(sys.argv[1]))
runs = sa.Table(
    "runs",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("job", sa.String(100)),
    sa.Column("status", sa.String(12)),
    sa.Column("started_at", sa.DateTime),
    sa.Column("ended_at", sa.DateTime),
)


def run(times):
    for _ in range(times):
        with engine.begin() as connection:
            start = runs.insert().values(job="empty", status="running", started_at=sa.func.now())
            [id] = connection.execute(start).inserted_primary_key
        with engine.begin() as connection:
            end = runs.update().values(status="succeeded", ended_at=sa.func.now())
            connection.execute(end.where(runs.c.id == id))


if sys.argv[-1] == "create":
    runs.create(engine)
else:
    serve(run)
