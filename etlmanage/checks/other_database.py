"""`other_database`: a URL leads to another database than the job has used before."""

from __future__ import annotations

from collections.abc import Sequence

from etlmanage.checks.common.base import Check, is_windows
from etlmanage.db import Database
from etlmanage.errors import LedgerMismatch, SourceError
from etlmanage.ledger import increments, jobs
from etlmanage.ledger.findings import Finding, Kind, accept_command
from etlmanage.model.places import Place, Places
from etlmanage.model.records import SourceRecord
from etlmanage.runtime.recovery import reconcile_command
from etlmanage.sources.base import Source

_MOVED_FILE = "moved file"
"""As `seen`, it stands for every file that comes when the one before is gone."""


class OtherDatabase(Check):
    kind = Kind.OTHER_DATABASE

    def before_recovery(self, *, has_receipts: bool) -> None:
        """Stop if the target is another database."""
        if not has_receipts:
            return
        job = self.ledger.job
        target = self.run.output.target
        place = target.place()
        places = Places.parse(job.places)
        # The receipts, which are read next, show whether a file that may have moved is the same.
        if not place or not places.is_other(place) or places.may_have_moved_to(place):
            self.findings.close(self.finding())
            return
        finding = self.finding(
            seen=str(place),
            message=f"The target {target.name} is another database than the one that "
            f"{job.label} has loaded, such as a copy of it.",
            move="Point target= back, and give a copy a control database of its own. If the target "
            f"has moved there with all its rows: {accept_command(job, kind=self.kind)}. If it may "
            f"lack some: {reconcile_command(self.run.claims)}",
        )
        self.findings.stop(finding, LedgerMismatch)

    def after_recovery(self) -> None:
        """Put the target's place on record."""
        job = self.ledger.job
        place = self.run.output.target.place()
        if not place:
            return
        stored = str(Places.parse(job.places).with_place(place))
        if stored != job.places:
            self.ledger.write(jobs.change, job.id, places=stored)
            self.findings.close(self.finding())

    def before_opening(self, source: Source) -> None:
        """Stop if the source is in another database, and put its place on record."""
        if not is_windows(source) or source.tracked is None:
            return
        record = source.record
        address = source.tracked.database.name
        places = Places.parse(record.places)
        place = source.tracked.place
        has_windows = record.frontier != record.start
        if place and places.is_other(place) and has_windows:
            self.findings.stop(self._other_source(record, address, place), SourceError)
        self._close_unless_for_later_files(record)
        stored = str(places.with_place(place)) if place else None
        source.change_if_different(self.run, address=address, places=stored)

    def before_mirroring(self, database: Database, sources: Sequence[SourceRecord]) -> None:
        """Stop if tables were mirrored from another database. One finding speaks for them all."""
        place = database.place()
        moved = [record for record in sources if Places.parse(record.places).is_other(place)]
        loaded = (record for record in moved if self.ledger.read(increments.has_any, record))
        first = next(loaded, None)
        if first:
            self.findings.stop(self._other_source(first, database.name, place), SourceError)
        for record in sources:
            if record is not first:  # an accept must last until the new place is on record
                self._close_unless_for_later_files(record)

    def _close_unless_for_later_files(self, record: SourceRecord) -> None:
        known = self.findings.get(self.finding(record))
        covers_later_files = known and known.accepted_at and known.seen == _MOVED_FILE
        if known and not covers_later_files:
            self.findings.close(known)

    def _other_source(self, record: SourceRecord, address: str, place: Place) -> Finding:
        """The finding that a source is in another database.

        A source has no receipts, so only a person can tell a moved file from the next shard.
        """
        message = (
            f"Source {record.name!r} is now read from {address}, which is another database than "
            f"{record.address or 'the one that was loaded'}."
        )
        move = (
            "Point db= back. For another shard, pass a work_item. If the database has moved there "
            f"with all its rows: {accept_command(self.ledger.job, record.name, kind=self.kind)}"
        )
        if not Places.parse(record.places).may_have_moved_to(place):
            return self.finding(record, seen=str(place), message=message, move=move)
        move += ". That also covers each later file that comes when the one before is gone."
        return self.finding(record, seen=_MOVED_FILE, message=message, move=move)
