"""Receipts: one row in the target for each increment, committed together with its rows."""

from __future__ import annotations

import secrets
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from sqlalchemy import (
    BigInteger,
    CheckConstraint,
    Column,
    Connection,
    Index,
    Integer,
    MetaData,
    RowMapping,
    String,
    Table,
    Text,
    bindparam,
    func,
    insert,
    inspect,
    select,
    update,
)
from sqlalchemy.exc import DBAPIError
from sqlalchemy.schema import CreateIndex, CreateTable

from etlmanage.db.types import AnyLongText, AnyText, LongText, UtcTime, for_ddl, might_equal, now
from etlmanage.ledger.rows import (
    Values,
    piece_values,
    read_bound,
    read_receipt,
    read_was_named,
    receipt_progress,
)
from etlmanage.ledger.schema.tables import Hash, number, piece_columns, progress_columns
from etlmanage.model.batches import batches
from etlmanage.model.encoding import digest
from etlmanage.model.frozen import frozen
from etlmanage.model.records import (
    Label,
    Receipt,
    SourceKind,
    SourceRecord,
    bound_text,
)
from etlmanage.servers import server_named, server_of
from etlmanage.servers.base import Server

FORMAT = 1

metadata = MetaData()

owner = Table(
    "etl_receipt_owner",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("control_guid", String(36), nullable=False),
    Column("format", Integer, nullable=False),
    CheckConstraint("id = 1"),
)

receipt = Table(
    "etl_receipt",
    metadata,
    Column("increment_id", BigInteger, primary_key=True, autoincrement=False),
    Column("epoch", BigInteger, nullable=False),
    number("finished_epoch"),
    Column("outcome", String(12)),
    Column("instance_id", BigInteger),
    Column("written_at", UtcTime, nullable=False),
    *piece_columns(),
    *progress_columns(),
    # All that is needed to rebuild the ledger.
    Column("control_guid", String(36), nullable=False),
    Column("family_hash", Hash, nullable=False),
    Column("family", Text, nullable=False),
    Column("job", Text, nullable=False),
    Column("work_item", Text),
    Column("source", Text),
    Column("source_kind", String(12)),
    Column("source_tracked_by", Text),
    Column("source_timezone", String(64)),
    Column("source_size", String(40)),
    Column("source_start", String(40)),
    Index("etl_receipt_by_epoch", "family_hash", "epoch"),
)
c = receipt.c
# The ledger's own types for text do not suit every server that can be a target.
for _column in c:
    if isinstance(_column.type, LongText):
        _column.type = AnyLongText()
    elif isinstance(_column.type, Text):
        _column.type = AnyText()

_INSERT = insert(receipt).values(written_at=now())
_UPDATE_AT_EPOCH = (
    update(receipt)
    .where(c.increment_id == bindparam("wanted_id"), c.epoch == bindparam("wanted_epoch"))
    .values(written_at=now())
)


@frozen
class Owner:
    """The control database that a target belongs to, and the format of its receipts."""

    control_guid: str
    format: int


# Writing.


def write(connection: Connection, new: Receipt, *, exists: bool) -> bool:
    """Insert or update a receipt.

    Returns False if a later attempt has taken the increment over. The transaction must then end.
    """
    if exists:
        values = {
            **piece_values(new.piece),
            **_state_values(new),
            "wanted_id": new.increment_id,
            "wanted_epoch": new.epoch,
        }
        result = connection.execute(_UPDATE_AT_EPOCH, values)
        return server_of(connection).target.rows_changed(result) == 1
    try:
        connection.execute(_INSERT, _new_row(new))
    except DBAPIError as error:
        if not server_of(connection).breaks_constraint(error):
            raise
        return False
    return True


def take_over(connection: Connection, blank: Receipt) -> Receipt:
    """Raise the epoch, so that no earlier attempt can commit again, and read what they left."""
    server = server_of(connection)
    row = {**_new_row(blank), "written_at": now()}
    server.add_if_absent(connection, receipt, row)
    is_behind = (c.increment_id == blank.increment_id, c.epoch < blank.epoch)
    connection.execute(update(receipt).where(*is_behind).values(epoch=blank.epoch))
    return read(connection, [blank.increment_id])[blank.increment_id]


