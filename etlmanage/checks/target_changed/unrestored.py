"""`target_changed`: a restore has undone a replay or a mending, and doing that again is refused."""

from __future__ import annotations

from etlmanage.checks.common import advice
from etlmanage.checks.common.base import Check
from etlmanage.ledger import jobs
from etlmanage.ledger.findings import Kind, accept_command
from etlmanage.model.records import Cause, IncrementRecord


class Unrestored(Check):
    kind = Kind.TARGET_CHANGED

    def after_refusal(self, record: IncrementRecord, refusal: BaseException) -> None:
        if record.cause not in (Cause.RESTORED, Cause.MEND_AGAIN):
            return
        job = self.ledger.read(jobs.get, record.job_id)
        replay = self.ledger.read(advice.replaying, job, [record.id], allow_shrink=True)
        accept = accept_command(job, record.source, kind=self.kind)
        finding = self.about(
            record,
            seen="restored",
            message=f"The target was restored to an older load of {record.label}, and the newer "
            "one cannot be made again without losing or doubling rows.",
            move=f"To keep the older load: {accept}. To have just what the source has now, and "
            f"lose its other rows: {replay}",
        )
        self.findings.report(finding)
