"""The findings of a job, as one of its runs sees and changes them."""

from __future__ import annotations

import logging
from dataclasses import replace

from etlmanage.errors import EtlManageError
from etlmanage.ledger import advised_commands, findings
from etlmanage.ledger.findings import Finding, Kind
from etlmanage.ledger.runs.run_ledger import RunLedger

log = logging.getLogger("etlmanage")


class Findings:
    """A run's copy of its job's findings. They are read once, and only if the job has any.

    A parameter `about` is a finding that only says what it is about, and not what was seen.
    """

    def __init__(self, ledger: RunLedger) -> None:
        self._ledger = ledger
        self._by_key: dict[str, Finding] | None = None if ledger.has_findings else {}
        """None until they are read."""
        self.last_stop: EtlManageError | None = None
        """The error that `stop` has raised last."""

    def get(self, about: Finding) -> Finding | None:
        """The finding on record that is about the same thing, open or accepted."""
        return self._all().get(about.key)

    def of_kind(self, kind: Kind, source_id: int | None = None) -> list[Finding]:
        """The findings of that kind about that source, or else those about no source."""
        return [
            finding
            for finding in self._all().values()
            if finding.kind == kind and finding.source_id == source_id
        ]

    def report(self, finding: Finding) -> None:
        """Record the finding and warn of it, unless just this was accepted."""
        if self._record(finding):
            log.warning("%s: %s %s", self._ledger.job.label, finding.message, self._advice(finding))

    def stop(
        self, finding: Finding, error: type[EtlManageError], outcome: str = "Nothing was loaded"
    ) -> None:
        """Record the finding and raise the error, unless just this was accepted."""
        if self._record(replace(finding, stops=True)):
            advice = self._advice(finding)
            self.last_stop = error(f"{finding.message} {outcome} ({finding.kind}). {advice}")
            raise self.last_stop

    def close(self, about: Finding) -> None:
        """End the finding, if there is one: its cause is undone, or its baseline kept elsewhere."""
        by_key = self._all()
        if about.key in by_key:
            self._ledger.write(findings.close, findings.c.key_hash == about.key)
            del by_key[about.key]

    def _advice(self, finding: Finding) -> str:
        """Its next move, with `--work-item ''` in each command that would else be refused."""
        if self._ledger.job.work_item is not None:
            return finding.move
        names_with_work_items = self._ledger.read(advised_commands.names_with_work_items)
        return advised_commands.unambiguous(finding.move, names_with_work_items)

    def _all(self) -> dict[str, Finding]:
        if self._by_key is None:
            is_of_job = findings.c.family_id == self._ledger.job.family_id
            stored = self._ledger.read(findings.where, is_of_job)
            self._by_key = {finding.key: finding for finding in stored}
        return self._by_key

    def _record(self, finding: Finding) -> bool:
        """Write the finding to the ledger. False, with nothing written, if it was accepted."""
        known = self.get(finding)
        if known and known.accepted_at and known.seen == finding.seen:
            return False
        self._all()[finding.key] = finding
        return self._ledger.write_if_alive(findings.note, finding, self._ledger.id)
