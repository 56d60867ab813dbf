"""Running programs under the control database."""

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
from etlmanage.runtime.process import logs
from etlmanage.secrets.masking import mask_command


class _program_instance(job_instance):
    """It records the program's command line, and looks around from the working directory."""

    _folder = staticmethod(Path.cwd)

    def __init__(self, name: str, command: Sequence[str], **options: Any) -> None:
        super().__init__(name, atomic=False, **options)
        values = {**self._start.values, "command": storable(mask_command(command), 4000)}
        self._start = replace(self._start, values=values)


class Programs(Base):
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
        which = {"work_item": work_item, "params": params, "version": version, "url": self._url}
        how = {"concurrent": concurrent, "wait": wait, "expect_every": expect_every}
        recorded = _program_instance(name, command, external_id=external_id, **which, **how)
        return _run(recorded, command)

    def launch(self, command: Sequence[str]) -> int:
        """Like `run`, for a script that records itself: it gets this database as ETLMANAGE_URL."""
        from etlmanage.runtime.process import program

        return program.exit_code(program.run(command, {"ETLMANAGE_URL": self._locate().full_url}))


def _run(recorded: job_instance, command: Sequence[str]) -> int:
    from etlmanage.runtime.process import program  # with psutil, which other commands need not load

    run = None
    try:
        with recorded as job:
            try:
                with logs.passed_on((run := job.__inner__()).ledger.log) as streams:
                    code = program.run(command, context.environ(run), **streams)
            except program.CannotStart as error:
                raise ProgramEnded(error.code, str(error)) from error
            if code < 0:
                why = f"Ended by signal {-code} ({signal.strsignal(-code)})."
                raise ProgramEnded(program.exit_code(code), why)
            if code:
                raise ProgramEnded(code, f"Exited with {code}.")
    except KeyboardInterrupt:
        return 130
    except SystemExit as ending:
        if isinstance(ending.__cause__, program.CannotStart):
            raise ending.__cause__ from None
        return int(ending.code or 0)
    finally:
        if run and not run.ledger.is_superseded:
            # The traceback and the memory would be the wrapper's, which say nothing of the job.
            facts = {"traceback": None, "peak_memory_bytes": None}
            with suppress(DatabaseError):  # how it ended is on record already
                Ledger(run.spec.control).write(instances.change, [run.ledger.id], **facts)
    return 0
