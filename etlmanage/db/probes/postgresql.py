"""PostgreSQL as a source, for a role that has only SELECT. docs/horizon.md has the argument."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, func, select

from etlmanage.db.probes.base import (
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
_UNORDERED_SEQUENCES = f"""{_BEHIND}
    SELECT s.seqrelid::regclass::text FROM behind, pg_sequence s, pg_attribute a
    WHERE (a.attrelid, a.attname) = (behind.rel, behind.name)
      AND (s.seqcache > 1 OR s.seqincrement < 0) AND (
        EXISTS (SELECT FROM pg_depend d WHERE d.classid = 'pg_class'::regclass
          AND (d.objid, d.refobjid, d.refobjsubid) = (s.seqrelid, a.attrelid, a.attnum::int))
        OR EXISTS (SELECT FROM pg_attrdef f JOIN pg_depend d ON d.objid = f.oid
          WHERE d.classid = 'pg_attrdef'::regclass AND d.refobjid = s.seqrelid
            AND (f.adrelid, f.adnum) = (a.attrelid, a.attnum)))
"""


class ServerProbe(Probe):
    def clock(self) -> datetime:
        found: datetime = self.value(select(func.clock_timestamp()))
        return found

    def facts(self, column: ColumnElement[Any]) -> ColumnFacts:
        found = self.description(column)
        if found.type_code in _WHOLE or (found.type_code == _NUMERIC and not found.scale):
            return ColumnFacts(Shape.INTEGER)
        digits = found.precision if found.precision is not None else 6
        return ColumnFacts(_SHAPES.get(found.type_code, Shape.OTHER), fraction(digits))

    def check(self, column: ColumnElement[Any], *, ids: bool) -> None:
        if self.value(select(func.pg_is_in_recovery())):
            raise CannotTell("it is a replica, which does not show the primary's open transactions")
        for one in table_columns(column):
            assert one.table is not None
            table = self.connection.dialect.identifier_preparer.format_table(one.table)
            names = {"table": table, "column": one.name}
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
