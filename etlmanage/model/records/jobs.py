"""The record of a job, and how messages and commands name a job."""

from __future__ import annotations

import json
import shlex
from datetime import datetime

from etlmanage.model.frozen import frozen
from etlmanage.model.records.words import Clearing


@frozen
class JobRecord:
    """A job and work item, or a step of one, with what its last run declared."""

    id: int
    name: str
    shown_name: str | None
    """The masked name, if the name holds a secret."""
    work_item: str | None
    owner_id: int | None
    """For a step, the job that it belongs to."""
    clearing: Clearing
    upserts: bool
    tables: str | None
    table_keys: str | None
    """JSON: the key's columns, by table."""
    transient: str | None
    target: str | None
    places: str | None
    """The `Places` of its target."""
    watches: str | None
    """JSON: by table, what the check `emptied` remembers."""
    relabel: str | None
    """JSON: the jobs whose receipts its next run must give their new names."""
    was_renamed: bool
    verify: bool
    verify_begun: bool
    is_from_release: bool
    """Its ledger was begun by version 0.1.0, which took no counts."""
    expect_seconds: int | None
    retired_at: datetime | None

    @property
    def family_id(self) -> int:
        """The job's own id or, for a step, that of the job that it belongs to."""
        return self.owner_id or self.id

    @property
    def table_names(self) -> list[str]:
        return self.tables.split(", ") if self.tables else []

    @property
    def keyed_tables(self) -> list[str]:
        return list(json.loads(self.table_keys or "{}"))

    @property
    def unkeyed_tables(self) -> list[str]:
        return [name for name in self.table_names if name not in self.keyed_tables]

    @property
    def clears_to_replay(self) -> bool:
        """Whether a replay takes old output away, rather than only overwriting it."""
        return self.clearing is Clearing.CLEANUP or bool(self.unkeyed_tables)

    @property
    def shown(self) -> str:
        """The name as views and commands have it."""
        return self.shown_name or self.name

    @property
    def label(self) -> str:
        return job_label(self.shown, self.work_item)

    @property
    def arguments(self) -> str:
        """The arguments by which a command names this job."""
        words = [self.shown]
        if self.work_item is not None:
            words += ["--work-item", self.work_item]
        return shlex.join(words)

    def arguments_with_source(self, name: str | None) -> str:
        """The arguments by which a command names this job and, if given, one of its sources."""
        if name is None:
            return self.arguments
        return f"{self.arguments} --source {shlex.quote(name)}"


def job_label(name: str, work_item: str | None) -> str:
    return name if work_item is None else f"{name} [{work_item}]"
