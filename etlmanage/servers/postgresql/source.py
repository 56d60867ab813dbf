"""PostgreSQL as a source, for a role that has only SELECT. See docs/internals/horizon.md."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from sqlalchemy import Cast, ColumnClause, ColumnElement, TableClause, func, select
from sqlalchemy.sql.visitors import iterate

from etlmanage.servers.postgresql.connections import SNAPSHOT_NAME
from etlmanage.servers.postgresql.modifiers import numeric_scale
from etlmanage.servers.postgresql.names import qualified_name
from etlmanage.servers.probe import (
    CannotTell,
    ColumnFacts,
    OpenWork,
    Probe,
    Shape,
    resolution_of,
    table_columns,
)

# Types, by their oid.
_TIME_SHAPES = {
    1184: Shape.AWARE,  # timestamptz
    1114: Shape.NAIVE,  # timestamp
    1082: Shape.DATE,
}
_INTEGERS = (20, 21, 23)
_NUMERIC = 1700
_DOUBLE = 701

# A time's digits, or a numeric's precision and scale. A domain keeps them for its columns.
_MODIFIER = """
    WITH RECURSIVE declared (type, modifier) AS (
      SELECT atttypid, atttypmod FROM pg_attribute
      WHERE attrelid = to_regclass(%(table)s) AND attname = %(column)s
      UNION SELECT typbasetype, typtypmod FROM declared JOIN pg_type t ON t.oid = type
      WHERE typtype = 'd')
    SELECT modifier FROM declared WHERE modifier >= 0 AND type::int = ANY(%(types)s::int[])
"""

# Anyone may read pg_locks, and every transaction holds a lock on its own virtual id. Of
# pg_stat_activity all roles see the database and the user; xact_start only for their own sessions.
# Autovacuum has no user. nextval() holds RowExclusiveLock on its sequence until the end.
# A mirror's snapshot cannot write.
_OPEN_TRANSACTIONS = f"""
    WITH locks AS (SELECT * FROM pg_locks)
    SELECT own.virtualxid, own.pid, a.usename, a.xact_start
    FROM locks own JOIN pg_stat_activity a ON a.pid = own.pid
    WHERE own.locktype = 'virtualxid' AND own.virtualxid = own.virtualtransaction
      AND own.pid <> pg_backend_pid() AND a.datname = current_database() AND a.usesysid IS NOT NULL
      AND a.application_name IS DISTINCT FROM '{SNAPSHOT_NAME}'
      AND (NOT %(ids)s OR EXISTS (
        SELECT FROM locks other WHERE other.virtualtransaction = own.virtualtransaction
          AND other.locktype <> 'virtualxid' AND other.mode <> 'AccessShareLock'))
"""
_PRIMARY_KEY = """
    SELECT attname FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid
    WHERE conrelid = to_regclass(%(table)s) AND contype = 'p' AND attnum = ANY (conkey)
    ORDER BY array_position(conkey, attnum)
"""
_PREPARED_TRANSACTIONS = (
    "SELECT transaction::text, gid FROM pg_prepared_xacts WHERE database = current_database()"
)
# The column, and those behind it: in partitions, and in whatever a view reads.
_WITH_COLUMNS_BEHIND = """
    WITH RECURSIVE behind (rel, name) AS (
      SELECT to_regclass(%(table)s)::oid, %(column)s::name COLLATE "C"
      UNION SELECT step.* FROM behind, LATERAL (
        SELECT inhrelid, behind.name FROM pg_inherits WHERE inhparent = behind.rel
        UNION SELECT a.attrelid, a.attname FROM pg_rewrite r
        JOIN pg_depend d ON d.classid = 'pg_rewrite'::regclass AND d.objid = r.oid
        JOIN pg_attribute a ON (a.attrelid, a.attnum::int) = (d.refobjid, d.refobjsubid)
        WHERE r.ev_class = behind.rel AND r.ev_type = '1') step)
"""
_FED_FROM_ELSEWHERE = f"""{_WITH_COLUMNS_BEHIND}
    SELECT rel::regclass::text FROM behind JOIN pg_class c ON c.oid = rel
    WHERE relkind IN ('f', 'm') OR EXISTS (SELECT FROM pg_subscription_rel WHERE srrelid = rel)
"""
# The sequences that those columns own, or draw their defaults from.
_FROM_SEQUENCES = """
    FROM behind, pg_sequence s, pg_attribute a
    WHERE (a.attrelid, a.attname) = (behind.rel, behind.name) AND (
        EXISTS (SELECT FROM pg_depend d WHERE d.classid = 'pg_class'::regclass
          AND (d.objid, d.refobjid, d.refobjsubid) = (s.seqrelid, a.attrelid, a.attnum::int))
        OR EXISTS (SELECT FROM pg_attrdef f JOIN pg_depend d ON d.objid = f.oid
          WHERE d.classid = 'pg_attrdef'::regclass AND d.refobjid = s.seqrelid
            AND (f.adrelid, f.adnum) = (a.attrelid, a.attnum)))
