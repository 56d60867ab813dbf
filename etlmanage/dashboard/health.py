"""How well a job is, in one word, by which the overview groups the jobs."""

from __future__ import annotations

from etlmanage.dashboard.states import States
from etlmanage.ledger.rows import Values
from etlmanage.monitor.graph import state_of
from etlmanage.monitor.problems import Problem


def with_health(status: Values, problems: list[Problem], states: States) -> Values:
    """A row of `etl_job_status` with its `health` and `problems`, and its run's true status."""
    return {
        **status,
        "status": states.status(status["last_instance_id"], status["status"]),
        "health": state_of(status, problems),
        "problems": problems,
    }
