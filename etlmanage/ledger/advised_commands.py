"""Completing the commands that a message advises, so that each names exactly one job."""

from __future__ import annotations

import re
import shlex

from sqlalchemy import Connection, select

from etlmanage.ledger import jobs
from etlmanage.ledger.schema.tables import job

_SHELL_WORD = r"""(?:'[^']*'|"'"|[\w@%+=:,./-])+?"""
_COMMAND = re.compile(
    rf"etlmanage (?:accept|replay|reset|retire|skip|verify) (?P<job>{_SHELL_WORD})"
    r"(?=[.,]?(?: |$))(?P<item> --work-item)?"
)


def names_with_work_items(connection: Connection) -> set[str]:
    """The names of the jobs that have work items, as commands spell them."""
    query = select(jobs.SHOWN_NAME).where(job.c.work_item.is_not(None)).distinct()
    return set(connection.scalars(query))


def unambiguous(text: str, names: set[str]) -> str:
    """Add `--work-item ''` to each command that gives one of these job names and no work item.

    Without it the command would be refused. Advice is stored without, since work items come later.
    """

    def completed(command: re.Match[str]) -> str:
        if command["item"]:
            return command[0]
        job_name = shlex.split(command["job"])[0]
        if job_name not in names:
            return command[0]
        return f"{command[0]} --work-item ''"

    return _COMMAND.sub(completed, text)
