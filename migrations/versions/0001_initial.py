"""The control database's first schema."""

from typing import Any
from uuid import uuid4

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

from etlmanage.db.types import MYSQL, TABLE_OPTIONS, now

revision = "0001"
down_revision = None

SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TIME = sa.DateTime(timezone=True).with_variant(mysql.DATETIME(fsp=6), *MYSQL)
WALL_TIME = sa.DateTime().with_variant(mysql.DATETIME(fsp=6), *MYSQL)
LONG = sa.Text().with_variant(mysql.MEDIUMTEXT(), *MYSQL)
ZERO = sa.text("0")


def upgrade() -> None:
    _create_tables()
    control = sa.table(
        "etl_control", sa.column("id", sa.Integer), sa.column("guid"), sa.column("created_at")
    )
    op.execute(control.delete())
    op.execute(control.insert().values(id=1, guid=_random_guid(), created_at=now()))


def _random_guid() -> Any:
    """Drawn by the server where a DBA applies the script, or every copy would be one database."""
    if not op.get_context().as_sql:
        return str(uuid4())
    spelled = {"sqlite": "lower(hex(randomblob(16)))", "postgresql": "gen_random_uuid()::text"}
    return sa.literal_column(spelled.get(op.get_context().dialect.name, "UUID()"))


def _only(column: str) -> dict[str, Any]:
    return dict.fromkeys(("postgresql_where", "sqlite_where"), sa.text(f"{column} IS NOT NULL"))


def _table(name: str, *parts: Any, **options: Any) -> None:
    """MariaDB commits each statement, so a killed migration may have made some of this."""
    context = op.get_context()
    indexes = [part for part in parts if isinstance(part, sa.Index)]
    if context.dialect.name not in MYSQL:  # these stand in for the partial indexes that it lacks
        indexes = [index for index in indexes if not str(index.name).endswith("_all_open")]
    table = sa.Table(name, _METADATA, *parts, **TABLE_OPTIONS, **options)
    there = None if context.as_sql else sa.inspect(op.get_bind())
    made = there.get_indexes(name) if there and there.has_table(name) else None
    if made is None:
        op.execute(sa.schema.CreateTable(table))
    for index in indexes:
        if index.name not in {one["name"] for one in made or ()}:
            op.execute(sa.schema.CreateIndex(index))


_METADATA = sa.MetaData()


