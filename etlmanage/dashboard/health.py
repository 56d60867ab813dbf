"""How well a job is, in one word, by which the overview groups the jobs."""

from __future__ import annotations

from etlmanage.dashboard.states import States
from etlmanage.ledger.rows import Values
from etlmanage.monitor.problems import Problem

HEALTH_GROUPS = ("broken", "late", "running", "healthy", "retired")
"""Worst first."""

LATE_KINDS = ("held_back", "overdue")
"""The problems that make a job late. Any other kind makes it broken."""


def with_health(status: Values, problems: list[Problem], states: States) -> Values:
    """A row of `etl_job_status` with its `health` and `problems`, and its run's true status."""
    return {
        **status,
        "status": states.status(status["last_instance_id"], status["status"]),
        "health": _health(status, problems),
        "problems": problems,
    }


def _health(status: Values, problems: list[Problem]) -> str:
    if any(problem.kind not in LATE_KINDS for problem in problems):
        return "broken"
    if problems:
        return "late"
    if status["retired_at"]:
        return "retired"
    return "running" if status["status"] == "running" else "healthy"
