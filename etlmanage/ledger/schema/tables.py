"""The tables of the control database. docs/reference/schema.md describes them for readers."""

from __future__ import annotations

from enum import Enum
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Date,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    UniqueConstraint,
    false,
    text,
)

from etlmanage.db.types import MYSQL, LongText, Serial, UtcTime, WallTime, sparse_index
from etlmanage.model.limits import MAX_NAME
from etlmanage.model.records import (
    STANDARD_COUNTS,
    Action,
    Clearing,
    IncrementStatus,
    InstanceStatus,
)

REVISION = "0003"
"""The newest revision in migrations/. Named here so that an ordinary start needs no Alembic."""

VERSION_TABLE = "etl_version"

metadata = MetaData(
    naming_convention={
        "pk": "%(table_name)s_pk",
        "fk": "%(table_name)s_%(column_0_name)s_fk",
        "uq": "%(table_name)s_%(column_0_N_name)s_uq",
        "ck": "%(table_name)s_%(constraint_name)s_ck",
    }
)
Hash = String(40)
_NEVER_REUSES = {"never_reuses": True}  # the id of a deleted row; see `for_ddl`
_MYSQL: Any = MYSQL  # ddl_if takes a tuple, whatever its annotation says


def _table(name: str, *parts: Any, **options: Any) -> Table:
    return Table(name, metadata, *parts, **options)


def number(name: str, kind: Any = BigInteger) -> Column[int]:
    """A number that is 0 by default, and never NULL."""
    return Column(name, kind, nullable=False, server_default=text("0"))


def _flag(name: str) -> Column[bool]:
    return Column(name, Boolean, nullable=False, server_default=false())


def _enum(name: str, enum: type[Enum], *, nullable: bool = False) -> tuple[Any, Any]:
    """A column for the enum's values, and the check that it holds no others."""
    allowed = ", ".join(f"'{member.value}'" for member in enum)
    return (
        Column(name, String(12), nullable=nullable),
        CheckConstraint(f"{name} IN ({allowed})", name=name),
    )


def _job_id(**options: Any) -> Column[int]:
    return Column("job_id", BigInteger, ForeignKey("etl_job.id"), nullable=False, **options)


def _instance_id(**options: Any) -> Column[int]:
    """The column of a row that belongs to an instance, and is deleted with it."""
    owner = ForeignKey("etl_instance.id", ondelete="CASCADE")
    return Column("instance_id", BigInteger, owner, nullable=False, autoincrement=False, **options)


def _count_columns() -> list[Column[Any]]:
    return [number(f"count_{name}") for name in STANDARD_COUNTS]


def piece_columns() -> list[Column[Any]]:
    """Which part of a source an increment is. Receipts have these columns too."""
    return [
        Column("range_start", String(40)),
        Column("range_end", String(40)),
        Column("item_key", Text),
        Column("item_json", Text),  # the key with its type, unless it is plain text
        Column("key_hash", Hash),
        number("key_version", Integer),  # tells apart increments under one key
        Column("file_path", Text),
        Column("path_hash", Hash),
        Column("file_size", BigInteger),
        Column("file_stamp", Text),  # while this is unchanged the file is not read again
        Column("content_hash", String(64)),
        Column("upstream_id", BigInteger),
        Column("upstream_generation", Integer),
        Column("scope_id", BigInteger),  # no source: the first try of the job run that owns it
        Column("params_hash", Hash),
    ]


def progress_columns() -> list[Column[Any]]:
    """How far an increment got. Receipts have these columns too."""
    return [
        Column("position", LongText),
        number("chunk_items"),
        Column("chunk_digest", String(64)),
        _flag("chunk_prelude"),  # rows were written ahead of the first chunk
        Column("result", LongText),
        *_count_columns(),
        Column("counters", LongText),  # the named counts, as a JSON object
        number("generation", Integer),  # how many attempts have finished it
        number("shrink_generation", Integer),  # the last one that ran with --allow-shrink
        _flag("retracted"),
    ]


