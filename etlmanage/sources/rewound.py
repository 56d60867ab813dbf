"""A source whose ids have gone back, so that new rows under old ids would never be loaded."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace

from etlmanage.errors import SourceError
from etlmanage.ledger.findings import Finding, Kind, accepting
from etlmanage.records import SourceRecord
from etlmanage.sources.base import Run
from etlmanage.sources.recount import Recount


def check(
    run: Run, source: SourceRecord, end: int | None, standby: Callable[[], Recount | None]
) -> None:
    """`end` is the next id that the source would give, or None if that is not below the mark.

    `standby` gives a recount if the source is one, and so may only have been behind.
    """
    about = Finding(kind=Kind.SOURCE_REWOUND, job_id=source.job_id, source_id=source.id)
    known, mark = run.findings.get(about), source.frontier
    if known:
        low, marked, was_standby = json.loads(known.seen)
        recount = standby() if was_standby and end is None else None
        if end is None and (known.accepted_at or (recount and recount.matches_from(low))):
            return run.findings.close(about)
        if end is None or (marked == mark and end >= low):
            return run.findings.stop(known, SourceError)
    if end is None:
        return None
    job = run.ledger.job
    seen = replace(
        about,
        seen=json.dumps([end, mark, standby() is not None]),
        message=f"Source {source.name!r} went back to {end}, below the mark {mark}: it was "
        "restored or emptied, and new rows under old ids would be skipped.",
        move=f"To load it anew: etlmanage reset {job.with_source(source.name)}. If only its newest "
        f"rows were deleted, or its ids were moved past the mark: {accepting(job, source.name)}",
    )
    return run.findings.stop(seen, SourceError)
