"""From the way that a block ended to the run's status and exit code."""

from __future__ import annotations

from etlmanage.errors import Stopped, WorkFailed
from etlmanage.model.limits import MAX_INTEGER
from etlmanage.model.records import Ending, InstanceStatus
from etlmanage.runtime.process.signals import CTRL_C_CODE, stop_code_behind
from etlmanage.secrets.error_text import describe, safe_text, trace_of

SUCCESS = Ending(status=InstanceStatus.SUCCEEDED, code=0)


class ProgramEnded(SystemExit):
    """A program under `etlmanage run` has failed, and `why` says how."""

    def __init__(self, code: int, why: str) -> None:
        super().__init__(code)
        self.why = safe_text(why)


def is_clean(error: BaseException | None) -> bool:
    """Whether a block has ended well: with no exception, or by `sys.exit(0)` that is no stop."""
    return error is None or (_exit_code(error) == 0 and not stop_code_behind(error))


def skip_behind(error: BaseException | None) -> BaseException | None:
    """The AirflowSkipException behind `error`, if that stands for nothing else."""
    if isinstance(error, WorkFailed):  # steps that ran side by side
        skips = [skip_behind(failure) for failure in error.failures.values()]
        return skips[0] if skips and None not in skips else None
    # By name, because the class has moved between Airflow's modules, and is slow to import.
    names = ((kind.__module__.partition(".")[0], kind.__name__) for kind in type(error).__mro__)
    return error if ("airflow", "AirflowSkipException") in names else None


def ending_of(error: BaseException, stop_code: int | None) -> Ending:
    """The status, exit code and message of a run that has ended with this exception.

    `stop_code` is set once a stop has begun, whatever the script then made of the exception.
    """
    trace = trace_of(error)
    if code := stop_code or _stop_code_of(error):
        if code == CTRL_C_CODE:
            message = "Interrupted by Ctrl-C."
        else:
            message = "Stopped by SIGTERM or etlmanage stop."
        return Ending(status=InstanceStatus.STOPPED, code=code, message=message, traceback=trace)
    if (skip := skip_behind(error)) is not None:
        return Ending(status=InstanceStatus.SUCCEEDED, code=0, message=describe(skip), is_skip=True)
    return Ending(
        status=InstanceStatus.FAILED,
        code=_exit_code(error) or 1,
        message=error.why if isinstance(error, ProgramEnded) else describe(error),
        traceback=trace,
    )


def _stop_code_of(error: BaseException) -> int | None:
    """The exit code, if the exception itself shows that the run was stopped."""
    if isinstance(error, Stopped):
        return _exit_code(error) or stop_code_behind(error)
    if isinstance(error, KeyboardInterrupt):
        return CTRL_C_CODE
    return stop_code_behind(error)


def _exit_code(error: BaseException) -> int:
    """What the interpreter would exit with."""
    code = error.code if isinstance(error, SystemExit) else 1
    if code is None:
        return 0
    return int(code) if isinstance(code, int) and abs(code) <= MAX_INTEGER else 1
