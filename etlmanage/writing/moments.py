"""The moments at which a write calls the run's checks. `runtime/moments.py` has the others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Concatenate, Protocol

from etlmanage.ledger.ledger import P
from etlmanage.model.frozen import frozen
from etlmanage.model.records import IncrementRecord, JobRecord, SourceRecord
from etlmanage.sources.base import Copy
from etlmanage.targets.table_names import TableName


@frozen
class Deletion:
    """One call of `delete_missing`, or the rows by which a mirror's source has shrunk."""

    table: TableName
    rows: int
    """How many rows it would delete."""
    total: int
    """How many rows the job and work item have there."""
    max_share: float
    is_list_empty: bool
    mirror: SourceRecord | None = None


class WriteMoments:
    def before_copy(self, source_id: int, table: TableName, copy: Copy) -> None:
        """The rows of `read()` are about to be written as they are."""

    def before_creating(self, source_id: int, table: TableName, was_made: bool) -> None:
        """A plain copy is about to create its table. With `was_made`, one has done so before."""

    def before_taking(self, record: IncrementRecord, table: TableName, other: JobRecord) -> None:
        """A write is about to overwrite rows of that other work item of the job."""

    def before_deleting(self, deletion: Deletion) -> None:
        """`delete_missing` or a mirror is about to delete rows, perhaps none."""


class Checked(Protocol):
    """All that a write needs of its run: a way to call the checks."""

    def run_checks(
        self,
        moment: Callable[Concatenate[WriteMoments, P], None],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None: ...
