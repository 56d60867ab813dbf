"""`source_rewound`: the ids have gone back, so new rows under old ids would never be loaded."""

from __future__ import annotations

import json

from etlmanage.checks.base import Check, is_offsets
from etlmanage.errors import SourceError
from etlmanage.ledger.findings import Kind, accepting
from etlmanage.sources.base import Source
from etlmanage.sources.recount import Recount


class SourceRewound(Check):
    kind = Kind.SOURCE_REWOUND

    def before_loading(self, source: Source) -> None:
        if not is_offsets(source) or (ids := source.last_ids) is None:
            return None
        record, end, mark = source.record, ids.back_to, ids.mark
        if known := self.findings.get(self.finding(record)):
            low, marked, was_standby = json.loads(known.seen)
            may_have_caught_up = (
                was_standby and end is None and source.is_counted and source.is_standby()
            )
            has_caught_up = may_have_caught_up and Recount(self.run, source).matches_from(low)
            if end is None and (known.accepted_at or has_caught_up):
                return self.findings.close(known)
            if end is None or (marked == mark and end >= low):
                return self.findings.stop(known, SourceError)
        if end is None:
            return None
        job = self.ledger.job
        seen = self.finding(
            record,
            seen=json.dumps([end, mark, source.is_standby()]),
            message=f"Source {source.name!r} went back to {end}, below the mark {mark}: it was "
            "restored or emptied, and new rows under old ids would be skipped.",
            move=f"To load it anew: etlmanage reset {job.with_source(source.name)}. If only its "
            "newest rows were deleted, or its ids were moved past the mark: "
            + accepting(job, source.name),
        )
        return self.findings.stop(seen, SourceError)
