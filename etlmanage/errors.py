"""Everything that etlmanage raises."""

from __future__ import annotations

from collections.abc import Mapping

from etlmanage.secrets.masking import mask_own_message


class EtlManageError(Exception):
    """The base of all errors. The message gives the facts and the next move, and no secret."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(mask_own_message(arg) if isinstance(arg, str) else arg for arg in args))


class UsageError(EtlManageError, ValueError):
    """An argument is wrong, or a call was made where it cannot be safe."""


class RowsRefused(UsageError):
    """A table lacks a column of the rows that `write()` was given, or cannot hold a value."""


class NotFound(EtlManageError, LookupError):
    """No job, source, instance or increment goes by that name or id."""


class DatabaseError(EtlManageError):
    """A database cannot be opened, read or written."""


class Locked(DatabaseError):
    """Another process held a lock for longer than etlmanage waits."""


class AlreadyRunning(EtlManageError):
    """The job has a live instance for this work item."""


class Superseded(EtlManageError):
    """This instance was declared dead, or another took its increment over."""


class LedgerMismatch(EtlManageError):
    """The ledger and the target's receipts disagree: one side was lost, restored or swapped."""


class UnfinishedRun(EtlManageError):
    """An earlier run left work behind, and only a person can say whether to resume it."""


class SourceError(EtlManageError):
    """The source is in a state in which loading could lose or repeat rows."""


class CannotClear(EtlManageError):
    """Output must be taken back, and the job declares no way to do that."""


class ReplayRefused(EtlManageError):
    """A replay was rolled back, and its increment is as it was before."""


class WorkFailed(EtlManageError):
    """Increments or steps failed, and the rest went on. `failures` has each error by name."""

    def __init__(self, message: str, failures: Mapping[str, BaseException] | None = None) -> None:
        super().__init__(message)
        self.failures = dict(failures or {})


class Stopped(SystemExit):
    """SIGTERM or `etlmanage stop` is ending the run. `except Exception` does not catch it."""

    def __init__(self, code: int = 143) -> None:
        super().__init__(code)
