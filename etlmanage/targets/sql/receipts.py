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

from etlmanage.db.types import AnyLongText, AnyText, LongText, UtcTime, for_ddl, is_about, now
from etlmanage.ledger.rows import (
    Values,
    piece_values,
    read_bound,
    read_piece,
    read_progress,
    read_was_named,
    receipt_progress,
)
from etlmanage.ledger.schema.tables import Hash, number, piece_columns, progress_columns
from etlmanage.model.batches import batches
from etlmanage.model.encoding import digest
from etlmanage.model.records import (
    IncrementStatus,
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
for _column in c:
    if isinstance(_column.type, Text):
        _column.type = AnyLongText() if isinstance(_column.type, LongText) else AnyText()

_LABEL = ("control_guid", "family", "job", "work_item")
_SETTINGS = ("tracked_by", "timezone", "size")
_INSERT = insert(receipt).values(written_at=now())
_WRITE = (
    update(receipt)
    .where(c.increment_id == bindparam("me"), c.epoch == bindparam("my_epoch"))
    .values(written_at=now())
)


def _receipt(row: RowMapping) -> Receipt:
    source = row["source"] and SourceRecord(
        id=0,
        job_id=0,
        name=row["source"],
        kind=SourceKind(row["source_kind"]),
        start=read_bound(row["source_start"]),
        was_named=read_was_named(row, row["source"]),
        **{name: row[f"source_{name}"] for name in _SETTINGS},
    )
    plain = ("increment_id", "epoch", "instance_id", "generation", "finished_epoch")
    return Receipt(
        **{name: row[name] for name in (*plain, "retracted", "shrink_generation")},
        outcome=IncrementStatus(row["outcome"]) if row["outcome"] else None,
        piece=read_piece(row),
        progress=read_progress(row),
        label=Label(**{name: row[name] for name in _LABEL}, source=source),
    )


def _label_values(label: Label) -> Values:
    values = {name: getattr(label, name) for name in _LABEL}
    values["family_hash"] = digest(label.family, label.work_item)
    if source := label.source:
        values.update(
            {f"source_{name}": getattr(source, name) for name in _SETTINGS},
            source=source.name,
            source_kind=source.kind.value,
            source_start=None if source.start is None else bound_text(source.start),
        )
    return {name: value for name, value in values.items() if value is not None}


def _values(of: Receipt) -> Values:
    return {
        "instance_id": of.instance_id,
        "generation": of.generation,
        "finished_epoch": of.finished_epoch,
        "outcome": of.outcome and of.outcome.value,
        "retracted": of.retracted,
        "shrink_generation": of.shrink_generation,
        **receipt_progress(of),
    }


def _new_row(of: Receipt) -> Values:
    state = {name: value for name, value in _values(of).items() if value}
    keys = {"increment_id": of.increment_id, "epoch": of.epoch}
    return {**keys, **_label_values(of.label), **piece_values(of.piece), **state}


def write(connection: Connection, new: Receipt, *, exists: bool) -> bool:
    """False if a later attempt has taken the increment over; the transaction must then end."""
    if exists:
        key = {"me": new.increment_id, "my_epoch": new.epoch}
        result = connection.execute(_WRITE, {**piece_values(new.piece), **_values(new), **key})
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
    server, row = server_of(connection), {**_new_row(blank), "written_at": now()}
    server.target.add_if_absent(connection, server, receipt, row)
    mine = c.increment_id == blank.increment_id
    connection.execute(update(receipt).where(mine, c.epoch < blank.epoch).values(epoch=blank.epoch))
    return read(connection, [blank.increment_id])[blank.increment_id]


def read(connection: Connection, ids: Iterable[int]) -> dict[int, Receipt]:
    found = (
        _receipt(row)
        for batch in batches(ids)
        for row in connection.execute(select(receipt).where(c.increment_id.in_(batch))).mappings()
    )
    return {one.increment_id: one for one in found}


def generations(connection: Connection, ids: Iterable[int]) -> dict[int, int]:
    found = select(c.increment_id, c.generation)
    rows = (connection.execute(found.where(c.increment_id.in_(some))) for some in batches(ids))
    return {id: generation for some in rows for id, generation in some}


def newest(connection: Connection, family: str, work_item: str | None) -> Receipt | None:
    """The receipt of the job's latest attempt to reach this target."""
    query = select(receipt).where(c.family_hash == digest(family, work_item))
    row = connection.execute(query.order_by(c.epoch.desc()).limit(1)).mappings().first()
    return _receipt(row) if row else None


def families(connection: Connection) -> set[str]:
    if server_of(connection).target.takes_any_text:
        return set(connection.scalars(select(c.family).distinct()))
    one_each = select(func.max(c.increment_id)).group_by(c.family_hash).correlate(None)
    return set(connection.scalars(select(c.family).where(c.increment_id.in_(one_each))))


def of_family(connection: Connection, family: str) -> list[Receipt]:
    """Every receipt of a job and its steps, under all work items, oldest first."""
    query = select(receipt).where(is_about(c.family, family, connection.dialect))
    found = map(_receipt, connection.execute(query.order_by(c.increment_id)).mappings())
    return [one for one in found if one.label.family == family]  # the server may ignore case


def highest_increment(connection: Connection) -> int:
    return connection.scalar(select(func.max(c.increment_id))) or 0


def highest_id(connection: Connection) -> int:
    """The highest number in any receipt that came from the counter."""
    ids: list[Any] = [c.increment_id, c.epoch, c.instance_id, c.scope_id, c.upstream_id]
    return max(id or 0 for id in connection.execute(select(*map(func.max, ids))).one())


def read_owner(connection: Connection) -> tuple[str, int] | None:
    row = connection.execute(select(owner.c.control_guid, owner.c.format)).first()
    return (row[0], row[1]) if row else None


def are_there(connection: Connection) -> bool:
    return inspect(connection).has_table(owner.name, connection.schema_for_object(owner))


def create_tables(connection: Connection, control_guid: str) -> None:
    """The owner's row comes last: where it is, the rest is complete."""
    server = server_of(connection)
    items: list[Table | Index] = [*_tables(server), *receipt.indexes]
    for item in items:
        server.target.create(connection, item)
    try_out(connection)
    row = {"id": 1, "control_guid": control_guid, "format": FORMAT}
    server.target.add_if_absent(connection, server, owner, row)


def try_out(connection: Connection) -> None:
    """With an id that no increment has, and no other process's trial."""
    names = dict.fromkeys(("control_guid", "family_hash", "family", "job"), "trial")
    row = {"increment_id": -1 - secrets.randbits(60), "epoch": 1, "written_at": now(), **names}
    server_of(connection).target.try_out(connection, receipt, row)


def tables_sql(backend: str) -> str:
    """For a DBA, where jobs may not create tables."""
    server = server_named(backend)
    dialect = server.offline_dialect(backend)
    statements: list[Any] = [*map(CreateTable, _tables(server)), *map(CreateIndex, receipt.indexes)]
    text = "".join(f"{str(one.compile(dialect=dialect)).strip()};\n\n" for one in statements)
    return f"{text}-- Jobs need {rights(server)}.\n"


def rights(server: Server) -> str:
    own = "".join(f", and DELETE too on {one.name}" for one in server.target.own_tables)
    return f"SELECT, INSERT and UPDATE on {'these' if own else 'both'} tables{own}"


def _tables(server: Server) -> list[Table]:
    return [*for_ddl(metadata).sorted_tables, *server.target.own_tables]


def relabel(connection: Connection, labels: Mapping[int, Label]) -> None:
    alike: dict[Label, list[int]] = defaultdict(list)
    for id, label in labels.items():
        alike[label].append(id)
    for label, ids in alike.items():
        names = update(receipt).values({"work_item": None, **_label_values(label)})
        for some in batches(ids):
            connection.execute(names.where(c.increment_id.in_(some)))
            if label.source and label.source.was_named:
                _note_retired(connection, label, some)


def _note_retired(connection: Connection, label: Label, ids: list[int]) -> None:
    """That lies among the counters. No attempt is at work on a retired source to change those."""
    rows = [
        {"me": id, "counters": receipt_progress(replace(found, label=label))["counters"]}
        for id, found in read(connection, ids).items()
    ]
    connection.execute(update(receipt).where(c.increment_id == bindparam("me")), rows)


def adopt(
    connection: Connection, control_guid: str, family: str, work_items: Iterable[str | None]
) -> None:
    connection.execute(update(owner).values(control_guid=control_guid))
    hashes = [digest(family, item) for item in work_items]
    for some in batches(hashes):
        foreign = (c.family_hash.in_(some), c.control_guid != control_guid)
        connection.execute(update(receipt).where(*foreign).values(control_guid=control_guid))
