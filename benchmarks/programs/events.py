"""The tables and arguments of the fault benchmark's loaders that use SQLAlchemy."""

import sys
from datetime import datetime

import sqlalchemy as sa
from measured import with_driver

source, target = (sa.create_engine(with_driver(url)) for url in sys.argv[1:3])
state, mode = sys.argv[3:5]
day = [datetime.fromisoformat(bound) for bound in sys.argv[5:]]

events = sa.Table("events", sa.MetaData(), autoload_with=source)
copies = sa.Table(
    "events",
    sa.MetaData(schema="warehouse"),
    *(sa.Column(column.name, column.type) for column in events.c),
    sa.Column("increment_id", sa.BigInteger),
    *[sa.UniqueConstraint("id")] * (mode == "remedies"),
)
with target.begin() as connection:
    connection.execute(sa.schema.CreateSchema("warehouse", if_not_exists=True))
    copies.create(connection, checkfirst=True)


def copy(reading, where, writing):
    rows = reading.execute(events.select().where(where)).mappings().all()
    if rows:
        writing.execute(copies.insert(), rows)
