"""The findings of a job, as one of its runs sees and changes them."""

from __future__ import annotations

import logging
from dataclasses import replace

from etlmanage.errors import EtlManageError
from etlmanage.ledger import commands, findings
from etlmanage.ledger.findings import Finding, Kind
from etlmanage.ledger.runs.run_ledger import RunLedger

log = logging.getLogger("etlmanage")


class Findings:
    """They are read once, and only if the job has any. `about` is one without what was seen."""

    def __init__(self, ledger: RunLedger) -> None:
        self._me = ledger
        self._known: dict[str, Finding] | None = None if ledger.has_findings else {}
        self.last_stop: EtlManageError | None = None

    def get(self, about: Finding) -> Finding | None:
        return self._all().get(about.key)

    def of_kind(self, kind: Kind, source_id: int | None = None) -> list[Finding]:
        """Those about that source, or else about none."""
        return [f for f in self._all().values() if (f.kind, f.source_id) == (kind, source_id)]

    def report(self, seen: Finding) -> None:
        if self._note(seen):
            log.warning("%s: %s %s", self._me.job.label, seen.message, self._move(seen))

    def stop(
        self, seen: Finding, error: type[EtlManageError], outcome: str = "Nothing was loaded"
    ) -> None:
        """Returns only if just this was accepted."""
        if self._note(replace(seen, stops=True)):
            self.last_stop = error(f"{seen.message} {outcome} ({seen.kind}). {self._move(seen)}")
            raise self.last_stop

    def close(self, about: Finding) -> None:
        """Its cause is undone, or its baseline is kept elsewhere by now."""
        if self.get(about) and self._known:
            self._me.write(findings.close, findings.c.key_hash == about.key)
            del self._known[about.key]

    def _move(self, seen: Finding) -> str:
        if self._me.job.work_item is not None:
            return seen.move
        return commands.unambiguous(seen.move, self._me.read(commands.names_with_work_items))

    def _all(self) -> dict[str, Finding]:
        if self._known is None:
            mine = self._me.read(findings.where, findings.c.family_id == self._me.job.family_id)
            self._known = {known.key: known for known in mine}
        return self._known

    def _note(self, seen: Finding) -> bool:
        known = self.get(seen)
        if known and known.accepted_at and known.seen == seen.seen:
            return False
        self._all()[seen.key] = seen
        return self._me.write_if_alive(findings.note, seen, self._me.id)
