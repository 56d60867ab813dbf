"""Any program as a job instance: what `etlmanage run` does."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from etlmanage.errors import DatabaseError
from etlmanage.job import context, program
from etlmanage.job.entry import job_instance
from etlmanage.job.job import Job
from etlmanage.masking import mask_command
from etlmanage.store import instances
from etlmanage.values import storable


class _program_instance(job_instance):
    """It records the program's command line, and looks around from the working directory."""

    _folder = staticmethod(Path.cwd)

    def __init__(self, name: str, command: Sequence[str], **options: Any) -> None:
        super().__init__(name, atomic=False, **options)
        values = {**self._start.values, "command": storable(mask_command(command), 4000)}
        self._start = replace(self._start, values=values)


def run(name: str, command: Sequence[str], **options: Any) -> int:
    """The exit code. `options` are those of `job_instance`."""
    job, facts = None, {}
    try:
        with _program_instance(name, command, **options) as job:
            try:
                code = program.run(command, context.environ(job._run))
            except program.CannotStart as error:
                facts["message"] = storable(str(error))
                raise SystemExit(error.code) from error
            if code < 0:
                facts["message"] = f"Ended by signal {-code} ({signal.strsignal(-code)})."
            if code:
                raise SystemExit(program.exit_code(code))
    except KeyboardInterrupt:
        return 130
    except SystemExit as ending:
        if isinstance(ending.__cause__, program.CannotStart):
            raise ending.__cause__ from None
        return int(ending.code or 0)
    finally:
        if job and not job._run.instance.superseded:
            _describe_program(job, facts)
    return 0


def _describe_program(job: Job, facts: dict[str, str]) -> None:
    """The traceback and the memory on record are the wrapper's, which say nothing of the job."""
    values = {**facts, "traceback": None, "peak_memory_bytes": None}
    with suppress(DatabaseError):  # how it ended is on record already
        job._run.instance.control.transact(lambda db: instances.change(db, [job.id], **values))
