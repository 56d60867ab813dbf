"""`mass_delete`: `delete_missing` or a mirror would delete more rows than it may unasked."""

from __future__ import annotations

import json
from dataclasses import replace

from sqlalchemy import Connection

from etlmanage.checks.common.base import Check
from etlmanage.checks.common.findings import Findings
from etlmanage.errors import SourceError
from etlmanage.ledger import findings
from etlmanage.ledger.findings import Finding, Kind, accept_command
from etlmanage.model.wording import counted
from etlmanage.runtime.run import Run
from etlmanage.writing.moments import Deletion

ALWAYS_ALLOWED = 100
"""So many rows may go whatever their share, unless the list is empty."""


class MassDelete(Check):
    """Stops a deletion of too many rows. An `accept` covers one such deletion.

    The accepted finding stays until the run that uses it succeeds, so that a kill loses none.
    """

    kind = Kind.MASS_DELETE

    def __init__(self, run: Run, findings: Findings) -> None:
        super().__init__(run, findings)
        self._used_keys: set[str] = set()
        """The keys of the accepted findings that this run has used up."""

    def before_deleting(self, deletion: Deletion) -> None:
        about = self.finding(deletion.mirror, table_name=str(deletion.table).lower())
        is_used = about.key in self._used_keys
        if not is_too_many(deletion):
            if not is_used:
                self.findings.close(about)
            return
        known = self.findings.get(about)
        # A mirror asks twice about one deletion: when it looks, and when it loads.
        if known and known.accepted_at and (deletion.mirror or not is_used):
            accepted = replace(deletion, **json.loads(known.seen))
            if is_covered(deletion, accepted):
                self._used_keys.add(about.key)
                return
        self.findings.stop(self._described(about, deletion), SourceError, "Nothing was deleted")

    def with_success(self, connection: Connection) -> None:
        if self._used_keys:
            findings.close(connection, findings.c.key_hash.in_(self._used_keys))

    def _described(self, about: Finding, deletion: Deletion) -> Finding:
        facts = {
            "rows": deletion.rows,
            "total": deletion.total,
            "is_list_empty": deletion.is_list_empty,
        }
        if source := deletion.mirror:
            accept = accept_command(self.ledger.job, source.name, kind=self.kind)
            return replace(
                about,
                seen=json.dumps(facts),
                message=f"The source of {deletion.table} has shrunk from {deletion.total:,} to "
                f"{counted(deletion.total - deletion.rows, 'row')}, which is by more than "
                f"max_share={deletion.max_share:g}.",
                move="If it is being filled anew, run again when that is done. If the rows are to "
                f"go, run again after: {accept}",
            )
        which_is = "which are empty, and that is" if deletion.is_list_empty else "which is"
        return replace(
            about,
            seen=json.dumps(facts),
            message=f"{deletion.rows:,} of this job's {counted(deletion.total, 'row')} in "
            f"{deletion.table} are missing from the keys, {which_is} more than "
            f"max_share={deletion.max_share:g}.",
            move="If the keys are incomplete, mend that and run again. If the rows are to go, run "
            f"again after: {accept_command(self.ledger.job, kind=self.kind)}",
        )


def is_too_many(deletion: Deletion) -> bool:
    is_few = deletion.rows <= ALWAYS_ALLOWED and not deletion.is_list_empty
    return deletion.rows > deletion.max_share * deletion.total and not is_few


def is_covered(deletion: Deletion, accepted: Deletion) -> bool:
    """Whether it is the accepted deletion, and beyond that no more than any run may delete.

    The rows that are left count too. They tell a second deletion from the accepted one.
    """
    if deletion.is_list_empty and not accepted.is_list_empty:
        return False
    meant_to_stay = accepted.total - accepted.rows
    staying = deletion.total - deletion.rows
    further_rows = max(deletion.rows - accepted.rows, meant_to_stay - staying)
    beyond_accepted = replace(
        deletion, rows=further_rows, total=staying + further_rows, is_list_empty=False
    )
    return not is_too_many(beyond_accepted)