def _create_tables() -> None:
    _table(
        "etl_control",
        sa.Column("id", sa.Integer, nullable=False, autoincrement=False),
        sa.Column("guid", sa.String(36), nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.PrimaryKeyConstraint("id", name="etl_control_pk"),
        sa.CheckConstraint("id = 1", name="etl_control_one_row_ck"),
    )
    _table(
        "etl_id",
        sa.Column("id", SERIAL, nullable=False),
        sa.PrimaryKeyConstraint("id", name="etl_id_pk"),
        sqlite_autoincrement=True,
    )
    _table(
        "etl_job",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("key_hash", sa.String(40), nullable=False),
        sa.Column("name", sa.String(500), nullable=False),
        sa.Column("work_item", sa.Text),
        sa.Column("owner_id", sa.BigInteger),
        sa.Column("clearing", sa.String(12), nullable=False),
        sa.Column("upserts", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("tables", sa.Text),
        sa.Column("target", sa.Text),
        sa.Column("expect_seconds", sa.BigInteger),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("retired_at", TIME),
        sa.PrimaryKeyConstraint("id", name="etl_job_pk"),
        sa.CheckConstraint(
            "clearing IN ('none', 'tables', 'cleanup', 'upserts')", name="etl_job_clearing_ck"
        ),
        sa.UniqueConstraint("key_hash", name="etl_job_key_hash_uq"),
        sa.ForeignKeyConstraint(["owner_id"], ["etl_job.id"], name="etl_job_owner_id_fk"),
        sa.Index("etl_job_by_name", "name"),
        sa.Index("etl_job_by_owner", "owner_id"),
        sqlite_autoincrement=True,
    )
    _table(
        "etl_partition",
        sa.Column("scope_id", sa.BigInteger, nullable=False, autoincrement=False),
        sa.Column("name", sa.String(500), nullable=False),
        sa.Column("place", sa.Integer, nullable=False, autoincrement=False),
        sa.Column("item_json", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("scope_id", "name", "place", name="etl_partition_pk"),
    )
    _table(
        "etl_talend_zone",
        sa.Column("valid_from", TIME, nullable=False),
        sa.Column("offset_seconds", sa.Integer, nullable=False),
        sa.PrimaryKeyConstraint("valid_from", name="etl_talend_zone_pk"),
    )
    _table(
        "etl_instance",
        sa.Column("id", SERIAL, nullable=False, autoincrement=False),
        sa.Column("guid", sa.String(100), nullable=False),
        sa.Column("job_id", sa.BigInteger, nullable=False),
        sa.Column("version", sa.String(255)),
        sa.Column("status", sa.String(12), nullable=False),
        sa.Column("return_code", sa.BigInteger),
        sa.Column("message", sa.Text),
        sa.Column("traceback", LONG),
        sa.Column("params", LONG),
        sa.Column("params_hash", sa.String(40)),
        sa.Column("tokens_hash", sa.String(40)),
        sa.Column("external_id", sa.Text),
        sa.Column("command", sa.Text),
        sa.Column("host", sa.String(255)),
        sa.Column("pid", sa.BigInteger),
        sa.Column("os_user", sa.String(255)),
        sa.Column("machine", sa.String(100)),
        sa.Column("process_start", sa.BigInteger),
        sa.Column("parent_id", sa.BigInteger),
        sa.Column("parent_guid", sa.String(100)),
        sa.Column("root_id", sa.BigInteger, nullable=False),
        sa.Column("root_guid", sa.String(100), nullable=False),
        sa.Column("origin_id", sa.BigInteger, nullable=False),
        sa.Column("scope_id", sa.BigInteger),
        sa.Column("atomic_target", sa.Text),
        sa.Column("started_at", TIME, nullable=False),
        sa.Column("ended_at", TIME),
        sa.Column("lease_expires_at", TIME),
        sa.Column("stop_requested_at", TIME),
        sa.Column("open_since", TIME),
        sa.Column("resume_approved", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("resumed_by", sa.BigInteger),
        sa.Column("peak_memory_bytes", sa.BigInteger),
        sa.Column("count_input", sa.BigInteger, nullable=False, server_default=ZERO),
        sa.Column("count_output", sa.BigInteger, nullable=False, server_default=ZERO),
        sa.Column("count_updated", sa.BigInteger, nullable=False, server_default=ZERO),
        sa.Column("count_rejected", sa.BigInteger, nullable=False, server_default=ZERO),
        sa.Column("count_deleted", sa.BigInteger, nullable=False, server_default=ZERO),
        sa.PrimaryKeyConstraint("id", name="etl_instance_pk"),
        sa.CheckConstraint(
            "(status = 'running') = (ended_at IS NULL)", name="etl_instance_ended_ck"
        ),
        sa.ForeignKeyConstraint(["job_id"], ["etl_job.id"], name="etl_instance_job_id_fk"),
        sa.CheckConstraint(
            "status IN ('running', 'succeeded', 'failed', 'stopped', 'dead', 'rolled_back')",
            name="etl_instance_status_ck",
        ),
        sa.Index("etl_instance_all_open", "open_since"),
        sa.Index("etl_instance_by_job", "job_id", "id"),
        sa.Index("etl_instance_by_parent", "parent_id", **_only("parent_id")),
        sa.Index("etl_instance_by_status", "job_id", "status", "id"),
        sa.Index("etl_instance_open", "job_id", "open_since", **_only("open_since")),
    )
    _table(
        "etl_purged_day",
        sa.Column("job_id", sa.BigInteger, nullable=False),
        sa.Column("day", sa.Date, nullable=False),
        sa.Column("runs", sa.BigInteger, nullable=False, server_default=ZERO),
        sa.Column("failures", sa.BigInteger, nullable=False, server_default=ZERO),
        sa.Column("total_seconds", sa.Double, nullable=False),
        sa.Column("max_seconds", sa.Double, nullable=False),
        sa.Column("count_input", sa.BigInteger, nullable=False, server_default=ZERO),
        sa.Column("count_output", sa.BigInteger, nullable=False, server_default=ZERO),
        sa.Column("count_updated", sa.BigInteger, nullable=False, server_default=ZERO),
        sa.Column("count_rejected", sa.BigInteger, nullable=False, server_default=ZERO),
        sa.Column("count_deleted", sa.BigInteger, nullable=False, server_default=ZERO),
        sa.PrimaryKeyConstraint("job_id", "day", name="etl_purged_day_pk"),
        sa.ForeignKeyConstraint(["job_id"], ["etl_job.id"], name="etl_purged_day_job_id_fk"),
    )
    _table(
        "etl_request",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("job_id", sa.BigInteger, nullable=False),
        sa.Column("action", sa.String(20), nullable=False),
        sa.Column("increment_id", sa.BigInteger),
        sa.Column("instance_id", sa.BigInteger),
        sa.Column("reason", sa.Text),
        sa.Column("requested_by", sa.String(512), nullable=False),
        sa.Column("requested_at", TIME, nullable=False),
        sa.PrimaryKeyConstraint("id", name="etl_request_pk"),
        sa.ForeignKeyConstraint(["job_id"], ["etl_job.id"], name="etl_request_job_id_fk"),
        sa.Index("etl_request_by_job", "job_id", "increment_id"),
    )
    _table(
        "etl_source",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("job_id", sa.BigInteger, nullable=False),
        sa.Column("name", sa.String(500), nullable=False),
        sa.Column("kind", sa.String(12), nullable=False),
        sa.Column("tracked_by", sa.Text),
        sa.Column("upstream_job", sa.String(500)),
        sa.Column("upstream_work_item", sa.Text),
        sa.Column("upstream_source", sa.String(500)),
        sa.Column("timezone", sa.String(64)),
        sa.Column("size", sa.String(40)),
        sa.Column("time_start", TIME),
        sa.Column("time_frontier", TIME),
        sa.Column("time_end", TIME),
        sa.Column("offset_start", sa.BigInteger),
        sa.Column("offset_frontier", sa.BigInteger),
        sa.Column("offset_end", sa.BigInteger),
        sa.Column("candidate_end", sa.String(40)),
        sa.Column("candidate_waits_for", LONG),
        sa.Column("held_by", sa.Text),
        sa.Column("held_since", TIME),
        sa.Column("scan_from", sa.BigInteger, nullable=False, server_default=ZERO),
        sa.Column("created_at", TIME, nullable=False),
        sa.PrimaryKeyConstraint("id", name="etl_source_pk"),
        sa.ForeignKeyConstraint(["job_id"], ["etl_job.id"], name="etl_source_job_id_fk"),
        sa.UniqueConstraint("job_id", "name", name="etl_source_job_id_name_uq"),
        sa.CheckConstraint(
            "kind IN ('time', 'offset', 'files', 'items', 'upstream', 'unmarked', 'cursor')",
            name="etl_source_kind_ck",
        ),
        sqlite_autoincrement=True,
    )
    _table(
        "etl_counter",
        sa.Column("instance_id", sa.BigInteger, nullable=False, autoincrement=False),
        sa.Column("name", sa.String(128), nullable=False),
        sa.Column("kind", sa.String(20), nullable=False, server_default=""),
        sa.Column("value", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("instance_id", "name", "kind", name="etl_counter_pk"),
        sa.ForeignKeyConstraint(
            ["instance_id"],
            ["etl_instance.id"],
            name="etl_counter_instance_id_fk",
            ondelete="CASCADE",
        ),
    )
    _table(
        "etl_increment",
        sa.Column("id", SERIAL, nullable=False, autoincrement=False),
        sa.Column("job_id", sa.BigInteger, nullable=False),
        sa.Column("family_id", sa.BigInteger, nullable=False),
        sa.Column("source_id", sa.BigInteger),
        sa.Column("status", sa.String(12), nullable=False),
        sa.Column("action", sa.String(12), nullable=False),
        sa.Column("range_start", sa.String(40)),
        sa.Column("range_end", sa.String(40)),
        sa.Column("item_key", sa.Text),
        sa.Column("item_json", sa.Text),
        sa.Column("key_hash", sa.String(40)),
        sa.Column("key_version", sa.Integer, nullable=False, server_default=ZERO),
        sa.Column("file_path", sa.Text),
        sa.Column("path_hash", sa.String(40)),
        sa.Column("file_size", sa.BigInteger),
        sa.Column("file_stamp", sa.Text),
        sa.Column("content_hash", sa.String(64)),
        sa.Column("upstream_id", sa.BigInteger),
        sa.Column("upstream_generation", sa.Integer),
        sa.Column("scope_id", sa.BigInteger),
        sa.Column("params_hash", sa.String(40)),
        sa.Column("time_start", TIME),
        sa.Column("time_end", TIME),
        sa.Column("offset_start", sa.BigInteger),
        sa.Column("offset_end", sa.BigInteger),
        sa.Column("upstream_seen", sa.Integer),
        sa.Column("position", LONG),
        sa.Column("chunk_items", sa.BigInteger, nullable=False, server_default=ZERO),
        sa.Column("chunk_digest", sa.String(64)),
        sa.Column("chunk_prelude", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("result", LONG),
        sa.Column("count_input", sa.BigInteger, nullable=False, server_default=ZERO),
        sa.Column("count_output", sa.BigInteger, nullable=False, server_default=ZERO),
        sa.Column("count_updated", sa.BigInteger, nullable=False, server_default=ZERO),
        sa.Column("count_rejected", sa.BigInteger, nullable=False, server_default=ZERO),
        sa.Column("count_deleted", sa.BigInteger, nullable=False, server_default=ZERO),
        sa.Column("counters", LONG),
        sa.Column("generation", sa.Integer, nullable=False, server_default=ZERO),
        sa.Column("shrink_generation", sa.Integer, nullable=False, server_default=ZERO),
        sa.Column("retracted", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("instance_id", sa.BigInteger),
        sa.Column("attempts", sa.Integer, nullable=False, server_default=ZERO),
        sa.Column("epoch", sa.BigInteger, nullable=False),
        sa.Column("started_at", TIME),
        sa.Column("ended_at", TIME),
        sa.Column("message", sa.Text),
        sa.Column("in_doubt", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("contested", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("prior_status", sa.String(12)),
        sa.Column("queued_epoch", sa.BigInteger, nullable=False, server_default=ZERO),
        sa.Column("allow_shrink", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("keep_rows", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("reason", sa.Text),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("open_since", TIME),
        sa.Column("receipted_at", TIME),
        sa.PrimaryKeyConstraint("id", name="etl_increment_pk"),
        sa.CheckConstraint(
            "action IN ('load', 'replay', 'retract')", name="etl_increment_action_ck"
        ),
        sa.ForeignKeyConstraint(["job_id"], ["etl_job.id"], name="etl_increment_job_id_fk"),
        sa.CheckConstraint(
            "prior_status IN ('running', 'done', 'failed', 'queued', 'skipped')",
            name="etl_increment_prior_status_ck",
        ),
        sa.CheckConstraint(
            "time_start <= time_end AND offset_start <= offset_end", name="etl_increment_range_ck"
        ),
        sa.ForeignKeyConstraint(
            ["source_id"], ["etl_source.id"], name="etl_increment_source_id_fk"
        ),
        sa.CheckConstraint(
            "status IN ('running', 'done', 'failed', 'queued', 'skipped')",
            name="etl_increment_status_ck",
        ),
        sa.Index("etl_increment_all_open", "open_since"),
        sa.Index("etl_increment_by_epoch", "job_id", "epoch"),
        sa.Index("etl_increment_by_instance", "instance_id"),
        sa.Index("etl_increment_by_offset", "source_id", "offset_start", **_only("offset_start")),
        sa.Index("etl_increment_by_path", "source_id", "path_hash", **_only("path_hash")),
        sa.Index("etl_increment_by_scope", "scope_id", **_only("scope_id")),
        sa.Index("etl_increment_by_time", "source_id", "time_start", **_only("time_start")),
        sa.Index("etl_increment_by_upstream", "upstream_id", **_only("upstream_id")),
        sa.Index(
            "etl_increment_key",
            "source_id",
            "key_hash",
            "key_version",
            unique=True,
            **_only("key_hash"),
        ),
        sa.Index("etl_increment_open", "family_id", "open_since", **_only("open_since")),
        sa.Index("etl_increment_receipted", "family_id", "receipted_at", **_only("receipted_at")),
    )
    _table(
        "etl_skipped_item",
        sa.Column("increment_id", sa.BigInteger, nullable=False, autoincrement=False),
        sa.Column("place", sa.BigInteger, nullable=False, autoincrement=False),
        sa.Column("instance_id", sa.BigInteger, nullable=False),
        sa.Column("item", sa.Text, nullable=False),
        sa.Column("error", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("increment_id", "place", name="etl_skipped_item_pk"),
        sa.ForeignKeyConstraint(
            ["instance_id"],
            ["etl_instance.id"],
            name="etl_skipped_item_instance_id_fk",
            ondelete="CASCADE",
        ),
        sa.Index("etl_skipped_item_by_instance", "instance_id"),
    )
    _table(
        "etl_talend_instance",
        sa.Column("instance_id", sa.BigInteger, nullable=False, autoincrement=False),
        sa.Column("process_instance_id", sa.BigInteger),
        sa.Column("process_instance_name", sa.Text),
        sa.Column("job_project", sa.Text),
        sa.Column("job_info", sa.Text),
        sa.Column("job_display_name", sa.Text),
        sa.Column("root_job_guid", sa.Text),
        sa.Column("work_item", sa.Text),
        sa.Column("time_range_start", WALL_TIME),
        sa.Column("time_range_end", WALL_TIME),
        sa.Column("value_range_start", sa.Text),
        sa.Column("value_range_end", sa.Text),
        sa.Column("job_result", sa.Text),
        sa.Column("counts_are_null", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.PrimaryKeyConstraint("instance_id", name="etl_talend_instance_pk"),
        sa.ForeignKeyConstraint(
            ["instance_id"],
            ["etl_instance.id"],
            name="etl_talend_instance_instance_id_fk",
            ondelete="CASCADE",
        ),
    )
    _table(
        "etl_attempt",
        sa.Column("increment_id", sa.BigInteger, nullable=False),
        sa.Column("epoch", sa.BigInteger, nullable=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("instance_id", sa.BigInteger),
        sa.Column("started_at", TIME),
        sa.Column("ended_at", TIME),
        sa.Column("message", sa.Text),
        sa.PrimaryKeyConstraint("increment_id", "epoch", name="etl_attempt_pk"),
        sa.ForeignKeyConstraint(
            ["increment_id"],
            ["etl_increment.id"],
            name="etl_attempt_increment_id_fk",
            onupdate="CASCADE",
        ),
        sa.Index("etl_attempt_by_instance", "instance_id"),
    )
