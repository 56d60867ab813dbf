"""`volume`: a successful run's output is outside `expect_rows`."""

from __future__ import annotations

from sqlalchemy import ColumnElement, Connection, func, select

from etlmanage.checks.common.base import Check
from etlmanage.ledger import findings, increments
from etlmanage.ledger.findings import Kind, accepting
from etlmanage.ledger.runs import instances
from etlmanage.model.records import ExpectedRows, JobRecord, RowBound

RECENT = 20
"""The usual output is the median of this many runs with rows."""

FEWEST = 5
"""With fewer such runs, a bound that is a multiple is not checked."""

c, i = instances.c, increments.c


class Volume(Check):
    kind = Kind.VOLUME

    def with_success(self, connection: Connection) -> None:
        """A run that is normal closes the finding."""
        job, id = self.ledger.job, self.ledger.id
        if (expected := self.run.spec.start.expected_rows) is None:
            return
        if not (why := _surprise(connection, job, id, expected)):
            findings.close(connection, findings.c.key_hash == self.finding().key)
            return
        seen = self.finding(
            seen=str(id),
            message=f"Instance {id} succeeded with {why}.",
            move=f"Look at the source, and see etlmanage show {id}. If that is right: "
            + accepting(job, kind=self.kind),
        )
        findings.note(connection, seen, id)


def _surprise(
    connection: Connection, job: JobRecord, id: int, expected: ExpectedRows
) -> str | None:
    own, origin = connection.execute(select(c.count_output, c.origin_id).where(c.id == id)).one()
    usual = _usual(connection, job, id) if any(one and one.is_multiple for one in expected) else 0

    def limit(bound: RowBound | None) -> tuple[float, str] | None:
        if bound is None or (bound.is_multiple and not usual):
            return None
        rows = bound.number * usual if bound.is_multiple else bound.number
        of = f" ({bound.number:g} times the median of recent runs)" * bound.is_multiple
        return rows, f"{rows:,.10g}{of}"

    def in_increments(since: int, *wanted: ColumnElement[bool]) -> int:
        """Of the tries at this work from that one on, and of their steps."""
        runs = select(c.id).where(c.id >= since, (c.origin_id == origin) | (c.scope_id == origin))
        theirs = (i.family_id == job.family_id, i.instance_id.in_(runs), i.status == "done")
        return int(connection.scalar(select(func.sum(i.count_output)).where(*theirs, *wanted)) or 0)

    low, high = map(limit, expected)
    if low and own < low[0] and (rows := max(own, in_increments(origin))) < low[0]:
        return f"an output of {rows:,}, and the least expected is {low[1]}"
    if high and own > high[0] and (rows := own - in_increments(id, i.generation > 1)) > high[0]:
        return f"an output of {rows:,}, and the most expected is {high[1]}"
    return None


def _usual(connection: Connection, job: JobRecord, id: int) -> float:
    """Runs without rows are left out, or a source that has dried up would soon be the norm."""
    earlier = (c.job_id == job.id, c.status == "succeeded", c.id < id, c.count_output > 0)
    newest = select(c.count_output).where(*earlier).order_by(c.id.desc()).limit(RECENT)
    found = list(connection.scalars(newest))
    from statistics import median

    return float(median(found)) if len(found) >= FEWEST else 0
