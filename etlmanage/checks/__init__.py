"""One module for each finding: what is checked, when, and the message and advice."""

from __future__ import annotations

from etlmanage.checks.already_loaded import AlreadyLoaded
from etlmanage.checks.common.findings import Findings
from etlmanage.checks.emptied import Emptied
from etlmanage.checks.late_rows import LateRows
from etlmanage.checks.mass_delete import MassDelete
from etlmanage.checks.other_database import OtherDatabase
from etlmanage.checks.shared_key import SharedKey
from etlmanage.checks.source_changed import SourceChanged
from etlmanage.checks.source_rewound import SourceRewound
from etlmanage.checks.table_gone import TableGone
from etlmanage.checks.target_changed.edited_rows import Edited
from etlmanage.checks.target_changed.pruned_input import PrunedInput
from etlmanage.checks.target_changed.unrestored import Unrestored
from etlmanage.checks.target_changed.verify import Verify
from etlmanage.checks.upserted_input import UpsertedInput
from etlmanage.checks.volume import Volume
from etlmanage.runtime.moments import Moments
from etlmanage.runtime.run import Run

CHECKS = (
    OtherDatabase,
    Emptied,
    SourceChanged,
    SourceRewound,
    UpsertedInput,
    AlreadyLoaded,
    PrunedInput,
    SharedKey,
    MassDelete,
    TableGone,
    LateRows,
    Unrestored,
    Verify,
    Edited,
    Volume,
)
"""At each moment they are called in this order."""


def for_run(run: Run) -> list[Moments]:
    """Make a run's checks. They share its findings."""
    findings = Findings(run.ledger)
    return [check(run, findings) for check in CHECKS]