control = _table(
    "etl_control",
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("guid", String(36), nullable=False),
    Column("created_at", UtcTime, nullable=False),
    CheckConstraint("id = 1", name="one_row"),
)

# The one counter behind instance ids, increment ids and epochs. PostgreSQL uses its sequence alone.
counter = _table("etl_id", Column("id", Serial, primary_key=True), info=_NEVER_REUSES)

job = _table(
    "etl_job",
    Column("id", Serial, primary_key=True),
    Column("key_hash", Hash, nullable=False, unique=True),
    Column("name", String(MAX_NAME), nullable=False),
    Column("shown_name", Text),  # set where the name holds a secret
    Column("work_item", Text),
    Column("owner_id", BigInteger, ForeignKey("etl_job.id")),  # set for a step: its job
    *_enum("clearing", Clearing),
    _flag("upserts"),
    Column("tables", Text),
    Column("table_keys", Text),
    Column("transient", Text),
    Column("target", Text),
    Column("places", Text),  # of the target
    Column("watches", Text),  # by table, where its rows were last found
    Column("relabel", Text),
    Column("told", LongText),  # the problems that alerts have reported, and not yet as over
    _flag("was_renamed"),
    _flag("verify"),
    _flag("verify_begun"),
    _flag("is_from_release"),
    Column("expect_seconds", BigInteger),
    Column("created_at", UtcTime, nullable=False),
    Column("retired_at", UtcTime),
    Index("etl_job_by_name", "name"),
    Index("etl_job_by_owner", "owner_id"),
    info=_NEVER_REUSES,
)

instance = _table(
    "etl_instance",
    Column("id", Serial, primary_key=True, autoincrement=False),
    Column("guid", String(100), nullable=False),
    _job_id(),
    Column("version", String(255)),
    *_enum("status", InstanceStatus),
    Column("return_code", BigInteger),
    Column("message", Text),
    Column("traceback", LongText),
    Column("log", LongText),
    Column("params", LongText),
    Column("params_hash", Hash),
    Column("tokens_hash", Hash),  # `Identity.exact`; params_hash is `Identity.work`
    Column("external_id", Text),
    Column("command", Text),
    Column("host", String(255)),
    Column("pid", BigInteger),
    Column("os_user", String(255)),
    Column("machine", String(100)),  # boot id and pid namespace
    Column("process_start", BigInteger),  # clock ticks since boot
    Column("parent_id", BigInteger),
    Column("parent_guid", String(100)),
    Column("root_id", BigInteger, nullable=False),
    Column("root_guid", String(100), nullable=False),
    Column("origin_id", BigInteger, nullable=False),  # the first try at this piece of work
    Column("scope_id", BigInteger),  # set for a step: the origin of its job's run
    Column("atomic_target", Text),  # set while it shares one transaction there
    Column("started_at", UtcTime, nullable=False),
    Column("ended_at", UtcTime),
    Column("lease_expires_at", UtcTime),
    Column("stop_requested_at", UtcTime),
    Column("open_since", UtcTime),  # set while running, and after a failure until it is resolved
    _flag("resume_approved"),
    Column("resumed_by", BigInteger),
    Column("peak_memory_bytes", BigInteger),
    *_count_columns(),
    CheckConstraint("(status = 'running') = (ended_at IS NULL)", name="ended"),
    Index("etl_instance_by_job", "job_id", "id"),
    Index("etl_instance_by_status", "job_id", "status", "id"),
    sparse_index("etl_instance_open", "job_id", "open_since"),
    Index("etl_instance_all_open", "open_since").ddl_if(dialect=_MYSQL),  # it has no sparse index
    sparse_index("etl_instance_by_parent", "parent_id"),
)

named_counter = _table(
    "etl_counter",
    _instance_id(primary_key=True),
    Column("name", String(128), primary_key=True),
    Column("kind", String(20), primary_key=True, server_default=""),  # Talend's counter type
    Column("value", BigInteger, nullable=False),
)

