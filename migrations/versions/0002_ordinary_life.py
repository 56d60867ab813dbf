"""What ordinary life needs on record: keys, findings, alerts, and names without their secrets.

MariaDB commits each statement, so every step here may run again after a kill.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

from etlmanage.db.types import MYSQL, TABLE_OPTIONS
from etlmanage.masking import shown

revision = "0002"
down_revision = "0001"

TIME = sa.DateTime(timezone=True).with_variant(mysql.DATETIME(fsp=6), *MYSQL)
LONG = sa.Text().with_variant(mysql.MEDIUMTEXT(), *MYSQL)

SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
# A type with a default is NOT NULL.
FLAG = (sa.Boolean(), sa.false())
NUMBER = (sa.BigInteger(), sa.text("0"))
CAUSES = {
    "follows": "Follows the replay of an earlier increment, because the job upserts.",
    "encloses": "One of its steps is replayed.",
    "restored": "The target was restored to before this.",
    "replaced": "The file was replaced.",
}


def upgrade() -> None:
    _add_columns(
        "etl_job",
        **dict.fromkeys(("shown_name", "table_keys", "transient", "places", "watches"), sa.Text()),
        relabel=sa.Text(),
        told=LONG,
        **dict.fromkeys(("was_renamed", "verify", "is_from_release"), FLAG),
    )
    _add_columns("etl_instance", log=LONG)
    _add_columns(
        "etl_source",
        shown_name=sa.Text(),
        missing_folder=sa.Text(),
        nearest_folder=sa.Text(),
        asked_by=sa.BigInteger(),
        **dict.fromkeys(("address", "places", "recount", "reset", "verify"), sa.Text()),
        script_start=sa.String(40),
        recount_percent=sa.Integer(),
        recounted_at=TIME,
        was_named=sa.String(500),
        has_loaded=FLAG,
        ignores_replays=FLAG,
        wait_for=sa.Text(),
        waits_for=sa.Text(),
    )
    _add_columns(
        "etl_increment",
        shown_position=LONG,
        cause=sa.String(12),
        evidence=LONG,
        only_deletes=FLAG,
        **dict.fromkeys(("source_rows", "source_rows_now", "tried_rows"), sa.BigInteger()),
        **dict.fromkeys(("target_rows", "target_rows_now"), sa.BigInteger()),
        verified_at=TIME,
        rows_kept=NUMBER,
        lost_generation=(sa.Integer(), sa.text("0")),
        rows_lost=NUMBER,
        rows_moved=NUMBER,
        lost_at=TIME,
        stale=sa.String(12),
        stem_start=TIME,
        stem_end=TIME,
    )
    _add_index("etl_increment", "etl_increment_by_family", "family_id", "epoch")
    _add_sparse_index("etl_increment", "etl_increment_by_content", "source_id", "content_hash")
    _add_sparse_index("etl_increment", "etl_increment_by_stem", "source_id", "stem_end")
    _add_sparse_index("etl_increment", "etl_increment_own", "scope_id", "job_id", on=0)
    indexes = _names(lambda db: db.get_indexes("etl_increment"))
    if op.get_context().as_sql or "etl_increment_by_scope" in indexes:
        op.drop_index("etl_increment_by_scope", "etl_increment")
    _add_table(
        "etl_sighting",
        sa.Column("source_id", sa.BigInteger, autoincrement=False),
        sa.Column("path_hash", sa.String(40)),
        sa.Column("stamp", sa.Text, nullable=False),
        sa.Column("first_seen_at", TIME, nullable=False),
        sa.PrimaryKeyConstraint("source_id", "path_hash", name="etl_sighting_pk"),
        sa.ForeignKeyConstraint(["source_id"], ["etl_source.id"], name="etl_sighting_source_id_fk"),
    )
    _add_table(
        "etl_finding",
        sa.Column("id", SERIAL),
        sa.Column("key_hash", sa.String(40), nullable=False),
        sa.Column("kind", sa.String(20), nullable=False),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("job_id", "family_id")),
        *(sa.Column(name, sa.BigInteger) for name in ("source_id", "increment_id", "instance_id")),
        sa.Column("table_name", sa.Text),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("seen", "message", "move")),
        _column("stops", FLAG),
        sa.Column("found_at", TIME, nullable=False),
        sa.Column("accepted_at", TIME),
        sa.PrimaryKeyConstraint("id", name="etl_finding_pk"),
        sa.UniqueConstraint("key_hash", name="etl_finding_key_hash_uq"),
        sa.ForeignKeyConstraint(["job_id"], ["etl_job.id"], name="etl_finding_job_id_fk"),
    )
    _add_index("etl_finding", "etl_finding_by_family", "family_id")
    _add_table(
        "etl_alert",
        sa.Column("id", SERIAL),
        sa.Column("job_id", sa.BigInteger, nullable=False),
        sa.Column("title", sa.Text, nullable=False),
        sa.Column("body", LONG, nullable=False),
        _column("is_good", FLAG),
        sa.Column("sent_to", sa.Text),
        sa.Column("claimed_until", TIME),
        sa.Column("created_at", TIME, nullable=False),
        sa.PrimaryKeyConstraint("id", name="etl_alert_pk"),
        sa.ForeignKeyConstraint(["job_id"], ["etl_job.id"], name="etl_alert_job_id_fk"),
        sqlite_autoincrement=True,
    )
    _add_table(
        "etl_former_name",
        sa.Column("key_hash", sa.String(40)),
        sa.Column("told", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("key_hash", name="etl_former_name_pk"),
    )
    if not op.get_context().as_sql:  # a script is for an empty database
        _hide_secrets()
        _name_causes()
        _note_release()


def _names(look: Callable[[sa.Inspector], Any]) -> set[str]:
    if op.get_context().as_sql:
        return set()
    return {one["name"] for one in look(sa.inspect(op.get_bind()))}


def _add_table(name: str, *parts: Any, **options: Any) -> None:
    if name not in _names(lambda db: [{"name": one} for one in db.get_table_names()]):
        op.create_table(name, *parts, **TABLE_OPTIONS, **options)


def _add_columns(table: str, **columns: Any) -> None:
    there = _names(lambda db: db.get_columns(table))
    for name, kind in columns.items():
        if name not in there:
            op.add_column(table, _column(name, kind))


def _column(name: str, kind: Any) -> sa.Column[Any]:
    if isinstance(kind, tuple):
        return sa.Column(name, kind[0], nullable=False, server_default=kind[1])
    return sa.Column(name, kind)


def _add_index(table: str, name: str, *columns: str, **options: Any) -> None:
    if name not in _names(lambda db: db.get_indexes(table)):
        op.create_index(name, table, list(columns), **options)


def _add_sparse_index(table: str, name: str, *columns: str, on: int = -1) -> None:
    where = sa.text(f"{columns[on]} IS NOT NULL")
    _add_index(table, name, *columns, postgresql_where=where, sqlite_where=where)


def _name_causes() -> None:
    table = sa.table("etl_increment", sa.column("reason"), sa.column("cause"))
    for cause, reason in CAUSES.items():
        op.execute(table.update().where(table.c.reason == reason).values(cause=cause))


def _note_release() -> None:
    """Which jobs ran before any count was taken, and what `mark --set` has passed."""
    op.execute(
        sa.table("etl_job", sa.column("is_from_release")).update().values(is_from_release=True)
    )
    source = sa.table("etl_source", sa.column("job_id"), sa.column("has_loaded"))
    has_run = source.c.job_id.in_(sa.select(sa.table("etl_instance", sa.column("job_id"))))
    op.execute(source.update().where(has_run).values(has_loaded=True))
    table = sa.table("etl_increment", *map(sa.column, ("id", "status", "evidence")))
    request = sa.table("etl_request", sa.column("increment_id"), sa.column("action"))
    marked = sa.select(request.c.increment_id).where(request.c.action == "mark")
    passed = table.update().where(table.c.id.in_(marked), table.c.status == "skipped")
    op.execute(passed.values(evidence=json.dumps({"is_marked": True})))


def _hide_secrets() -> None:
    for name, column in (
        ("etl_job", "name"),
        ("etl_source", "name"),
        ("etl_increment", "position"),
    ):
        table = sa.table(name, *map(sa.column, ("id", column, f"shown_{column}")))
        for id, _, hidden in _with_secrets(table, column):
            op.execute(table.update().where(table.c.id == id).values({f"shown_{column}": hidden}))
    table = sa.table("etl_increment", *map(sa.column, ("id", "item_key", "item_json")))
    for id, key, hidden in _with_secrets(table, "item_key"):
        exact = sa.func.coalesce(table.c.item_json, json.dumps(key))
        op.execute(table.update().where(table.c.id == id).values(item_json=exact, item_key=hidden))


def _with_secrets(table: sa.TableClause, column: str) -> Iterator[tuple[int, str, str]]:
    """The id, the text, and the text as it may be shown. Names of jobs stay distinct."""
    text, seen = table.c[column], defaultdict[str, list[str]](list)
    query = sa.select(table.c.id, text).where(text.is_not(None)).order_by(table.c.id).limit(10_000)
    last = 0
    while rows := op.get_bind().execute(query.where(table.c.id > last)).all():
        last = rows[-1][0]
        for id, found in rows:
            if (hidden := shown(found)) == found:
                continue
            if table.name == "etl_job":
                seen[hidden] += [] if found in seen[hidden] else [found]
                number = seen[hidden].index(found) + 1
                hidden += f" ({number})" * (number > 1)
            yield id, found, hidden
