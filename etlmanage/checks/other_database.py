"""`other_database`: a URL leads to another database than the job has used before."""

from __future__ import annotations

from etlmanage.checks.common.base import Check, is_windows
from etlmanage.errors import LedgerMismatch, SourceError
from etlmanage.ledger import jobs
from etlmanage.ledger.findings import Finding, Kind, accepting
from etlmanage.model.places import Place, Places
from etlmanage.model.records import SourceRecord
from etlmanage.runtime.recovery import reconciling
from etlmanage.sources.base import Source

_MOVED_FILE = "moved file"
"""As `seen`, it stands for every file that comes when the one before is gone."""


class OtherDatabase(Check):
    kind = Kind.OTHER_DATABASE

    def before_recovery(self, *, has_receipts: bool) -> None:
        if not has_receipts:
            return
        job, target = self.ledger.job, self.run.output.target
        place, places = target.place(), Places.parse(job.places)
        # The receipts, which are read next, show whether a file that may have moved is the same.
        if not place or not places.is_other(place) or places.may_have_moved_to(place):
            self.findings.close(self.finding())
            return
        seen = self.finding(
            seen=str(place),
            message=f"The target {target.name} is another database than the one that "
            f"{job.label} has loaded, such as a copy of it.",
            move="Point target= back, and give a copy a control database of its own. If the target "
            f"has moved there with all its rows: {accepting(job, kind=self.kind)}. If it may "
            f"lack some: {reconciling(self.run.claims)}",
        )
        self.findings.stop(seen, LedgerMismatch)

    def after_recovery(self) -> None:
        job, place = self.ledger.job, self.run.output.target.place()
        if place and (known := str(Places.parse(job.places).with_(place))) != job.places:
            self.ledger.write(jobs.change, job.id, places=known)
            self.findings.close(self.finding())

    def before_opening(self, source: Source) -> None:
        if not is_windows(source) or source.tracked is None:
            return
        tracked, record = source.tracked, source.record
        address, places, place = tracked.database.name, Places.parse(record.places), tracked.place
        if place and places.is_other(place) and record.frontier != record.start:
            self.findings.stop(self._other_source(record, address, place), SourceError)
        known = self.findings.get(self.finding(record))
        if known and not (known.accepted_at and known.seen == _MOVED_FILE):
            self.findings.close(known)
        source.keep(self.run, address=address, places=place and str(places.with_(place)))

    def _other_source(self, record: SourceRecord, address: str, place: Place) -> Finding:
        """A source has no receipts, so only a person can tell a moved file from the next shard."""
        message = (
            f"Source {record.name!r} is now read from {address}, which is another database than "
            f"{record.address or 'the one that was loaded'}."
        )
        move = (
            "Point db= back. For another shard, pass a work_item. If the database has moved there "
            f"with all its rows: {accepting(self.ledger.job, record.name, kind=self.kind)}"
        )
        if not Places.parse(record.places).may_have_moved_to(place):
            return self.finding(record, seen=str(place), message=message, move=move)
        move += ". That also covers each later file that comes when the one before is gone."
        return self.finding(record, seen=_MOVED_FILE, message=message, move=move)
