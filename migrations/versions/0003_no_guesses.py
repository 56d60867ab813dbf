"""What runs need to know so that they need not guess: lowest counts, plain copies and filters.

It also lets a source be of any kind, so that a new kind needs no revision, and adds as-of times.

MariaDB commits each statement, so every step here may run again after a kill.
"""

import json
import os
import re
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

from etlmanage.db.types import MYSQL, TABLE_OPTIONS, UtcTime, now
from etlmanage.model.encoding import decode, digest, key_text
from etlmanage.model.limits import storable
from etlmanage.secrets.masking import shown, shown_path

revision = "0003"
down_revision = "0002"

TIME = sa.DateTime(timezone=True).with_variant(mysql.DATETIME(fsp=6), *MYSQL)
LONG = sa.Text().with_variant(mysql.MEDIUMTEXT(), *MYSQL)
KIND_CHECK = "etl_source_kind_ck"
KIND_CHECK_CLAUSE = rf",\s*CONSTRAINT {KIND_CHECK} CHECK \(kind IN \([^)]*\)\)"


def upgrade() -> None:
    _add_columns("etl_job", _flag("verify_begun"))
    _add_columns(
        "etl_source",
        _flag("verify_begun"),
        sa.Column("row_filter", sa.String(40)),
        sa.Column("copies", LONG),
        sa.Column("uncompared", sa.Text),
        _flag("was_table"),
        sa.Column("columns_seen", LONG),
        *_freshness_columns(),
    )
    _add_columns(
        "etl_increment",
        sa.Column("lowest_rows", sa.BigInteger),
        sa.Column("lowest_with_moved", sa.BigInteger),
        sa.Column("counted_at", TIME),
        sa.Column("lookback_us", sa.BigInteger),
        _flag("knows_keys"),
        sa.Column("shown_path", sa.Text),
    )
    _allow_any_kind_of_source()
    _create_awaited_table()
    _create_mirror_input_table()
    if not _is_script():
        _take_all_sources_as_used()
        _list_awaited_jobs()
        _keep_lowest_counts()
        _turn_held_replays_into_findings()
        _note_paths_of_files()
        _mask_names_anew()
        _mask_increments_anew()


def _is_script() -> bool:
    """Whether the statements are only written out, to be applied to an empty database."""
    return op.get_context().as_sql


def _flag(name: str) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())


def _table(name: str, columns: str) -> sa.TableClause:
    return sa.table(name, *map(sa.column, columns.split()))


def _add_columns(table: str, *columns: sa.Column[Any]) -> None:
    existing = set()
    if not _is_script():
        existing = {column["name"] for column in sa.inspect(op.get_bind()).get_columns(table)}
    for column in columns:
        if column.name not in existing:
            op.add_column(table, column)


def _freshness_columns() -> list[sa.Column[Any]]:
    return [sa.Column(name, TIME) for name in ("used_at", "caught_up_at", "as_of", "waits_until")]


def _create_awaited_table() -> None:
    if not _is_script() and sa.inspect(op.get_bind()).has_table("etl_awaited"):
        return
    op.create_table(
        "etl_awaited",
        sa.Column("source_id", sa.BigInteger, nullable=False, autoincrement=False),
        sa.Column("name", sa.String(500), nullable=False),
        sa.Column("shown_name", sa.Text),
        sa.PrimaryKeyConstraint("source_id", "name", name="etl_awaited_pk"),
        sa.ForeignKeyConstraint(["source_id"], ["etl_source.id"], name="etl_awaited_source_id_fk"),
        **TABLE_OPTIONS,
    )


