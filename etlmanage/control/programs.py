"""Running programs under the control database."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from etlmanage.control.base import Base
from etlmanage.errors import UsageError
from etlmanage.windows import Duration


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
        from etlmanage.job import command as recorded

        if isinstance(command, str) or not command:
            raise UsageError("Give the program and its arguments as a list of words.")
        return recorded.run(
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

    def launch(self, command: Sequence[str]) -> int:
        """Like `run`, for a script that records itself: it gets this database as ETLMANAGE_URL."""
        from etlmanage.job import program

        return program.exit_code(program.run(command, {"ETLMANAGE_URL": self._locate().full_url}))
