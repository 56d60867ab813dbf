"""Getting a table ready for a plain copy: what is changed, and in which transaction."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from datetime import timezone
from functools import cached_property, partial
from typing import Protocol

import sqlalchemy as sa

from etlmanage.db import Database, Fault
from etlmanage.errors import DatabaseError, Locked, RowsRefused, UsageError
from etlmanage.model.frozen import frozen
from etlmanage.servers.definitions import INCREMENT_ID
from etlmanage.targets.base_write import Assignment, CopiedTable, NotToBeCreated
from etlmanage.targets.sql import tables
from etlmanage.targets.sql.destination import Destination, NoSuchTable
from etlmanage.targets.sql.own.copies import Change, CopyTable
from etlmanage.targets.sql.own.tables import DDL_WAIT, Shape, commit_ddl
from etlmanage.targets.sql.transactions import Load
from etlmanage.targets.table_names import TableName
from etlmanage.values.rules import WriteRules
from etlmanage.values.types import Family

log = logging.getLogger("etlmanage")


class Writing(Protocol):
    """What is needed of the attempt's write."""

    assignment: Assignment

    def use_load(self) -> Load: ...
    def can_pause(self) -> bool: ...
    def paused(self) -> AbstractContextManager[None]: ...


@frozen
class Ready:
    """A table that is ready for the rows."""

    is_own: bool = False
    """Whether etlmanage has chosen its types."""
    never_rounded: Sequence[str] = ()
    """Its decimals with fewer places than the source may give."""
    is_lasting: bool = True
    """False if a rollback would undo its change."""

    def rules(self, given: WriteRules) -> WriteRules:
        if not self.is_own:
            return given
        zone = (
            given.timezone or timezone.utc
        )  # for an instant, where the target has no type for one
        return replace(given, timezone=zone, undeclared=self.never_rounded)


def prepare(
    write: Writing, database: Database, name: TableName, copied: CopiedTable, rules: WriteRules
) -> WriteRules:
    """See `Write.prepare_copy`. Source and table are compared once in a run."""
    record = write.assignment.record
    key = (record.instance_id, record.source_id, name, *copied.columns)
    known: dict[object, Ready] = database.facts.setdefault("ready", {})
    ready = known.get(key) or _Follower(write, database, name, copied, rules).get_ready()
    if ready.is_lasting:
        known[key] = ready
    return ready.rules(rules)


