"""The table that windows with `db=` are cut from: where it is, its key, and its counts."""

from __future__ import annotations

import logging
import pickle
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from etlmanage.db import Database
from etlmanage.errors import DatabaseError, SourceError
from etlmanage.ledger.findings import Finding, Kind, accepting
from etlmanage.places import Place, Places
from etlmanage.records import SourceRecord
from etlmanage.sources import counting, recount
from etlmanage.sources.base import Run
from etlmanage.sources.columns import detached, table_of
from etlmanage.sources.horizon import consult

log = logging.getLogger("etlmanage")


class Tracked:
    """`column` is the tracked one, and `name` what stands for it in a query of the script's."""

    def __init__(self, database: Database, column: Any, name: Any, *, is_counted: bool) -> None:
        self.database, self.is_counted = database, is_counted
        self.column = detached(name)  # so that it cannot add a table to a query
        found: Any = sa.select(column).get_final_froms()[0]
        is_declared = isinstance(found, sa.Table)  # perhaps as the ORM annotates it
        self.table: Any = found.metadata.tables.get(found.key, found) if is_declared else found
        self.place: Place | None = None
        self._plain = column.name if table_of(column) is not None else None
        self._is_indexed = False
        self._notes: list[Any] = []
        self._began, self._spent = time.monotonic(), 0.0

    def __getstate__(self) -> dict[str, Any]:
        table = self.table
        if type(table) is sa.TableClause:
            table = sa.table(table.name, schema=table.schema)
        try:
            pickle.dumps(table)
        except Exception:  # a worker can do without, unless it calls read()
            table = None
        return {**vars(self), "table": table}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _began=time.monotonic())

    @cached_property
    def primary_key(self) -> list[str]:
        """Empty if it has none, or this user cannot see it."""
        if isinstance(self.table, sa.TableClause):
            with suppress(DatabaseError), consult(self.database) as probe:
                return probe.primary_key(self.table)
        return []

    def settings(self, run: Run, source: SourceRecord) -> dict[str, Any]:
        """What the source's row is to say. Raises SourceError if this is another database."""
        address = self.database.name
        if not self.is_counted:
            run.findings.close(_other_database(source))
            return {"address": address, "places": None, "recount_percent": None}
        self.place = place = self.database.place()
        places, job = Places.parse(source.places), run.ledger.job
        if places.is_other(place) and source.frontier != source.start:
            seen = _other_database(
                source,
                seen=str(place),
                message=f"Source {source.name!r} was read from {source.address}, and {address} "
                "is another database.",
                move="Point db= back. For another shard, pass a work_item. If the database has "
                f"moved there with all its rows: {accepting(job, source.name)}",
            )
            run.findings.stop(seen, SourceError)
        run.findings.close(_other_database(source))
        state = recount.State.of(source)
        self._is_indexed = state.is_indexed or self._has_index(is_told=state.is_indexed is False)
        state.is_indexed = self._is_indexed
        return {"address": address, "places": str(places.with_(place)), "recount": str(state)}

    def count_at_load(self, bounds: counting.Bounds) -> int | None:
        """None where counting has had its share of the run's time."""
        start = time.monotonic()
        left = recount.LEAST_LIMIT + recount.SHARE * (start - self._began) - self._spent
        if left <= 0:
            return None
        found = self.count([bounds], max(left, recount.LEAST_LIMIT))
        self._spent += time.monotonic() - start
        return found[0] if found else None

    def count(self, ranges: Sequence[counting.Bounds], seconds: float | None) -> list[int] | None:
        if self.table is None or not self.is_counted:
            return None
        how: Any = {"is_indexed": self._is_indexed, "seconds": seconds}
        # An audit looks afresh.
        how["notes"] = self._notes if seconds else []
        return counting.count(self.database, self.table, self.column, ranges, **how)

    def for_recount(
        self, bounds: Callable[[Any], counting.Bounds], is_after_a_row: Any, lookback: timedelta
    ) -> recount.Table:
        return recount.Table(
            count=lambda windows, seconds: self.count(list(map(bounds, windows)), seconds),
            begins_before_oldest_row=lambda window: not is_after_a_row(window),
            lookback=lookback,
        )

    def _has_index(self, *, is_told: bool) -> bool:
        """False where that cannot be told, as for a view or an expression."""
        if self._plain is None:
            return False
        with suppress(DatabaseError), self.database.connection() as connection:
            found = self.database.server.indexes(connection, self.table)
            if any(
                [one.lower() for one in names[:1]] == [self._plain.lower()]
                for names, _ in found or ()
            ):
                return True
            views = sa.inspect(connection).get_view_names
            if (
                found is not None
                and not is_told
                and self.table.name not in views(self.table.schema)
            ):
                log.warning(
                    "No index serves %s, so each window reads the whole table. Run: CREATE INDEX "
                    "%s_%s ON %s (%s)",
                    *(f"{self.table.fullname}.{self._plain}", self.table.name, self._plain),
                    *(self.table.fullname, self._plain),
                )
        return False


def _other_database(source: SourceRecord, **facts: Any) -> Finding:
    return Finding(kind=Kind.OTHER_DATABASE, job_id=source.job_id, source_id=source.id, **facts)
