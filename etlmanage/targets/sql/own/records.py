"""`etl_table`: the target's record of the tables that etlmanage has made there, and for whom."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from sqlalchemy import Column, Connection, MetaData, Table, delete, insert, inspect, select, update

from etlmanage.db.types import AnyLongText, AnyText, for_ddl
from etlmanage.ledger.schema.tables import Hash
from etlmanage.model.encoding import digest
from etlmanage.model.frozen import frozen
from etlmanage.model.records import Label, job_label
from etlmanage.secrets.masking import mask
from etlmanage.servers import server_of
from etlmanage.targets.sql import receipts

_metadata = MetaData()

table = Table(
    "etl_table",
    _metadata,
    Column("name_hash", Hash, primary_key=True),
    Column("name", AnyText(), nullable=False),
    Column("owner_hash", Hash),  # NULL for the table of a plain copy, which jobs may share
    Column("owner", AnyText()),
    Column("columns", AnyLongText(), nullable=False),
)
c = table.c


@frozen
class Owner:
    """The job or step, with its work item, whose mirror a table is."""

    hash: str
    label: str

    @classmethod
    def named(cls, job: str, work_item: str | None) -> Owner:
        return cls(hash=digest(job, work_item), label=mask(job_label(job, work_item)))


@frozen
class TableRecord:
    owner: Owner | None
    columns: Sequence[str]
    """The columns that etlmanage has made for the source's. The others are the user's."""


def read(connection: Connection, name_hash: str) -> TableRecord | None:
    if not _exists(connection):
        return None
    query = select(c.owner_hash, c.owner, c["columns"]).where(c.name_hash == name_hash)
    row = connection.execute(query).first()
    if row is None:
        return None
    owner_hash, label, columns = row
    owner = Owner(hash=owner_hash, label=label) if owner_hash else None
    return TableRecord(owner=owner, columns=json.loads(columns))


def write(connection: Connection, name_hash: str, name: str, record: TableRecord) -> None:
    server_of(connection).target.create(connection, for_ddl(_metadata).tables[table.name])
    connection.execute(delete(table).where(c.name_hash == name_hash))
    row = {"name_hash": name_hash, "name": name, "columns": json.dumps(list(record.columns))}
    if record.owner:
        row.update(owner_hash=record.owner.hash, owner=record.owner.label)
    connection.execute(insert(table), row)


def follow_rename(connection: Connection, labels: Mapping[int, Label]) -> None:
    """Give the tables of renamed jobs their new names. Call it before the receipts get theirs."""
    if not server_of(connection).target.makes_tables or not _exists(connection):
        return
    id_by_owner = {Owner.named(label.job, label.work_item): id for id, label in labels.items()}
    samples = receipts.read(connection, id_by_owner.values())
    for new, id in id_by_owner.items():
        old = Owner.named(samples[id].label.job, samples[id].label.work_item)
        of_old_owner = update(table).where(c.owner_hash == old.hash)
        connection.execute(of_old_owner.values(owner_hash=new.hash, owner=new.label))


def _exists(connection: Connection) -> bool:
    return inspect(connection).has_table(table.name, connection.schema_for_object(table))