source = _table(
    "etl_source",
    Column("id", Serial, primary_key=True),
    _job_id(),
    Column("name", String(MAX_NAME), nullable=False),
    Column("shown_name", Text),
    Column("kind", String(12), nullable=False),  # no check, so that a new kind needs no migration
    Column("tracked_by", Text),  # the column that windows are cut by
    Column("upstream_job", String(MAX_NAME)),
    Column("upstream_work_item", Text),
    Column("upstream_source", String(MAX_NAME)),
    Column("timezone", String(64)),
    Column("size", String(40)),
    Column("time_start", UtcTime),
    Column("time_frontier", UtcTime),
    Column("time_end", UtcTime),  # the script's own end=, if it gave one
    Column("offset_start", BigInteger),
    Column("offset_frontier", BigInteger),
    Column("offset_end", BigInteger),
    Column("candidate_end", String(40)),  # safe once the transactions beside it have ended
    Column("candidate_waits_for", LongText),
    Column("held_by", Text),
    Column("held_since", UtcTime),
    Column("missing_folder", Text),  # the folder of its files, if the last run did not find it
    Column("nearest_folder", Text),
    Column("asked_by", BigInteger),  # the last instance to ask for it
    Column("used_at", UtcTime),  # the end of the last run that asked for it
    Column("caught_up_at", UtcTime),  # the end of the last run that loaded all that it could
    Column("as_of", UtcTime),  # unless it has time windows, whose mark says that
    Column("address", Text),
    Column("places", Text),
    Column("script_start", String(40)),
    Column("row_filter", Hash),
    Column("copies", LongText),
    Column("uncompared", Text),
    _flag("was_table"),
    Column("columns_seen", LongText),
    Column("recount", Text),
    Column("recount_percent", Integer),
    Column("recounted_at", UtcTime),  # when the recount last got through all its windows
    Column("reset", Text),
    Column("verify", Text),
    _flag("verify_begun"),
    Column("was_named", String(MAX_NAME)),
    _flag("has_loaded"),  # a run has seen that it is not new
    _flag("ignores_replays"),
    Column("wait_for", Text),
    Column("waits_for", Text),  # `waits_until`, as text for people
    Column("waits_until", UtcTime),
    number("scan_from"),  # finished upstream increments of lower epochs have all been taken
    Column("created_at", UtcTime, nullable=False),
    UniqueConstraint("job_id", "name"),
    info=_NEVER_REUSES,
)

# The names in a source's `wait_for`, while that is set, so that the views can join by them.
awaited = _table(
    "etl_awaited",
    Column(
        "source_id", BigInteger, ForeignKey("etl_source.id"), primary_key=True, autoincrement=False
    ),
    Column("name", String(MAX_NAME), primary_key=True),
    Column("shown_name", Text),
)

# Who writes the tables that a mirror of the target reads, as of its last look.
mirror_input = _table(
    "etl_mirror_input",
    Column(
        "source_id", BigInteger, ForeignKey("etl_source.id"), primary_key=True, autoincrement=False
    ),
    Column("place", Integer, primary_key=True, autoincrement=False),
    Column("writer_id", BigInteger, nullable=False),  # the job, also for its steps
    Column("writer_source_id", BigInteger),  # its mirror of that table. NULL: it has it in tables=
)

