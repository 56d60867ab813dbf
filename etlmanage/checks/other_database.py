"""`other_database`: a URL leads to another database than the job has used before."""

from __future__ import annotations

from etlmanage.checks.base import Check, is_windows
from etlmanage.errors import LedgerMismatch, SourceError
from etlmanage.ledger import jobs
from etlmanage.ledger.findings import Kind, accepting
from etlmanage.places import Places
from etlmanage.runtime.recovery import reconciling
from etlmanage.sources.base import Source


class OtherDatabase(Check):
    kind = Kind.OTHER_DATABASE

    def before_recovery(self, *, has_receipts: bool) -> None:
        if not has_receipts:
            return
        job, target = self.ledger.job, self.run.output.target
        place = target.place()
        if not place or not Places.parse(job.places).is_other(place):
            self.findings.close(self.finding())
            return
        seen = self.finding(
            seen=str(place),
            message=f"The target {target.name} is another database than the one that "
            f"{job.label} has loaded, such as a copy of it.",
            move="Point target= back, and give a copy a control database of its own. If the target "
            f"has moved there: {reconciling(self.run.claims)}, or {accepting(job)}",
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
            seen = self.finding(
                record,
                seen=str(place),
                message=f"Source {record.name!r} was read from {record.address}, and {address} "
                "is another database.",
                move="Point db= back. For another shard, pass a work_item. If the database has "
                f"moved there with all its rows: {accepting(self.ledger.job, record.name)}",
            )
            self.findings.stop(seen, SourceError)
        self.findings.close(self.finding(record))
        source.keep(self.run, address=address, places=place and str(places.with_(place)))