def relabel(connection: Connection, labels: Mapping[int, Label]) -> None:
    ids_by_label: dict[Label, list[int]] = defaultdict(list)
    for id, label in labels.items():
        ids_by_label[label].append(id)
    for label, ids in ids_by_label.items():
        set_label = update(receipt).values({"work_item": None, **_label_values(label)})
        for batch in batches(ids):
            connection.execute(set_label.where(c.increment_id.in_(batch)))
            if label.source and label.source.was_named:
                _note_retired(connection, label, batch)


def _note_retired(connection: Connection, label: Label, ids: list[int]) -> None:
    """Have these receipts say that their source is retired.

    That is stored among the counters. No attempt is at work on a retired source to change those.
    """
    rows = []
    for id, stored in read(connection, ids).items():
        progress = receipt_progress(replace(stored, label=label))
        rows.append({"wanted_id": id, "counters": progress["counters"]})
    connection.execute(update(receipt).where(c.increment_id == bindparam("wanted_id")), rows)


def adopt(
    connection: Connection, control_guid: str, family: str, work_items: Iterable[str | None]
) -> None:
    """Give the target, and the receipts of these work items, to that control database."""
    connection.execute(update(owner).values(control_guid=control_guid))
    hashes = [digest(family, item) for item in work_items]
    for batch in batches(hashes):
        is_foreign = (c.family_hash.in_(batch), c.control_guid != control_guid)
        connection.execute(update(receipt).where(*is_foreign).values(control_guid=control_guid))


# Reading.


def read(connection: Connection, ids: Iterable[int]) -> dict[int, Receipt]:
    receipts = {}
    for batch in batches(ids):
        query = select(receipt).where(c.increment_id.in_(batch))
        for row in connection.execute(query).mappings():
            receipts[row["increment_id"]] = _read_receipt(row)
    return receipts


def generations(connection: Connection, ids: Iterable[int]) -> dict[int, int]:
    """Read the generation of each of these increments that has a receipt."""
    by_id = {}
    for batch in batches(ids):
        query = select(c.increment_id, c.generation).where(c.increment_id.in_(batch))
        for id, generation in connection.execute(query):
            by_id[id] = generation
    return by_id


def newest(connection: Connection, family: str, work_item: str | None) -> Receipt | None:
    """Read the receipt of the job's latest attempt to reach this target."""
    query = select(receipt).where(c.family_hash == digest(family, work_item))
    row = connection.execute(query.order_by(c.epoch.desc()).limit(1)).mappings().first()
    return _read_receipt(row) if row else None


def families(connection: Connection) -> set[str]:
    """Name the jobs that have receipts."""
    if server_of(connection).target.takes_any_text:
        return set(connection.scalars(select(c.family).distinct()))
    last_of_each = select(func.max(c.increment_id)).group_by(c.family_hash).correlate(None)
    return set(connection.scalars(select(c.family).where(c.increment_id.in_(last_of_each))))


def of_family(connection: Connection, family: str) -> list[Receipt]:
    """Read every receipt of a job and its steps, under all work items, oldest first."""
    query = select(receipt).where(might_equal(c.family, family, connection.dialect))
    candidates = map(_read_receipt, connection.execute(query.order_by(c.increment_id)).mappings())
    # The server may ignore case.
    return [candidate for candidate in candidates if candidate.label.family == family]


def highest_increment(connection: Connection) -> int:
    return connection.scalar(select(func.max(c.increment_id))) or 0


def highest_id(connection: Connection) -> int:
    """Find the highest number in any receipt that came from the counter."""
    columns: list[Any] = [c.increment_id, c.epoch, c.instance_id, c.scope_id, c.upstream_id]
    highest_of_each = connection.execute(select(*map(func.max, columns))).one()
    return max(id or 0 for id in highest_of_each)


def read_owner(connection: Connection) -> Owner | None:
    row = connection.execute(select(owner.c.control_guid, owner.c.format)).first()
    if row is None:
        return None
    control_guid, format = row
    return Owner(control_guid=control_guid, format=format)


