"""The stages of an import: checking the ids, making room for Talend's, and copying the runs."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from datetime import tzinfo
from functools import partial

from sqlalchemy import Connection

from etlmanage.control.base import Base
from etlmanage.control.talend import converting, statements
from etlmanage.control.talend.handovers import Handover, handovers_at, last_range_ends
from etlmanage.control.talend.reading import Row, TalendTables
from etlmanage.control.talend.statements import ImportedRun
from etlmanage.db import DatabaseSpec, Role, open_database
from etlmanage.errors import UsageError
from etlmanage.ledger import ids
from etlmanage.model import times
from etlmanage.model.frozen import frozen
from etlmanage.model.limits import MAX_INTEGER

HEADROOM = 1_000_000


@frozen
class Imported:
    added: int
    updated: int
    """Runs of an earlier import that have ended since, or that other options read differently."""
    next_id: int
    """No new instance or increment gets a lower id."""


class ImportTalendCommand(Base):
    def import_talend(
        self,
        url: DatabaseSpec,
        *,
        timezone: str | tzinfo,
        schema: str | None = None,
        ok_codes: Collection[int] = (),
        headroom: int = HEADROOM,
        status_table: str = "job_instance_status",
        counters_table: str = "job_instance_counters",
    ) -> Imported:
        """Copy Talend's runs and counters under their own ids. Run it again for newer ones.

        `timezone` is the zone of Talend's times, and `ok_codes` what meant success besides 0. New
        ids start `headroom` above Talend's, which leaves room for Talend jobs that still run.
        Raises UsageError, before anything is written, if one of the ids is taken.
        """
        zone = times.parse_zone(timezone)
        tables = TalendTables(
            open_database(url, Role.SOURCE),
            schema=schema,
            status_table=status_table,
            counters_table=counters_table,
        )
        self._database(create=True)
        highest_id = self._check_ids(tables, headroom)
        next_id = self._write(
            partial(_prepare, highest_id=highest_id, headroom=headroom, zone=zone)
        )
        added = updated = 0
        for batch in tables.batches():
            # Runs that Talend has begun since the check are left to the next import.
            rows = [row for row in batch if row["job_instance_id"] <= highest_id]
            if not rows:
                continue
            counters = tables.counters(rows)
            runs = [converting.to_run(row, counters, zone, ok_codes) for row in rows]
            new, changed = self._write(partial(_store, rows=rows, runs=runs))
            added += new
            updated += changed
        return Imported(added=added, updated=updated, next_id=next_id)

    def talend_handovers(self, timezone: str | tzinfo) -> Iterator[Handover]:
        """For each imported job and work item, the last successful run's range end."""
        zone = times.parse_zone(timezone)
        last_job_id = 0
        while range_ends := self._read(last_range_ends, after_job_id=last_job_id):
            for range_end in range_ends:
                yield from handovers_at(range_end, zone)
            last_job_id = range_ends[-1].job_id

    def _check_ids(self, tables: TalendTables, headroom: int) -> int:
        """Check that each of Talend's runs can keep its id. Returns the highest, or 0 if none."""
        highest_id = 0
        for rows in tables.batches("job_instance_id", "job_guid"):
            highest_id = rows[-1]["job_instance_id"]
            if highest_id + max(headroom, 0) >= MAX_INTEGER:
                raise UsageError(
                    f"Talend's id {highest_id} leaves no room for more ids in 64 bits. Nothing was "
                    "imported."
                )
            self._read(_refuse_taken_ids, rows)
        return highest_id


def _prepare(connection: Connection, *, highest_id: int, headroom: int, zone: tzinfo) -> int:
    """Raise the id counter above Talend's ids, and store Talend's zone. Returns the next id."""
    if highest_id:
        # Once jobs here draw ids above Talend's, the room below them is all that there is.
        is_above = ids.last_id(connection) > highest_id
        has_made_room = is_above and statements.has_imported_runs(connection)
        if not has_made_room:
            ids.raise_counter(connection, highest_id + max(headroom, 0))
    statements.set_zone(connection, list(converting.zone_offsets(zone)))
    return ids.last_id(connection) + 1


def _refuse_taken_ids(connection: Connection, rows: list[Row]) -> None:
    guids = {row["job_instance_id"]: row["job_guid"] for row in rows}
    if taken := statements.first_taken_id(connection, guids):
        id, holder = taken
        raise UsageError(
            f"Talend's instance {id} cannot keep its id, which here is {holder}. The import has "
            "stopped. Import into an empty control database, before any job runs on it."
        )


def _store(connection: Connection, *, rows: list[Row], runs: list[ImportedRun]) -> tuple[int, int]:
    _refuse_taken_ids(connection, rows)  # a job may have started before the counter was raised
    return statements.store(connection, runs)