increment = _table(
    "etl_increment",
    Column("id", Serial, primary_key=True, autoincrement=False),
    _job_id(),
    Column("family_id", BigInteger, nullable=False),  # the job, also for its steps' increments
    Column("source_id", BigInteger, ForeignKey("etl_source.id")),  # NULL: a run with no source
    *_enum("status", IncrementStatus),
    *_enum("action", Action),
    *piece_columns(),
    Column("time_start", UtcTime),
    Column("time_end", UtcTime),
    Column("offset_start", BigInteger),
    Column("offset_end", BigInteger),
    Column("upstream_seen", Integer),  # the newest upstream generation that was acted on
    *progress_columns(),
    Column("shown_position", LongText),  # set where the position holds a secret
    Column("shown_path", Text),  # the same for file_path
    Column("evidence", LongText),  # as JSON. A receipt has it among its counters.
    _flag("only_deletes"),
    Column("source_rows", BigInteger),
    Column("source_rows_now", BigInteger),
    Column("lowest_rows", BigInteger),
    Column("lowest_with_moved", BigInteger),
    Column("counted_at", UtcTime),  # of a large window, its last recount
    Column("lookback_us", BigInteger),
    _flag("knows_keys"),
    Column("target_rows", BigInteger),
    Column("target_rows_now", BigInteger),
    Column("verified_at", UtcTime),
    Column("tried_rows", BigInteger),
    number("rows_kept"),
    # The rows that others have taken from one of its loads.
    number("lost_generation", Integer),
    number("rows_lost"),
    number("rows_moved"),
    Column("lost_at", UtcTime),
    Column("stale", String(12)),  # a `Cause`
    Column("stem_start", UtcTime),
    Column("stem_end", UtcTime),
    # The latest attempt. No foreign key: purge drops old instances and keeps the ledger.
    Column("instance_id", BigInteger),
    number("attempts", Integer),
    Column("epoch", BigInteger, nullable=False),
    Column("started_at", UtcTime),
    Column("ended_at", UtcTime),
    Column("message", Text),
    _flag("in_doubt"),  # the receipt may say more than this row does
    _flag("contested"),  # an attempt was declared dead without proof
    # A queued replay or retraction.
    *_enum("prior_status", IncrementStatus, nullable=True),
    number("queued_epoch"),
    _flag("allow_shrink"),
    _flag("keep_rows"),
    Column("reason", Text),  # why it was last skipped or queued
    Column("cause", String(12)),  # the same as a `Cause`, where runs and commands act on it
    Column("created_at", UtcTime, nullable=False),
    Column("open_since", UtcTime),  # set while a run has something to do about it
    Column("receipted_at", UtcTime),  # when its last finish in a target was recorded
    CheckConstraint("time_start <= time_end AND offset_start <= offset_end", name="range"),
    Index("etl_increment_by_epoch", "job_id", "epoch"),
    Index("etl_increment_by_family", "family_id", "epoch"),
    sparse_index("etl_increment_open", "family_id", "open_since"),
    Index("etl_increment_all_open", "open_since").ddl_if(dialect=_MYSQL),
    sparse_index("etl_increment_receipted", "family_id", "receipted_at"),
    sparse_index(
        "etl_increment_key", "source_id", "key_hash", "key_version", unique=True, on="key_hash"
    ),
    sparse_index("etl_increment_by_path", "source_id", "path_hash"),
    sparse_index("etl_increment_by_content", "source_id", "content_hash"),
    sparse_index("etl_increment_by_time", "source_id", "time_start"),
    sparse_index("etl_increment_by_offset", "source_id", "offset_start"),
    sparse_index("etl_increment_by_upstream", "upstream_id"),
    sparse_index("etl_increment_by_stem", "source_id", "stem_end"),
    sparse_index("etl_increment_own", "scope_id", "job_id", on="scope_id"),
    Index("etl_increment_by_instance", "instance_id"),
)

# Attempts before the latest. One without a message finished its increment.
attempt = _table(
    "etl_attempt",
    Column(
        "increment_id",
        BigInteger,
        ForeignKey("etl_increment.id", onupdate="CASCADE"),
        primary_key=True,
    ),
    Column("epoch", BigInteger, primary_key=True),
    Column("attempt", Integer, nullable=False),
    Column("instance_id", BigInteger),
    Column("started_at", UtcTime),
    Column("ended_at", UtcTime),
    Column("message", Text),
    Index("etl_attempt_by_instance", "instance_id"),
)