def _create_mirror_input_table() -> None:
    if not _is_script() and sa.inspect(op.get_bind()).has_table("etl_mirror_input"):
        return
    op.create_table(
        "etl_mirror_input",
        sa.Column("source_id", sa.BigInteger, nullable=False, autoincrement=False),
        sa.Column("place", sa.Integer, nullable=False, autoincrement=False),
        sa.Column("writer_id", sa.BigInteger, nullable=False),
        sa.Column("writer_source_id", sa.BigInteger),
        sa.PrimaryKeyConstraint("source_id", "place", name="etl_mirror_input_pk"),
        sa.ForeignKeyConstraint(
            ["source_id"], ["etl_source.id"], name="etl_mirror_input_source_id_fk"
        ),
        **TABLE_OPTIONS,
    )


def _take_all_sources_as_used() -> None:
    """Nothing shows which sources are still in use, so all count until their job next succeeds."""
    source = _table("etl_source", "used_at")
    op.execute(source.update().values(used_at=now()))


def _list_awaited_jobs() -> None:
    """Fill etl_awaited, and take the time out of each text "NAMES to reach TIME"."""
    source = _table("etl_source", "id wait_for waits_for waits_until")
    awaited = _table("etl_awaited", "source_id name shown_name")
    op.execute(awaited.delete())
    c = source.c
    waiting = sa.select(c.id, c.wait_for, c.waits_for).where(c.wait_for.is_not(None))
    for id, names, text in op.get_bind().execute(waiting).all():
        for name in json.loads(names):
            shown_name = None if shown(name) == name else shown(name)
            op.execute(awaited.insert().values(source_id=id, name=name, shown_name=shown_name))
        if time := re.search(r"(\d{4}-\d\d-\d\d \d\d:\d\d) UTC$", text or ""):
            until = sa.literal(datetime.fromisoformat(f"{time[1]}+00:00"), UtcTime)
            of_source = source.update().where(c.id == id)
            op.execute(of_source.values(waits_for=time[0], waits_until=until))


def _allow_any_kind_of_source() -> None:
    if op.get_context().dialect.name != "sqlite":
        if _is_script() or _has_kind_check():
            op.drop_constraint(KIND_CHECK, "etl_source", type_="check")
    elif _is_script():  # there is no stored definition to read, and no row to keep
        op.drop_table("etl_source")
        _create_source_table()
    else:
        _rebuild_source_table()


def _has_kind_check() -> bool:
    checks = sa.inspect(op.get_bind()).get_check_constraints("etl_source")
    return any(check["name"] == KIND_CHECK for check in checks)


def _rebuild_source_table() -> None:
    """Make etl_source anew without the check, because SQLite cannot drop a constraint.

    Foreign keys are off during a migration, so DROP TABLE touches no table that refers to this one.
    Editing the definition in place would move no row, but macOS's SQLite forbids `writable_schema`.

    The rows go to a copy and back. Renaming a new table instead would fail on any view of a user's
    that reads one of ours, since those are dropped for the migration.
    """
    connection = op.get_bind()
    execute = connection.exec_driver_sql
    # All this is read from the database, since a user may have added to the table.
    definition = execute(
        "SELECT sql FROM sqlite_master WHERE type = 'table' AND name = 'etl_source'"
    ).scalar_one()
    indexes_and_triggers = _indexes_and_triggers("etl_source")
    # This leaves out generated columns, which take no values.
    names = execute("SELECT name FROM pragma_table_info('etl_source')").scalars()
    columns = ", ".join(map(connection.dialect.identifier_preparer.quote_identifier, names))

    execute(f"CREATE TABLE etl_source_copy AS SELECT {columns} FROM etl_source")
    # DROP TABLE would forget the highest id that was ever used.
    execute("UPDATE sqlite_sequence SET name = 'etl_source_copy' WHERE name = 'etl_source'")
    execute("DROP TABLE etl_source")
    execute(re.sub(KIND_CHECK_CLAUSE, "", definition))
    execute("UPDATE sqlite_sequence SET name = 'etl_source' WHERE name = 'etl_source_copy'")
    execute(f"INSERT INTO etl_source ({columns}) SELECT {columns} FROM etl_source_copy")
    execute("DROP TABLE etl_source_copy")
    for statement in indexes_and_triggers:
        execute(statement)


