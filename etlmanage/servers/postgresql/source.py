"""PostgreSQL as a source, for a role that has only SELECT. docs/horizon.md has the argument."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from sqlalchemy import Cast, ColumnClause, ColumnElement, TableClause, func, select
from sqlalchemy.sql.visitors import iterate

from etlmanage.servers.probe import (
    CannotTell,
    ColumnFacts,
    OpenWork,
    Probe,
    Shape,
    fraction,
    table_columns,
)

_SHAPES = {1184: Shape.AWARE, 1114: Shape.NAIVE, 1082: Shape.DATE}
_WHOLE = (20, 21, 23)
_NUMERIC = 1700
_DOUBLE = 701
_SCALE_BITS, _NEGATIVE_SCALE = 0x7FF, 0x400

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
_OPEN = """
    WITH locks AS (SELECT * FROM pg_locks)
    SELECT own.virtualxid, own.pid, a.usename, a.xact_start
    FROM locks own JOIN pg_stat_activity a ON a.pid = own.pid
    WHERE own.locktype = 'virtualxid' AND own.virtualxid = own.virtualtransaction
      AND own.pid <> pg_backend_pid() AND a.datname = current_database() AND a.usesysid IS NOT NULL
      AND (NOT %(ids)s OR EXISTS (
        SELECT FROM locks other WHERE other.virtualtransaction = own.virtualtransaction
          AND other.locktype <> 'virtualxid' AND other.mode <> 'AccessShareLock'))
"""
_PRIMARY_KEY = """
    SELECT attname FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid
    WHERE conrelid = to_regclass(%(table)s) AND contype = 'p' AND attnum = ANY (conkey)
    ORDER BY array_position(conkey, attnum)
"""
_PREPARED = (
    "SELECT transaction::text, gid FROM pg_prepared_xacts WHERE database = current_database()"
)
# The column, and those behind it: in partitions, and in whatever a view reads.
_BEHIND = """
    WITH RECURSIVE behind (rel, name) AS (
      SELECT to_regclass(%(table)s)::oid, %(column)s::name COLLATE "C"
      UNION SELECT step.* FROM behind, LATERAL (
        SELECT inhrelid, behind.name FROM pg_inherits WHERE inhparent = behind.rel
        UNION SELECT a.attrelid, a.attname FROM pg_rewrite r
        JOIN pg_depend d ON d.classid = 'pg_rewrite'::regclass AND d.objid = r.oid
        JOIN pg_attribute a ON (a.attrelid, a.attnum::int) = (d.refobjid, d.refobjsubid)
        WHERE r.ev_class = behind.rel AND r.ev_type = '1') step)
"""
_FED_FROM_ELSEWHERE = f"""{_BEHIND}
    SELECT rel::regclass::text FROM behind JOIN pg_class c ON c.oid = rel
    WHERE relkind IN ('f', 'm') OR EXISTS (SELECT FROM pg_subscription_rel WHERE srrelid = rel)
"""
_SEQUENCES = """
    FROM behind, pg_sequence s, pg_attribute a
    WHERE (a.attrelid, a.attname) = (behind.rel, behind.name) AND (
        EXISTS (SELECT FROM pg_depend d WHERE d.classid = 'pg_class'::regclass
          AND (d.objid, d.refobjid, d.refobjsubid) = (s.seqrelid, a.attrelid, a.attnum::int))
        OR EXISTS (SELECT FROM pg_attrdef f JOIN pg_depend d ON d.objid = f.oid
          WHERE d.classid = 'pg_attrdef'::regclass AND d.refobjid = s.seqrelid
            AND (f.adrelid, f.adnum) = (a.attrelid, a.attnum)))
"""
_UNORDERED_SEQUENCES = f"""{_BEHIND}
    SELECT s.seqrelid::regclass::text {_SEQUENCES} AND (s.seqcache > 1 OR s.seqincrement < 0)
"""
_LAST_ID = f"""{_BEHIND}
    SELECT min(CASE WHEN has_sequence_privilege(s.seqrelid, 'SELECT, USAGE')
               THEN pg_sequence_last_value(s.seqrelid) END) {_SEQUENCES}
"""


class ServerProbe(Probe):
    def clock(self) -> datetime:
        found: datetime = self.value(select(func.clock_timestamp()))
        return found

    def facts(self, column: ColumnElement[Any], *, numbers: bool) -> ColumnFacts:
        code = self.type_code(column)
        if code in _WHOLE:
            return ColumnFacts(Shape.INTEGER)
        if code in (_NUMERIC, _DOUBLE):
            whole = code == _NUMERIC and not self._has_scale(column)
            shape = Shape.INTEGER if whole else Shape.FRACTIONAL
            return ColumnFacts(shape, stray=self.not_finite(column))
        if code not in _SHAPES:
            return ColumnFacts(Shape.OTHER)
        # The coarsest of its parts. A cast may round, and the catalog does not know of it.
        rounds = any(isinstance(one, Cast) for one in iterate(column))
        digits = 0 if rounds else min(self._modifiers(column, list(_SHAPES)), default=6)
        return ColumnFacts(_SHAPES[code], fraction(digits), stray=self.not_finite(column))

    def primary_key(self, table: TableClause) -> list[str]:
        return [name for (name,) in self.rows(_PRIMARY_KEY, {"table": self._spelled(table)})]

    def next_id(self, column: ColumnClause[Any]) -> int | None:
        return next(
            (last + 1 for (last,) in self.rows(_LAST_ID, self._names(column)) if last), None
        )

    def is_standby(self) -> bool:
        return bool(self.value(select(func.pg_is_in_recovery())))

    def check(self, column: ColumnElement[Any], *, ids: bool) -> None:
        if self.is_standby():
            raise CannotTell("it is a replica, which does not show the primary's open transactions")
        for one in table_columns(column):
            names = self._names(one)
            if copies := self.rows(_FED_FROM_ELSEWHERE, names):
                raise CannotTell(
                    f"{copies[0][0]} is a replica or a copy, whose rows are written elsewhere"
                )
            if ids and (sequences := self.rows(_UNORDERED_SEQUENCES, names)):
                raise CannotTell(
                    f"the sequence {sequences[0][0]} is cached or descending, so a later "
                    "transaction can draw a lower id"
                )

    def open_work(self, *, ids: bool) -> list[OpenWork]:
        work = [
            OpenWork(token=f"{pid} {id}", description=f"pid {pid} of role {role}", began=began)
            for id, pid, role, began in self.rows(_OPEN, {"ids": ids})
        ]
        # Read second, because a transaction gives up its virtual id once it is prepared.
        return work + [
            OpenWork(token=f"prepared {id}", description=f"prepared transaction {name!r}", stage=1)
            for id, name in self.rows(_PREPARED)
        ]

    def _has_scale(self, column: ColumnElement[Any]) -> bool:
        declared = self._modifiers(column, [_NUMERIC]) if isinstance(column, ColumnClause) else []
        return any(0 < (one - 4) & _SCALE_BITS < _NEGATIVE_SCALE for one in declared)

    def _modifiers(self, column: ColumnElement[Any], types: list[int]) -> list[int]:
        asked = ({**self._names(one), "types": types} for one in table_columns(column))
        return [modifier for names in asked for (modifier,) in self.rows(_MODIFIER, names)]

    def _names(self, column: ColumnClause[Any]) -> dict[str, str]:
        assert column.table is not None
        return {"table": self._spelled(column.table), "column": column.name}

    def _spelled(self, table: Any) -> str:
        return self.connection.dialect.identifier_preparer.format_table(table).replace("%%", "%")
