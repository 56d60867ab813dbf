"""`ControlDb`: what operators do and ask. The commands are a thin skin over it."""

from etlmanage.control.check import Checks
from etlmanage.control.findings import Findings
from etlmanage.control.marks import Marks
from etlmanage.control.programs import Programs
from etlmanage.control.reconcile.command import Reconciling
from etlmanage.control.rename.command import Renames
from etlmanage.control.replays.replay import Replays
from etlmanage.control.replays.reset import Resets
from etlmanage.control.runs import Runs
from etlmanage.control.talend.command import Talend
from etlmanage.control.upkeep import Upkeep

__all__ = ["ControlDb"]


class ControlDb(
    Checks, Findings, Runs, Programs, Replays, Resets, Renames, Marks, Reconciling, Upkeep, Talend
):
    """A control database: `url`, else ETLMANAGE_URL, else the nearest etlmanage.db upwards.

    A call that only reads never creates one. An unknown name or id raises NotFound.
    """