def _indexes_and_triggers(table: str) -> list[str]:
    """The CREATE statements of what SQLite drops together with the table."""
    query = sa.text(
        "SELECT sql FROM sqlite_master "
        "WHERE type IN ('index', 'trigger') AND lower(tbl_name) = :table AND sql IS NOT NULL"
    )
    return list(op.get_bind().scalars(query, {"table": table}))


def _create_source_table() -> None:
    """Create etl_source on SQLite, as it is after this revision."""
    op.create_table(
        "etl_source",
        sa.Column("id", sa.Integer, nullable=False),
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
        sa.Column("scan_from", sa.BigInteger, nullable=False, server_default=sa.text("0")),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("shown_name", sa.Text),
        sa.Column("missing_folder", sa.Text),
        sa.Column("nearest_folder", sa.Text),
        sa.Column("asked_by", sa.BigInteger),
        sa.Column("address", sa.Text),
        sa.Column("places", sa.Text),
        sa.Column("recount", sa.Text),
        sa.Column("reset", sa.Text),
        sa.Column("verify", sa.Text),
        sa.Column("script_start", sa.String(40)),
        sa.Column("recount_percent", sa.Integer),
        sa.Column("recounted_at", TIME),
        sa.Column("was_named", sa.String(500)),
        _flag("has_loaded"),
        _flag("ignores_replays"),
        sa.Column("wait_for", sa.Text),
        sa.Column("waits_for", sa.Text),
        _flag("verify_begun"),
        sa.Column("row_filter", sa.String(40)),
        sa.Column("copies", LONG),
        sa.Column("uncompared", sa.Text),
        _flag("was_table"),
        sa.Column("columns_seen", LONG),
        *_freshness_columns(),
        sa.PrimaryKeyConstraint("id", name="etl_source_pk"),
        sa.ForeignKeyConstraint(["job_id"], ["etl_job.id"], name="etl_source_job_id_fk"),
        sa.UniqueConstraint("job_id", "name", name="etl_source_job_id_name_uq"),
        sqlite_autoincrement=True,
    )


def _keep_lowest_counts() -> None:
    """Take each window's latest count as its lowest, unless the source's table may be empty."""
    increment = _table("etl_increment", "source_id source_rows source_rows_now lowest_rows")
    c = increment.c
    sources_with_rows = sa.select(c.source_id).where(c.source_rows_now > 0).distinct()
    for source_id in op.get_bind().scalars(sources_with_rows).all():
        has_shrunk = (c.source_id == source_id, c.source_rows_now < c.source_rows)
        op.execute(increment.update().where(*has_shrunk).values(lowest_rows=c.source_rows_now))


def _turn_held_replays_into_findings() -> None:
    """Store a finding for each source that 0.2.0 has stopped because of an id that was used again.

    Where SQLite may have used an id again, 0.2.0 queued a replay that no run was to take.
    """
    connection = op.get_bind()
    increment = _table(
        "etl_increment",
        "id job_id family_id source_id offset_start content_hash status prior_status action "
        "open_since in_doubt stale",
    )
    c = increment.c
    names_a_request = (c.offset_start.is_not(None), c.content_hash.not_like("%.0"))
    candidates = sa.select(increment).where(*names_a_request).order_by(c.offset_start)
    stopped_by_source: dict[int, list[Any]] = {}
    for window in connection.execute(candidates).all():
        if _stops_its_source(window):
            stopped_by_source.setdefault(window.source_id, []).append(window)

    for windows in stopped_by_source.values():
        _add_finding(windows[-1], start=windows[0].offset_start)
        for window in windows:
            if window.status != "queued":
                continue
            as_before = {"status": window.prior_status, "action": "load", "prior_status": None}
            if not (window.in_doubt or window.stale):
                as_before["open_since"] = None
            connection.execute(increment.update().where(c.id == window.id).values(as_before))


