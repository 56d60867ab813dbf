"""`etlmanage run`, and launching the program that follows `--` in other commands."""

from __future__ import annotations

import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from etlmanage.api.entry import job_instance
from etlmanage.control.base import Base
from etlmanage.errors import DatabaseError, UsageError
from etlmanage.ledger.ledger import Ledger
from etlmanage.ledger.runs import instances
from etlmanage.model.limits import storable
from etlmanage.model.times import Duration
from etlmanage.runtime import context
from etlmanage.runtime.exits import ProgramEnded
from etlmanage.runtime.process import program_stderr
from etlmanage.runtime.run import Run
from etlmanage.secrets.masking import mask_command

_MAX_COMMAND_LENGTH = 4000


class _ProgramInstance(job_instance):
    """A `job_instance` that records the program's command line in place of this process's.

    What a job looks for around its script, this one looks for around the working directory.
    """

    _folder = staticmethod(Path.cwd)

    def __init__(self, name: str, command: Sequence[str], **options: Any) -> None:
        super().__init__(name, atomic=False, **options)
        command_line = storable(mask_command(command), _MAX_COMMAND_LENGTH)
        self._start = replace(self._start, values={**self._start.values, "command": command_line})


class RunCommand(Base):
    def run(
        self,
        name: str,
        command: Sequence[str],
        *,
        work_item: object = None,
        params: Mapping[str, Any] | None = None,
        version: str | None = None,
        external_id: object = None,
        concurrent: bool = False,
        wait: Duration = 0,
        expect_every: Duration | None = None,
    ) -> int:
        """Record a program as an instance, and return its exit code: 128 + n after signal n.

        On the main thread, SIGTERM, Ctrl-C and `stop` are passed on to the program and all that it
        started, and give 143 or 130 once those have ended. If this process is killed, so are they.
        """
        if isinstance(command, str) or not command:
            raise UsageError("Give the program and its arguments as a list of words.")
        instance = _ProgramInstance(
            name,
            command,
            url=self._url,
            work_item=work_item,
            params=params,
            version=version,
            external_id=external_id,
            concurrent=concurrent,
            wait=wait,
            expect_every=expect_every,
        )
        return _run_as_instance(instance, command)

    def launch(self, command: Sequence[str]) -> int:
        """Like `run`, for a script that records itself: it gets this database as ETLMANAGE_URL."""
        from etlmanage.runtime.process import program

        code = program.run(command, {"ETLMANAGE_URL": self._locate().full_url})
        return program.exit_code(code)


def _run_as_instance(instance: job_instance, command: Sequence[str]) -> int:
    """Run the program inside the instance's block, and return the code to exit with."""
    from etlmanage.runtime.process import program  # with psutil, which other commands need not load

    run = None
    try:
        with instance as job:
            run = job.__inner__()
            _run_program(run, command)
    except KeyboardInterrupt:
        return 130
    except SystemExit as ending:
        if isinstance(ending.__cause__, program.CannotStart):
            raise ending.__cause__ from None
        return int(ending.code or 0)
    finally:
        if run and not run.ledger.is_superseded:
            _erase_wrapper_facts(run)
    return 0


def _run_program(run: Run, command: Sequence[str]) -> None:
    """Run the program with its output in the run's log. Raises ProgramEnded unless it succeeds."""
    from etlmanage.runtime.process import program

    try:
        with program_stderr.tee_stderr(run.ledger.log) as streams:
            code = program.run(command, context.environ(run), **streams)
    except program.CannotStart as error:
        raise ProgramEnded(error.code, str(error)) from error
    if code < 0:
        message = f"Ended by signal {-code} ({signal.strsignal(-code)})."
        raise ProgramEnded(program.exit_code(code), message)
    if code:
        raise ProgramEnded(code, f"Exited with {code}.")


def _erase_wrapper_facts(run: Run) -> None:
    """Erase the traceback and the memory, which are this process's and say nothing of the job."""
    with suppress(DatabaseError):  # how it ended is on record already
        Ledger(run.spec.control).write(
            instances.change, [run.ledger.id], traceback=None, peak_memory_bytes=None
        )
