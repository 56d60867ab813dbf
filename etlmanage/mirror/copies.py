"""A mirrored table as the target has it: whose it is, the DDL that it needs, and its hashes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import sqlalchemy as sa

from etlmanage.errors import UsageError
from etlmanage.mirror.hashes import HashFile
from etlmanage.mirror.tables import ROW_HASH, Holdings, MirroredTable
from etlmanage.model.frozen import frozen
from etlmanage.servers import verbatim
from etlmanage.servers.definitions import INCREMENT_ID
from etlmanage.servers.snapshots import NativeSnapshot, Relation, Totals
from etlmanage.targets.sql.own.records import Owner, TableRecord
from etlmanage.targets.sql.own.tables import INT64, OwnTable, Shape
from etlmanage.values.types import Family

_OWN_COLUMNS = (INCREMENT_ID, ROW_HASH)


@frozen
class Ownership:
    """What says that a table is this job's."""

    owner: Owner
    on_record: Holdings = Holdings()
    """The rows that the ledger has for it."""


@frozen
class Alteration:
    """What a table needs before it can take the source's rows."""

    record: TableRecord
    statements: Sequence[str] = ()
    reloads: bool = False
    """Whether the table's hashes then no longer stand for its rows, so that all are replaced."""
    is_needed: bool