def _stops_its_source(window: Any) -> bool:
    """Whether the window's last request is a replay that is held, or that was refused.

    The last part of its `content_hash` is the id of the request that is held.
    """
    request = _table("etl_request", "id job_id increment_id action").c
    newest_first = (
        sa.select(request.id, request.action)
        .where(request.job_id == window.job_id, request.increment_id == window.id)
        .order_by(request.id.desc())
    )
    last_request = op.get_bind().execute(newest_first).first()
    if last_request is None:
        return False
    held_request_id = int(window.content_hash.rpartition(".")[2], 16)
    was_refused = window.status in ("done", "skipped") and last_request.action == "replay"
    return bool(last_request.id == held_request_id or was_refused)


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
    """Add each file's path to `places`, whose digests cannot show that a file is gone from it."""
    for table_name, url_column in (("etl_job", "target"), ("etl_source", "address")):
        table = _table(table_name, f"id places {url_column}")
        c = table.c
        is_file = c[url_column].like("sqlite:///%") | c[url_column].like("duckdb:///%")
        files = sa.select(c.id, c.places, c[url_column]).where(is_file, c.places.is_not(None))
        for id, places, url in op.get_bind().execute(files).all():
            addresses, description = json.loads(places)[:2]
            path = url.partition(":///")[2]
            # A run that another file has stopped may have left its own URL there.
            if digest(url)[:16] in addresses or not os.path.exists(path):
                with_path = json.dumps([addresses, description, path])
                op.execute(table.update().where(c.id == id).values(places=with_path))


def _mask_names_anew() -> None:
    """Mask the passwords of connection strings in full, where 0.2.0 may have left their ends.

    Only what is shown changes. The names themselves, by which runs find their work, stay.
    """
    for table_name in ("etl_job", "etl_source"):
        table = _table(table_name, "id name shown_name")
        alike: dict[str, list[str]] = {}
        for row in _rows(table, table.c.shown_name.is_not(None)):
            masked = shown(row.name)
            if _lacks_a_mask(masked, row.shown_name):
                continue
            names = alike.setdefault(masked, [])
            if row.name not in names:
                names.append(row.name)
            if table_name == "etl_job" and row.name != names[0]:
                masked += f" ({names.index(row.name) + 1})"
            _change(table, row.id, shown_name=masked)


def _mask_increments_anew() -> None:
    """Do the same for keys and checkpoints, and mask the paths of files."""
    table = _table(
        "etl_increment", "id item_key item_json file_path shown_path position shown_position"
    )
    c = table.c
    is_masked = c.item_key.like("%***%") | c.shown_position.is_not(None)
    for row in _rows(table, is_masked | c.file_path.is_not(None)):
        if row.file_path and shown_path(row.file_path) != row.file_path:
            _change(table, row.id, shown_path=shown_path(row.file_path))
        if row.shown_position:
            _change(table, row.id, shown_position=shown(row.position))
        if row.item_json and "***" in row.item_key:
            key = key_text(decode(row.item_json), "A key")
            masked = shown_path(key) if row.file_path else shown(key)
            if not _lacks_a_mask(masked, row.item_key):
                _change(table, row.id, item_key=storable(masked))


def _lacks_a_mask(new: str, old: str) -> bool:
    """Whether the old text also masks a named tuple's field, which no text shows to be a secret."""
    return new.count("***") < old.count("***")


def _rows(table: sa.TableClause, condition: sa.ColumnElement[bool]) -> Iterator[Any]:
    """The rows that meet the condition, by id, read in batches."""
    query = sa.select(table).where(condition).order_by(table.c.id).limit(1000)
    last_id = 0
    while rows := op.get_bind().execute(query.where(table.c.id > last_id)).all():
        yield from rows
        last_id = rows[-1].id


def _change(table: sa.TableClause, id: int, **values: Any) -> None:
    op.execute(table.update().where(table.c.id == id).values(values))