# Files of unknown age, and since when each has been seen unchanged.
sighting = _table(
    "etl_sighting",
    Column(
        "source_id", BigInteger, ForeignKey("etl_source.id"), primary_key=True, autoincrement=False
    ),
    Column("path_hash", Hash, primary_key=True),
    Column("stamp", Text, nullable=False),
    Column("first_seen_at", UtcTime, nullable=False),
)

finding = _table(
    "etl_finding",
    Column("id", Serial, primary_key=True),
    Column("key_hash", Hash, nullable=False, unique=True),
    Column("kind", String(20), nullable=False),
    _job_id(),
    Column("family_id", BigInteger, nullable=False),
    Column("source_id", BigInteger),
    Column("increment_id", BigInteger),
    Column("table_name", Text),
    Column("seen", Text, nullable=False),
    Column("message", Text, nullable=False),
    Column("move", Text, nullable=False),
    _flag("stops"),
    Column("instance_id", BigInteger),  # the last run that found it
    Column("found_at", UtcTime, nullable=False),
    Column("accepted_at", UtcTime),
    Index("etl_finding_by_family", "family_id"),
)

# Messages that some receiver does not have yet.
alert = _table(
    "etl_alert",
    Column("id", Serial, primary_key=True),
    _job_id(),
    Column("title", Text, nullable=False),
    Column("body", LongText, nullable=False),
    _flag("is_good"),
    Column("sent_to", Text),
    Column("claimed_until", UtcTime),
    Column("created_at", UtcTime, nullable=False),
    info=_NEVER_REUSES,
)

# Names that were given up, each with the message for a script that still uses it.
former_name = _table(
    "etl_former_name",
    Column("key_hash", Hash, primary_key=True),
    Column("told", Text, nullable=False),
)

# Who asked for what, when and why.
request = _table(
    "etl_request",
    Column("id", Serial, primary_key=True),
    _job_id(),
    Column("action", String(20), nullable=False),
    Column("increment_id", BigInteger),
    Column("instance_id", BigInteger),
    Column("reason", Text),
    Column("requested_by", String(512), nullable=False),
    Column("requested_at", UtcTime, nullable=False),
    Index("etl_request_by_job", "job_id", "increment_id"),
)

partition = _table(
    "etl_partition",
    Column("scope_id", BigInteger, primary_key=True, autoincrement=False),
    Column("name", String(MAX_NAME), primary_key=True),
    Column("place", Integer, primary_key=True, autoincrement=False),
    Column("item_json", Text, nullable=False),
)

# Items that job.chunked() left out.
skipped_item = _table(
    "etl_skipped_item",
    Column("increment_id", BigInteger, primary_key=True, autoincrement=False),
    Column("place", BigInteger, primary_key=True, autoincrement=False),
    _instance_id(),
    Column("item", Text, nullable=False),
    Column("error", Text, nullable=False),
    Index("etl_skipped_item_by_instance", "instance_id"),
)

# What purge keeps of the instances that it drops.
purged_day = _table(
    "etl_purged_day",
    _job_id(primary_key=True),
    Column("day", Date, primary_key=True),
    number("runs"),
    number("failures"),
    Column("total_seconds", Double, nullable=False),
    Column("max_seconds", Double, nullable=False),
    *_count_columns(),
)

# The columns of Talend's job_instance_status that etl_instance has no place for.
talend_instance = _table(
    "etl_talend_instance",
    _instance_id(primary_key=True),
    Column("process_instance_id", BigInteger),
    Column("process_instance_name", Text),
    Column("job_project", Text),
    Column("job_info", Text),
    Column("job_display_name", Text),
    Column("root_job_guid", Text),
    Column("work_item", Text),
    Column("time_range_start", WallTime),
    Column("time_range_end", WallTime),
    Column("value_range_start", Text),
    Column("value_range_end", Text),
    Column("job_result", Text),
    _flag("counts_are_null"),
)

# The offsets from UTC of Talend's zone, since not every server can convert by a zone's name.
talend_zone = _table(
    "etl_talend_zone",
    Column("valid_from", UtcTime, primary_key=True),
    Column("offset_seconds", Integer, nullable=False),
)
