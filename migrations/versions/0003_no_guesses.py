"""What runs need to know so that they need not guess: lowest counts, plain copies and filters.

MariaDB commits each statement, so every step here may run again after a kill.
"""

import json
import os
from datetime import datetime, timezone
from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

from etlmanage.db.types import MYSQL, UtcTime
from etlmanage.model.encoding import digest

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
        sa.Column("lowest_with_moved", sa.BigInteger),
        sa.Column("counted_at", TIME),
        sa.Column("lookback_us", sa.BigInteger),
        _flag("knows_keys"),
    )
    if not op.get_context().as_sql:  # a script is for an empty database
        _keep_lowest_counts()
        _turn_held_replays_into_findings()
        _note_paths_of_files()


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


def _table(name: str, columns: str) -> sa.TableClause:
    return sa.table(name, *map(sa.column, columns.split()))


def _turn_held_replays_into_findings() -> None:
    """Where SQLite may have used an id again, 0.2.0 queued a replay that no run was to take.

    The last part of the window's `content_hash` is then the id of that request.
    """
    db = op.get_bind()
    increment = _table(
        "etl_increment",
        "id job_id family_id source_id offset_start content_hash status prior_status action "
        "open_since in_doubt stale",
    )
    request = _table("etl_request", "id job_id increment_id action")
    c, r = increment.c, request.c
    marked = (c.offset_start.is_not(None), c.content_hash.not_like("%.0"))
    stopped: dict[int, list[Any]] = {}
    for window in db.execute(sa.select(increment).where(*marked).order_by(c.offset_start)).all():
        about = (r.job_id == window.job_id, r.increment_id == window.id)
        last = db.execute(sa.select(r.id, r.action).where(*about).order_by(r.id.desc())).first()
        if last is None:
            continue
        is_held = last.id == int(window.content_hash.rpartition(".")[2], 16)
        was_refused = window.status in ("done", "skipped") and last.action == "replay"
        if is_held or was_refused:
            stopped.setdefault(window.source_id, []).append(window)
    for windows in stopped.values():
        _add_finding(windows[-1], start=windows[0].offset_start)
        for window in (window for window in windows if window.status == "queued"):
            as_before = {"status": window.prior_status, "action": "load", "prior_status": None}
            if not (window.in_doubt or window.stale):
                as_before["open_since"] = None
            db.execute(increment.update().where(c.id == window.id).values(as_before))


def _add_finding(window: Any, start: int) -> None:
    kind = "source_rewound"
    values = {
        "key_hash": digest(*map(str, (kind, window.job_id, window.source_id, window.id, None))),
        "kind": kind,
        "job_id": window.job_id,
        "family_id": window.family_id,
        "source_id": window.source_id,
        "increment_id": window.id,
        "seen": json.dumps({"start": start, "row": None, "uncompared": []}),
        "message": f"The last row of increment {window.id} has changed, and SQLite may have given "
        "its id to a new row.",
        "move": "Run the job. It loads nothing, and names the commands to choose from.",
        "stops": sa.true(),
        "found_at": sa.literal(datetime.now(timezone.utc), UtcTime),
    }
    finding = _table("etl_finding", " ".join(values))
    op.execute(finding.delete().where(finding.c.key_hash == values["key_hash"]))
    op.execute(finding.insert().values(values))


def _note_paths_of_files() -> None:
    """`places` had only digests, which cannot show that a file is gone from its path."""
    for name, url in (("etl_job", "target"), ("etl_source", "address")):
        table = _table(name, f"id places {url}")
        c = table.c
        is_file = c[url].like("sqlite:///%") | c[url].like("duckdb:///%")
        files = sa.select(c.id, c.places, c[url]).where(is_file, c.places.is_not(None))
        for id, places, address in op.get_bind().execute(files).all():
            addresses, description = json.loads(places)[:2]
            path = address.partition(":///")[2]
            # A run that another file has stopped may have left its own URL there.
            if digest(address)[:16] in addresses or not os.path.exists(path):
                noted = json.dumps([addresses, description, path])
                op.execute(table.update().where(c.id == id).values(places=noted))