"""
_UNORDERED_SEQUENCES = f"""{_WITH_COLUMNS_BEHIND}
    SELECT s.seqrelid::regclass::text {_FROM_SEQUENCES} AND (s.seqcache > 1 OR s.seqincrement < 0)
"""
_LAST_ID = f"""{_WITH_COLUMNS_BEHIND}
    SELECT min(CASE WHEN has_sequence_privilege(s.seqrelid, 'SELECT, USAGE')
               THEN pg_sequence_last_value(s.seqrelid) END) {_FROM_SEQUENCES}
"""


class PostgresProbe(Probe):
    def clock(self) -> datetime:
        now: datetime = self.value(select(func.clock_timestamp()))
        return now

    def facts(self, column: ColumnElement[Any], *, numbers: bool) -> ColumnFacts:
        oid = self.type_code(column)
        if oid in _INTEGERS:
            return ColumnFacts(shape=Shape.INTEGER)
        if oid in (_NUMERIC, _DOUBLE):
            is_whole = oid == _NUMERIC and not self._has_scale(column)
            shape = Shape.INTEGER if is_whole else Shape.FRACTIONAL
            return ColumnFacts(shape=shape, stray=self.not_finite(column))
        if oid in _TIME_SHAPES:
            return ColumnFacts(
                shape=_TIME_SHAPES[oid],
                resolution=resolution_of(self._second_digits(column)),
                stray=self.not_finite(column),
            )
        return ColumnFacts(shape=Shape.OTHER)

    def primary_key(self, table: TableClause) -> list[str]:
        rows = self.rows(_PRIMARY_KEY, {"table": qualified_name(self.connection, table)})
        return [name for (name,) in rows]

    def next_id(self, column: ColumnClause[Any]) -> int | None:
        [(last_id,)] = self.rows(_LAST_ID, self._parameters_for(column))
        return last_id + 1 if last_id else None

    def is_standby(self) -> bool:
        return bool(self.value(select(func.pg_is_in_recovery())))

    def check_horizon_is_visible(self, column: ColumnElement[Any], *, ids: bool) -> None:
        if self.is_standby():
            raise CannotTell("it is a replica, which does not show the primary's open transactions")
        for table_column in table_columns(column):
            self._check_written_here(table_column)
            if ids:
                self._check_ids_ascend(table_column)

    def _check_written_here(self, column: ColumnClause[Any]) -> None:
        copies = self.rows(_FED_FROM_ELSEWHERE, self._parameters_for(column))
        if copies:
            (table,) = copies[0]
            raise CannotTell(f"{table} is a replica or a copy, whose rows are written elsewhere")

    def _check_ids_ascend(self, column: ColumnClause[Any]) -> None:
        sequences = self.rows(_UNORDERED_SEQUENCES, self._parameters_for(column))
        if sequences:
            (sequence,) = sequences[0]
            raise CannotTell(
                f"the sequence {sequence} is cached or descending, so a later "
                "transaction can draw a lower id"
            )

    def open_work(self, *, ids: bool) -> list[OpenWork]:
        running = [
            OpenWork(
                token=f"{pid} {virtual_id}", description=f"pid {pid} of role {role}", began=began
            )
            for virtual_id, pid, role, began in self.rows(_OPEN_TRANSACTIONS, {"ids": ids})
        ]
        # Read second, because a transaction gives up its virtual id once it is prepared.
        prepared = [
            OpenWork(token=f"prepared {xid}", description=f"prepared transaction {name!r}", stage=1)
            for xid, name in self.rows(_PREPARED_TRANSACTIONS)
        ]
        return running + prepared

    def _second_digits(self, column: ColumnElement[Any]) -> int:
        """Count the digits after a time's second. An expression has those of its coarsest part."""
        if any(isinstance(element, Cast) for element in iterate(column)):
            return 0  # a cast may round, and the catalog does not know of it
        return min(self._modifiers(column, list(_TIME_SHAPES)), default=6)

    def _has_scale(self, column: ColumnElement[Any]) -> bool:
        """Whether a numeric column is declared with digits after the point."""
        if not isinstance(column, ColumnClause):
            return False
        return any(numeric_scale(modifier) > 0 for modifier in self._modifiers(column, [_NUMERIC]))

    def _modifiers(self, column: ColumnElement[Any], oids: list[int]) -> list[int]:
        """List the declared modifiers of an expression's columns that have one of these types."""
        modifiers: list[int] = []
        for table_column in table_columns(column):
            parameters = {**self._parameters_for(table_column), "types": oids}
            modifiers += [modifier for (modifier,) in self.rows(_MODIFIER, parameters)]
        return modifiers

    def _parameters_for(self, column: ColumnClause[Any]) -> dict[str, str]:
        assert column.table is not None
        return {"table": qualified_name(self.connection, column.table), "column": column.name}