class Copy(OwnTable):
    """The table as this connection sees it now."""

    def __init__(self, connection: sa.Connection, table: MirroredTable, source_server: str) -> None:
        super().__init__(connection, table.name, source_server)
        self._table = table

    # Its shape.

    def alteration(self, shape: Shape, ownership: Ownership) -> Alteration:
        """Work out the DDL. Raises UsageError if the table is not the job's, or cannot follow."""
        self.require_usable_names(list(shape.columns))
        if self.exists:
            self._require_own(ownership)
            return self._following(shape, ownership.owner)
        columns = {**self.declared(shape), **self._own_columns}
        definition = self.definition
        return Alteration(
            record=TableRecord(owner=ownership.owner, columns=list(shape.columns)),
            statements=[
                *definition.create_schema(),
                *definition.create(columns, self.key_for(shape)),
            ],
            is_needed=True,
        )

    def alter(self, alteration: Alteration) -> None:
        """Carry it out, in an order that leaves no doubt if only some of it commits."""
        if not self.exists:
            self.put_on_record(alteration.record)
        self.execute(alteration.statements)
        self.put_on_record(alteration.record)

    def dropped_columns(self, shape: Shape, excluded: Sequence[str]) -> list[str]:
        """Name the columns that were made for the source's, and that it no longer has."""
        in_source = set(map(self.folded, [*shape.columns, *excluded]))
        made = self.record.columns if self.record else ()
        return [name for name in made if self.field(name) and self.folded(name) not in in_source]

    @cached_property
    def _own_columns(self) -> dict[str, str]:
        return dict.fromkeys(_OWN_COLUMNS, self.definition.declare(INT64))

    def _require_own(self, ownership: Ownership) -> None:
        owner = self.record.owner if self.record else None
        if owner and owner.hash != ownership.owner.hash:
            raise UsageError(
                f"The table {self.name} is the mirror of {owner.label}, so it was not touched. "
                "Give this one another name or a target_schema. If that job is no longer run, drop "
                "the table."
            )
        has_own_columns = all(map(self.field, _OWN_COLUMNS))
        # Without a record, it is this source's if it has just the rows that the ledger has for it.
        on_record = ownership.on_record
        if has_own_columns and (owner or (on_record.rows and self.survey()[1] == on_record)):
            return
        raise UsageError(
            f"The target has a table {self.name} that is no mirror of this job's, so it was not "
            "touched. Give the mirror another name or a target_schema, exclude the table, or drop "
            "it."
        )

    def _following(self, shape: Shape, owner: Owner) -> Alteration:
        """Work out how a table that exists follows its source."""
        definition = self.definition
        key = self.key_for(shape)
        made = list(self.record.columns if self.record else filter(self.field, shape.columns))
        made_names = set(map(self.folded, made))
        added: dict[str, str] = {}
        retyped: dict[str, str] = {}
        widened = []
        reloads = False
        for name, sql in self.declared(shape).items():
            field = self.field(name)
            # Someone has dropped a column of the mirror's, or made one that the source has now.
            if (field is not None) != (self.folded(name) in made_names):
                reloads = True
            if self.folded(name) not in made_names:
                made.append(name)
            if field is None:
                added[name] = sql
                continue
            kind = shape.columns[name]
            has_no_type = (
                kind.family is Family.OTHER and not kind.sql and not definition.is_same_server
            )
            wider = self.widened(field, kind, is_key=field.name in key)
            if wider != definition.spelled(field) and not has_no_type:
                retyped[field.name] = sql
                if wider == sql:
                    widened.append(field.name)

        if retyped or definition.needs_reshape(key):
            self._require_reshapable(retyped)
            reloads = True
            statements = definition.reshape(added=added, retyped=retyped, widened=widened, key=key)
        else:
            statements = definition.add(added)
        if (
            reloads and not self.server.target.has_transactional_ddl
        ):  # so that they are reloaded after a kill
            statements.insert(0, f"UPDATE {definition.name} SET {ROW_HASH} = NULL")
        record = TableRecord(owner=owner, columns=made)
        is_needed = bool(statements) or record != self.record
        return Alteration(
            record=record, statements=statements, reloads=reloads, is_needed=is_needed
        )

    def _require_reshapable(self, retyped: dict[str, str]) -> None:
        if views := self.definition.views_on(retyped):
            changes = ", ".join(f"{name} to {sql}" for name, sql in retyped.items())
            raise UsageError(
                f"{self.name} must change {changes}, as its source has, and views prevent that: "
                f"{', '.join(views)}. Drop them, run again, and make them anew."
            )
        computed = [name for name, field in self.definition.fields.items() if field.is_computed]
        if computed and self.definition.is_rebuilt:
            raise UsageError(
                f"{self.name} must be made anew, since its source has another type or key, and "
                f"would lose its computed {', '.join(computed)}. Drop that, run again, and add it "
                "back."
            )

    def require_no_cascade(self) -> None:
        """Raise UsageError if deleting a row, as an update does too, would harm another table."""
        if children := self.definition.cascades_to():
            raise UsageError(
                f"A foreign key of {', '.join(children)} would delete or change rows there, since "
                f"a mirror deletes each row of {self.name} that has changed, and inserts it anew. "
                "Nothing was changed. Drop that foreign key."
            )

    def require_no_hidden_rows(self) -> None:
        """For a table that lacks rows. Raise UsageError if loading them might double them."""
        if self.definition.may_hide_rows():
            raise UsageError(
                f"{self.name} shows fewer rows than were written, and row-level security may be "
                "hiding them from this role. Nothing was changed. Let the role see them, as with: "
                f"ALTER TABLE {self.name} NO FORCE ROW LEVEL SECURITY"
            )

    # Its rows.

    def survey(self) -> tuple[Totals, Holdings]:
        """Read, in one scan, what the rows are and whose they are."""
        more = f"count({INCREMENT_ID}), sum({INCREMENT_ID})"
        aggregates = ", ".join([*self._snapshot.totals_sql(ROW_HASH), more])
        query = f"SELECT {aggregates} FROM {self.definition.name}"
        *totals, rows, id_sum = self.connection.exec_driver_sql(query).one()
        return self._snapshot.read_totals(totals), Holdings(rows=rows, id_sum=int(id_sum or 0))

    def totals_by_holder(self) -> dict[int | None, Totals]:
        aggregates = ", ".join(self._snapshot.totals_sql(ROW_HASH))
        query = f"SELECT {INCREMENT_ID}, {aggregates} FROM {self.definition.name} GROUP BY 1"
        rows = self.connection.exec_driver_sql(query)
        return {holder: self._snapshot.read_totals(totals) for holder, *totals in rows}

    def hashes(self) -> HashFile:
        """Read the hashes, of which a row that someone else has added may have none."""
        hash = sa.cast(sa.literal_column(ROW_HASH), sa.BigInteger).label(
            "h"
        )  # SQLite holds anything
        has_hash = verbatim.expression(f"{ROW_HASH} IS NOT NULL")
        query = self._snapshot.select(self.relation, hash).where(has_hash)
        return HashFile(self._snapshot.sorted_hashes(query))

    @property
    def relation(self) -> Relation:
        return Relation(schema=self.name.schema, name=self.name.name)

    @cached_property
    def _snapshot(self) -> NativeSnapshot:
        snapshot = self.server.snapshot(self.connection)
        assert isinstance(snapshot, NativeSnapshot)
        return snapshot
