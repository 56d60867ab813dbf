"""`volume`: a successful run's output is outside `expect_rows`."""

from __future__ import annotations

from sqlalchemy import ColumnElement, Connection, func, select

from etlmanage.checks.common.base import Check
from etlmanage.ledger import findings, increments
from etlmanage.ledger.findings import Kind, accept_command
from etlmanage.ledger.runs import instances
from etlmanage.model.frozen import frozen
from etlmanage.model.records import ExpectedRows, JobRecord, RowBound

RECENT = 20
"""The usual output is the median of this many runs with rows."""

FEWEST = 5
"""With fewer such runs, a bound that is a multiple is not checked."""


@frozen
class _Limit:
    """One end of `expect_rows`, as a number of rows."""

    rows: float
    text: str


class Volume(Check):
    kind = Kind.VOLUME

    def with_success(self, connection: Connection) -> None:
        """Record a finding if the run's output is unexpected, and else close the earlier one."""
        expected = self.run.spec.start.expected_rows
        if expected is None:
            return
        job = self.ledger.job
        run_id = self.ledger.id
        deviation = _deviation(connection, job, run_id, expected)
        if deviation is None:
            findings.close(connection, findings.c.key_hash == self.finding().key)
            return
        finding = self.finding(
            seen=str(run_id),
            message=f"Instance {run_id} succeeded with {deviation}.",
            move=f"Look at the source, and see etlmanage show {run_id}. If that is right: "
            + accept_command(job, kind=self.kind),
        )
        findings.note(connection, finding, run_id)


def _deviation(
    connection: Connection, job: JobRecord, run_id: int, expected: ExpectedRows
) -> str | None:
    """Say how the run's output is outside the expected range. None if it is inside."""
    instance = instances.c
    query = select(instance.count_output, instance.origin_id).where(instance.id == run_id)
    output, origin_id = connection.execute(query).one()
    needs_usual = any(bound and bound.is_multiple for bound in expected)
    usual = _usual_output(connection, job, run_id) if needs_usual else 0
    low, high = (_limit(bound, usual) for bound in expected)
    if low and output < low.rows:
        # Earlier tries at this work may have loaded the rest.
        of_all_tries = _output_of_increments(connection, job, origin_id, first_run_id=origin_id)
        rows = max(output, of_all_tries)
        if rows < low.rows:
            return f"an output of {rows:,}, and the least expected is {low.text}"
    if high and output > high.rows:
        # Replays are no new output.
        is_replayed = increments.c.generation > 1
        replayed = _output_of_increments(
            connection, job, origin_id, is_replayed, first_run_id=run_id
        )
        rows = output - replayed
        if rows > high.rows:
            return f"an output of {rows:,}, and the most expected is {high.text}"
    return None


def _limit(bound: RowBound | None, usual: float) -> _Limit | None:
    """The bound in rows. None if there is none, or it is a multiple of an unknown usual output."""
    if bound is None:
        return None
    if not bound.is_multiple:
        return _Limit(rows=bound.number, text=f"{bound.number:,.10g}")
    if not usual:
        return None
    rows = bound.number * usual
    text = f"{rows:,.10g} ({bound.number:g} times the median of recent runs)"
    return _Limit(rows=rows, text=text)


def _output_of_increments(
    connection: Connection,
    job: JobRecord,
    origin_id: int,
    *conditions: ColumnElement[bool],
    first_run_id: int,
) -> int:
    """Sum the done increments of the tries at this work and their steps, from that run on."""
    instance = instances.c
    increment = increments.c
    is_of_this_work = (instance.origin_id == origin_id) | (instance.scope_id == origin_id)
    run_ids = select(instance.id).where(instance.id >= first_run_id, is_of_this_work)
    query = select(func.sum(increment.count_output)).where(
        increment.family_id == job.family_id,
        increment.instance_id.in_(run_ids),
        increment.status == "done",
        *conditions,
    )
    return int(connection.scalar(query) or 0)


def _usual_output(connection: Connection, job: JobRecord, run_id: int) -> float:
    """The median output of the recent runs before that one. 0 if there are too few.

    Runs without rows are left out, or a source that has dried up would soon be the norm.
    """
    from statistics import median

    instance = instances.c
    query = select(instance.count_output).where(
        instance.job_id == job.id,
        instance.status == "succeeded",
        instance.id < run_id,
        instance.count_output > 0,
    )
    outputs = list(connection.scalars(query.order_by(instance.id.desc()).limit(RECENT)))
    return float(median(outputs)) if len(outputs) >= FEWEST else 0
