"""`ControlDb`: what operators do and ask. The command line is a thin skin over it.

Each module is named after its command, and has a class with that command's methods.
"""

from etlmanage.control.accept import AcceptCommand
from etlmanage.control.db import DbCommands
from etlmanage.control.mark import MarkCommand
from etlmanage.control.mirror import MirrorCommand
from etlmanage.control.purge.command import PurgeCommand
from etlmanage.control.queries.check import CheckCommand
from etlmanage.control.queries.increments import IncrementsCommand
from etlmanage.control.queries.list_instances import ListCommand
from etlmanage.control.queries.report import ReportCommand
from etlmanage.control.queries.show import ShowCommand
from etlmanage.control.queries.status import StatusCommand
from etlmanage.control.queries.trace import TraceCommand
from etlmanage.control.reconcile.command import ReconcileCommand
from etlmanage.control.rename.command import RenameCommands
from etlmanage.control.replays.replay import ReplayCommand
from etlmanage.control.replays.reset import ResetCommand
from etlmanage.control.replays.retract import RetractCommand
from etlmanage.control.replays.skip import SkipCommand
from etlmanage.control.retire import RetireCommand
from etlmanage.control.run import RunCommand
from etlmanage.control.stop_resume_abandon import StopResumeAbandonCommands
from etlmanage.control.talend.command import ImportTalendCommand
from etlmanage.control.verify import VerifyCommand

__all__ = ["ControlDb"]


class ControlDb(
    AcceptCommand,
    CheckCommand,
    DbCommands,
    ImportTalendCommand,
    IncrementsCommand,
    ListCommand,
    MarkCommand,
    MirrorCommand,
    PurgeCommand,
    ReconcileCommand,
    RenameCommands,
    ReplayCommand,
    ReportCommand,
    ResetCommand,
    RetireCommand,
    RetractCommand,
    RunCommand,
    ShowCommand,
    SkipCommand,
    StatusCommand,
    StopResumeAbandonCommands,
    TraceCommand,
    VerifyCommand,
):
    """A control database: `url`, else ETLMANAGE_URL, else the nearest etlmanage.db upwards.

    A call that only reads never creates one. An unknown name or id raises NotFound.
    """