class _Follower:
    """Compares one table with the rows of a plain copy, and makes or changes it if it may."""

    def __init__(
        self,
        write: Writing,
        database: Database,
        name: TableName,
        copied: CopiedTable,
        rules: WriteRules,
    ) -> None:
        self._write = write
        self._database = database
        self._name = name
        self._copied = copied
        self._rules = rules
        self._statements = ""
        """The DDL that was last tried, for a message."""

    def get_ready(self) -> Ready:
        load = self._write.use_load()
        load.connection.require_transaction()
        try:
            destination = Destination.of(load, self._name)
        except NoSuchTable:
            if not self._may_create(load):
                raise
            destination = None
        if destination is None:
            return self._change(exists=False)
        if self._database.server.target.makes_tables:
            with load.unguarded() as connection:
                table = CopyTable(connection, destination.name, self._copied.server)
                table.definition.fields = destination.inserter.fields  # which saves reading them
                table.require_no_mirror()
                is_marked = table.definition.is_marked()
            if is_marked:
                return self._follow(destination, table)
        self._require_columns(destination)
        return Ready()

    @cached_property
    def _shape(self) -> Shape:
        types = self._copied.read_types()
        columns = {name: kind for name, kind in types.items() if name.lower() != INCREMENT_ID}
        shape = Shape(columns=columns, key=())
        key = [shape.spelling(name) for name in self._copied.primary_key]
        return replace(shape, key=key) if set(key) <= set(columns) else shape

    def _may_create(self, load: Load) -> bool:
        is_in_other_database = "." in (self._name.schema or "")
        if is_in_other_database or not self._database.server.target.makes_tables:
            return False
        with load.unguarded() as connection:
            return not CopyTable(connection, self._name, self._copied.server).is_led_elsewhere

    def _follow(self, destination: Destination, table: CopyTable) -> Ready:
        shape = self._shape
        if (columns := table.gaining_zone(shape)) and not self._rules.timezone:
            raise RowsRefused(
                f"{table.name} has instants in {', '.join(columns)}, where the source now has "
                "times without a zone. Say which zone they are in: write(..., timezone=)."
            )
        if table.differs_from(shape):
            with destination.load.unguarded():
                is_led_elsewhere = table.is_led_elsewhere
            if not is_led_elsewhere:
                return self._change(exists=True)
        return self._ready(destination)

    def _ready(self, destination: Destination) -> Ready:
        """Describe a table of etlmanage's that has got all the changes it can."""
        self._require_columns(destination)
        never_rounded = []
        for name, kind in self._shape.columns.items():
            column = destination.field(name)
            has_more_places = kind.scale is None or kind.scale > (column.type.scale or 0)
            if column.type.family is Family.DECIMAL and has_more_places:
                never_rounded.append(column.name)
        return Ready(is_own=True, never_rounded=never_rounded)

    def _require_columns(self, destination: Destination) -> None:
        """Raise RowsRefused, with the statements, if a table that stays as it is lacks columns."""
        if lacking := [name for name in self._copied.columns if not destination.has(name)]:
            columns = self._shape.columns
            kinds = {name: columns.get(self._shape.spelling(name)) for name in lacking}
            raise destination.lacks(kinds, self._copied.server)

    # In which transaction.

    def _change(self, *, exists: bool) -> Ready:
        """Commit the DDL apart from the rows if that can be done, so that its locks are brief."""
        database = self._database
        # A file has one writer, and the transaction may have locked a table that exists.
        would_wait_for_itself = bool(database.path) or exists
        is_lasting = True
        if self._write.can_pause():
            with self._write.paused(), self._explaining():
                commit_ddl(database, self._carry_out)
        elif would_wait_for_itself and database.server.target.has_transactional_ddl:
            self._change_with_rows()
            is_lasting = False
        else:
            with self._explaining():  # in one try, since the lock in its way may be this job's
                commit_ddl(database, self._carry_out, wait=0)
        load = self._write.use_load()
        load.connection.destinations.clear()
        return replace(self._ready(Destination.of(load, self._name)), is_lasting=is_lasting)

    def _change_with_rows(self) -> None:
        with self._explaining(), self._write.use_load().unguarded() as connection:

            def lock(statement: str) -> None:
                with connection.begin_nested():
                    connection.exec_driver_sql(statement)

            for statement in self._table(connection).definition.lock():
                self._database.retry(partial(lock, statement), outage=0, lock=DDL_WAIT)
            self._carry_out(connection)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Give the statements with an error, so that someone else can run them."""
        try:
            yield
        except DatabaseError as error:
            fault = self._database.fault(error)
            if not self._statements or fault is Fault.OUTAGE:
                raise
            reason = Database.reason(error.__context__ or error)
            facts = f"Cannot make {self._name} ready for its source's rows ({reason})."
            if fault is Fault.LOCKED:
                raise Locked(
                    f"{facts} A transaction is using it, perhaps this job's own. When that has "
                    f"ended, run: {self._statements}"
                ) from None
            move = "Adapt and run"
            if fault in (Fault.NO_RIGHT, Fault.NO_LOGIN):
                move = "Give this user the right to, or have a DBA run"
            raise DatabaseError(f"{facts} {move}: {self._statements}") from None

    # What is changed.

    def _table(self, connection: sa.Connection) -> CopyTable:
        name = tables.find(connection, self._name) or self._name
        return CopyTable(connection, name, self._copied.server)

    def _carry_out(self, connection: sa.Connection) -> None:
        """Look at the table anew, since another job may have been faster, and change it."""
        table = self._table(connection)
        if not table.exists:
            change = self._creation(table)
        elif table.is_on_record and table.definition.is_marked():
            change = table.alteration(self._shape)
        else:
            table.require_no_mirror()
            return
        for column, obstacle in change.obstacles.items():
            log.warning(
                "%s.%s is narrower than its source's column, and stays so, because %s. A value "
                "that does not fit will be refused.",
                table.name,
                column,
                obstacle,
            )
        if change.statements:
            self._statements = table.as_text(change)
            table.put_on_record(change.record)  # first, where each statement commits
            table.execute(change.statements)
            log.info("For the source's rows: %s", self._statements)

    def _creation(self, table: CopyTable) -> Change:
        change = table.creation(self._shape, self._rules.key)
        self._statements = table.as_text(change)
        try:
            self._copied.before_creating(table.is_on_record)
        except NotToBeCreated as refusal:
            raise UsageError(
                f"The table {self._name} is not in {self._database}. {refusal} Or create it: "
                f"{self._statements}"
            ) from None
        return change