# Creating the tables.


def tables_exist(connection: Connection) -> bool:
    return inspect(connection).has_table(owner.name, connection.schema_for_object(owner))


def create_tables(connection: Connection, control_guid: str) -> None:
    """Create the tables, and try them out. The owner's row comes last, to say that all is there."""
    server = server_of(connection)
    tables_and_indexes: list[Table | Index] = [*_all_tables(server), *receipt.indexes]
    for item in tables_and_indexes:
        server.target.create(connection, item)
    try_out(connection)
    row = {"id": 1, "control_guid": control_guid, "format": FORMAT}
    server.add_if_absent(connection, owner, row)


def try_out(connection: Connection) -> None:
    """Have the server show, with a receipt for trial, that it behaves as etlmanage needs."""
    row = {
        "increment_id": -1 - secrets.randbits(60),  # no increment's, and no other process's trial
        "epoch": 1,
        "written_at": now(),
        "control_guid": "trial",
        "family_hash": "trial",
        "family": "trial",
        "job": "trial",
    }
    server_of(connection).target.try_out(connection, receipt, row)


def tables_sql(backend: str) -> str:
    """Return the SQL that creates the tables, for a DBA to run where jobs may not."""
    server = server_named(backend)
    dialect = server.offline_dialect(backend)
    statements: list[Any] = [
        *map(CreateTable, _all_tables(server)),
        *map(CreateIndex, receipt.indexes),
    ]
    text = ""
    for statement in statements:
        sql = str(statement.compile(dialect=dialect)).strip()
        text += f"{sql};\n\n"
    return f"{text}-- Jobs need {rights_needed(server)}.\n"


def rights_needed(server: Server) -> str:
    """Say which rights a job needs on the tables."""
    own_tables = server.target.own_tables
    if not own_tables:
        return "SELECT, INSERT and UPDATE on both tables"
    deletes = "".join(f", and DELETE too on {table.name}" for table in own_tables)
    return f"SELECT, INSERT and UPDATE on these tables{deletes}"


def _all_tables(server: Server) -> list[Table]:
    return [*for_ddl(metadata).sorted_tables, *server.target.own_tables]


# Between a receipt and its row.


def _read_receipt(row: RowMapping) -> Receipt:
    return read_receipt(row, _read_source(row) if row["source"] else None)


def _read_source(row: RowMapping) -> SourceRecord:
    return SourceRecord(
        id=0,
        job_id=0,
        name=row["source"],
        kind=SourceKind(row["source_kind"]),
        start=read_bound(row["source_start"]),
        was_named=read_was_named(row, row["source"]),
        tracked_by=row["source_tracked_by"],
        timezone=row["source_timezone"],
        size=row["source_size"],
    )


def _new_row(new: Receipt) -> Values:
    """Return the values to insert. A column that would be zero or empty is left to its default."""
    state = {name: value for name, value in _state_values(new).items() if value}
    return {
        "increment_id": new.increment_id,
        "epoch": new.epoch,
        **_label_values(new.label),
        **piece_values(new.piece),
        **state,
    }


def _state_values(new: Receipt) -> Values:
    """Return the columns that change as the increment goes on."""
    return {
        "instance_id": new.instance_id,
        "generation": new.generation,
        "finished_epoch": new.finished_epoch,
        "outcome": new.outcome.value if new.outcome else None,
        "retracted": new.retracted,
        "shrink_generation": new.shrink_generation,
        **receipt_progress(new),
    }


def _label_values(label: Label) -> Values:
    """Return the columns that say whose the receipt is, without those that are NULL."""
    values = {
        "control_guid": label.control_guid,
        "family": label.family,
        "job": label.job,
        "work_item": label.work_item,
        "family_hash": digest(label.family, label.work_item),
    }
    if source := label.source:
        values.update(
            source_tracked_by=source.tracked_by,
            source_timezone=source.timezone,
            source_size=source.size,
            source=source.name,
            source_kind=source.kind.value,
            source_start=None if source.start is None else bound_text(source.start),
        )
    return {name: value for name, value in values.items() if value is not None}
