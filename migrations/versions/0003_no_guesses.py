"""What runs need to know so that they need not guess: lowest counts, plain copies and filters.

MariaDB commits each statement, so every step here may run again after a kill.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

from etlmanage.db.types import MYSQL

revision = "0003"
down_revision = "0002"

TIME = sa.DateTime(timezone=True).with_variant(mysql.DATETIME(fsp=6), *MYSQL)
LONG = sa.Text().with_variant(mysql.MEDIUMTEXT(), *MYSQL)


def upgrade() -> None:
    _add_columns("etl_job", _flag("verify_begun"))
    _add_columns(
        "etl_source",
        _flag("verify_begun"),
        sa.Column("row_filter", sa.String(40)),
        sa.Column("copies", LONG),
        sa.Column("uncompared", sa.Text),
    )
    _add_columns(
        "etl_increment",
        sa.Column("lowest_rows", sa.BigInteger),
        sa.Column("counted_at", TIME),
        sa.Column("lookback_us", sa.BigInteger),
        _flag("knows_keys"),
    )
    if not op.get_context().as_sql:  # a script is for an empty database
        _keep_lowest_counts()


def _flag(name: str) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())


def _add_columns(table: str, *columns: sa.Column[Any]) -> None:
    there = set()
    if not op.get_context().as_sql:
        there = {column["name"] for column in sa.inspect(op.get_bind()).get_columns(table)}
    for column in columns:
        if column.name not in there:
            op.add_column(table, column)


def _keep_lowest_counts() -> None:
    """The latest count is the lowest on record, unless it may be that of an empty table."""
    names = ("source_id", "source_rows", "source_rows_now", "lowest_rows")
    increment = sa.table("etl_increment", *map(sa.column, names))
    c = increment.c
    with_rows = sa.select(c.source_id).where(c.source_rows_now > 0).distinct()
    for source_id in op.get_bind().scalars(with_rows).all():
        has_shrunk = (c.source_id == source_id, c.source_rows_now < c.source_rows)
        op.execute(increment.update().where(*has_shrunk).values(lowest_rows=c.source_rows_now))
