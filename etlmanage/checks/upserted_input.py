"""`upserted_input`: a consumer would count twice each row that its upstream job updates."""

from __future__ import annotations

from etlmanage.checks.common.base import Check, is_upstream
from etlmanage.errors import SourceError
from etlmanage.ledger import increments, jobs
from etlmanage.ledger.findings import Kind, accept_command
from etlmanage.sources.base import Source


class UpsertedInput(Check):
    kind = Kind.UPSERTED_INPUT

    def before_loading(self, source: Source) -> None:
        if not is_upstream(source):
            return
        output = self.run.output
        job = self.ledger.job
        would_count_twice = output.tables and not output.overwrites and source.follows
        if source.upserting_job_id is None or not would_count_twice:
            self.findings.close(self.finding(source.record))
            return
        producer = self.ledger.read(jobs.get, source.upserting_job_id)
        finding = self.finding(
            source.record,
            message=f"{producer.label} upserts by hand, so a row that it updates comes in two of "
            f"its increments, and would count twice in {job.label}.",
            move="Have that job use keys= and write(). If this job recomputes its rows, pass "
            "upserts=True to it; if it keeps a history, follow_replays=False. If it is right as it "
            f"is: {accept_command(job, source.name, kind=self.kind)}",
        )
        # Only a new consumer is stopped.
        if job.is_from_release or self.ledger.read(increments.has_any, source.record):
            self.findings.report(finding)
        else:
            self.findings.stop(finding, SourceError)
