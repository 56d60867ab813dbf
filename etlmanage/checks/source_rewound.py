"""`source_rewound`: ids that count as loaded may go to new rows, which would never be loaded.

That shows in two ways. The source's ids have gone back below the mark. Or the last loaded row has
changed, in a table of SQLite that gives the ids of deleted rows out again.
"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from sqlalchemy import ColumnElement

from etlmanage.checks.common import advice
from etlmanage.checks.common.base import Check, is_offsets
from etlmanage.errors import SourceError
from etlmanage.ledger import increments
from etlmanage.ledger.findings import Finding, Kind, accepting
from etlmanage.ledger.redo import consumers
from etlmanage.model.records import Action, Clearing, IncrementRecord, JobRecord, Move, Piece
from etlmanage.sources.base import Source
from etlmanage.sources.windows.last_row import LastRow, differs_from_fingerprint
from etlmanage.sources.windows.recount import Recount

if TYPE_CHECKING:
    from etlmanage.sources.windows.by_offset import OffsetWindows


class SourceRewound(Check):
    kind = Kind.SOURCE_REWOUND

    def before_loading(self, source: Source) -> None:
        if is_offsets(source):
            self._look_at_end(source)
            self._look_at_last_row(source)

    def before_claim(self, source: Source, piece: Piece, record: IncrementRecord | None) -> None:
        # Once this window is loaded, only its own last row is watched.
        if is_offsets(source) and source.reuses_ids:
            self._look_at_last_row(source)

    # Ids that have gone back.

    def _look_at_end(self, source: OffsetWindows) -> None:
        if source.last_ids is None:
            return
        end, mark = source.last_ids.back_to, source.last_ids.mark
        if not source.shows_its_end:  # the script's word may be right again next time
            if end is not None:
                raise SourceError(
                    f"Source {source.name!r} ends at {end}, below the mark {mark}, and new rows "
                    "under old ids would be skipped. If end= is wrong, correct it. "
                    + self._starting_over(source, mark)
                )
            return
        known = self.findings.get(self.finding(source.record))
        if known and end is None:
            if known.accepted_at or self._has_skipped_nothing(source, known):
                self.findings.close(known)
            else:
                self.findings.stop(known, SourceError)
        elif end is not None:
            is_as_before = known and _covers(known, end, mark)
            seen = known if known and is_as_before else self._went_back(source, end, mark)
            self.findings.stop(seen, SourceError)

    def _has_skipped_nothing(self, source: OffsetWindows, known: Finding) -> bool:
        """Whether ids that had gone back have reached the mark without hiding a new row."""
        end, mark, was_standby = json.loads(known.seen)
        if source.database is None:
            return False
        first = source.first_id_from(end)
        if first is None or first >= mark:
            return True
        may_have_caught_up = was_standby and source.is_counted and source.is_standby()
        return may_have_caught_up and Recount(self.run, source).matches_from(end)

    def _went_back(self, source: OffsetWindows, end: int, mark: int) -> Finding:
        move = self._starting_over(source, mark)
        if source.database:
            accept = accepting(self.ledger.job, source.name, kind=self.kind)
            move = (
                f"If its next id is {mark} or more, as after a deletion of its newest rows, or "
                f"once you have made it so: {accept}. That keeps the target as it is, and goes on "
                f"from {mark}. {move}"
            )
        return self.finding(
            source.record,
            seen=json.dumps([end, mark, source.is_standby()]),
            message=f"Source {source.name!r} went back to {end}, below the mark {mark}. If it was "
            "restored or emptied, new rows under old ids would be skipped.",
            move=move,
        )

    def _starting_over(self, source: OffsetWindows, mark: int) -> str:
        job = self.ledger.job
        newest = self.ledger.read(increments.window_before, source.record.id, mark, _is_closed())
        loaded = [newest.id] if newest else []

        def resetting(options: str) -> str:
            reset = f"etlmanage reset {job.with_source(source.name)} {options}"
            return self.ledger.read(advice.with_consumers, reset, loaded, is_reset=True)

        if self.ledger.read(consumers.has_followers, loaded):
            keeping = resetting("--keep-rows --allow-shrink")
            keeping += ". Consumers then drop what they have made of the old rows"
        else:
            keeping = resetting("--keep-rows")
        move = f"If every row in it is new, load them beside the old ones: {keeping}."
        move += _about_keys(job)
        if job.clearing in (Clearing.TABLES, Clearing.CLEANUP):
            move += " To load it anew, and drop for good the rows that it has lost: "
            move += resetting("--allow-shrink")
        return move

    # Ids that SQLite may have used again.

    def _look_at_last_row(self, source: OffsetWindows) -> None:
        about_source = self.findings.of_kind(self.kind, source.record.id)
        known = next((found for found in about_source if found.increment_id), None)
        if known and known.accepted_at:
            self._take_as_baseline(source, known)
            self.findings.close(known)
            known = None
        seen = self._changed_row(source, known) if source.reuses_ids else None
        if known and (seen is None or seen.key != known.key):
            self.findings.close(known)
        if seen:
            self.findings.stop(seen, SourceError)

    def _changed_row(self, source: OffsetWindows, known: Finding | None) -> Finding | None:
        """An id is used again only after all higher ones were deleted, so one row tells."""
        window = self._newest(source, _was_loaded())
        if window and not window.is_closed and window.cause is None:
            # A person has asked for its replay. That takes care of it, but not of those before.
            if self._differences(source, window) == []:
                return None
            window = self._newest(source, _was_loaded(), _is_closed() | _is_queued_by_run())
            known = known if known and window and _start_of(known) < window.end else None
        if window is None:
            return None
        columns = self._differences(source, window)
        if columns or _has_other_fingerprint(source, window):
            start = self._changed_from(source, window)
            return self._id_used_again(source, window, start, columns or [])
        if known and columns is None:  # nothing shows that it is over
            return self._id_used_again(source, window, _start_of(known), [])
        if window.progress.evidence.last_row is None and window.is_closed:
            self._remember(window.id, source.last_row(window.end))
        return None

    def _newest(
        self, source: OffsetWindows, *conditions: ColumnElement[bool]
    ) -> IncrementRecord | None:
        return self.ledger.read(increments.window_before, source.record.id, None, *conditions)

    def _differences(self, source: OffsetWindows, window: IncrementRecord) -> list[str] | None:
        """The compared columns in which its last row has changed. None if there is no such row."""
        stored = window.progress.evidence.last_row
        if stored is None:
            return None
        then = LastRow.parse(stored)
        now = source.last_row(then.id + 1)
        if now is None or now.id != then.id:
            return None
        compared = _compared(source, then, now)
        return [name for name in compared if then.digests[name] != now.digests[name]]

    def _changed_from(self, source: OffsetWindows, window: IncrementRecord) -> int:
        """Where the windows begin that may hold new rows, up to this one."""
        while before := self.ledger.read(increments.window_before, source.record.id, window.start):
            stored, now = before.progress.evidence.last_row, source.last_row(before.end)
            has_filled_gap = stored and now and now.id > LastRow.parse(stored).id
            differs = self._differences(source, before) or _has_other_fingerprint(source, before)
            if not has_filled_gap and not differs:
                break
            window = before
        start: int = window.start
        return start

    def _id_used_again(
        self, source: OffsetWindows, window: IncrementRecord, start: int, columns: list[str]
    ) -> Finding:
        job, stored = self.ledger.job, window.progress.evidence.last_row
        facts = f"The last row of {window.label} of source {source.name!r} has changed"
        row, still_compared = None if stored else source.last_row(window.end), []
        if columns and stored:
            then = LastRow.parse(stored)
            row = source.last_row(then.id + 1) or then
            facts += f" in {', '.join(columns)}"
            still_compared = [name for name in _compared(source, then, row) if name not in columns]
        if still_compared:
            price = f"From then on, a new row is noticed only by {', '.join(still_compared)}."
        else:  # or no new row would ever be noticed again
            price, columns = "That covers this one change.", []
        replay = f"etlmanage replay {job.with_source(source.name)} --from {start} --to {window.end}"
        keeping, anew = (
            self.ledger.read(advice.with_consumers, f"{replay} {option}", [window.id])
            for option in ("--keep-rows", "--allow-shrink")
        )
        accept = accepting(job, source.name, kind=self.kind)
        move = (
            f"If it was only updated: {accept}. {price} If every row with "
            f"an id from {start} to {window.end - 1} is new, load them beside the old ones: "
            f"{keeping}.{_about_keys(job)} "
        )
        if job.clearing is not Clearing.NONE:
            move += (
                "To load those ids anew, and drop for good the rows that the source has deleted: "
                f"{anew}. "
            )
        return self.finding(
            source.record,
            increment_id=window.id,
            seen=json.dumps({"start": start, "row": row, "uncompared": columns}),
            message=f"{facts}. Either it was updated, or it was deleted and SQLite gave its id to "
            "a new row, which is not loaded.",
            move=f"{move}With AUTOINCREMENT on the table's key, no id is used twice.",
        )

    def _take_as_baseline(self, source: OffsetWindows, accepted: Finding) -> None:
        seen = json.loads(accepted.seen)
        names = sorted({*_uncompared(source), *seen["uncompared"]})
        source.keep(self.run, uncompared=json.dumps(names))
        if seen["row"] and accepted.increment_id:
            self._remember(accepted.increment_id, LastRow(*seen["row"]))

    def _remember(self, increment_id: int, row: LastRow | None) -> None:
        if row:
            self.ledger.write_if_alive(increments.set_last_row, increment_id, str(row))


def _about_keys(job: JobRecord) -> str:
    return " A new row overwrites an old one that has its key." if job.keyed_tables else ""


def _covers(known: Finding, end: int, mark: int) -> bool:
    """Whether the source has gone no further back than the finding says."""
    known_end, known_mark, _ = json.loads(known.seen)
    return bool(known_mark == mark and end >= known_end)


def _has_other_fingerprint(source: OffsetWindows, window: IncrementRecord) -> bool:
    """For a window that 0.2.0 loaded, until its last row is on record."""
    fingerprint = window.piece.content_hash
    if fingerprint is None or window.progress.evidence.last_row:
        return False
    return differs_from_fingerprint(fingerprint, window.end, source.raw_last_row(window.end))


def _start_of(known: Finding) -> int:
    return int(json.loads(known.seen)["start"])


def _uncompared(source: OffsetWindows) -> list[str]:
    return list(json.loads(source.record.uncompared or "[]"))


def _compared(source: OffsetWindows, then: LastRow, now: LastRow) -> list[str]:
    """Without columns that were added, dropped or renamed in between."""
    uncompared = _uncompared(source)
    return [name for name in then.digests if name in now.digests and name not in uncompared]


def _is_closed() -> ColumnElement[bool]:
    return increments.c.status.in_(Move.CONFIRM.starts)


def _was_loaded() -> ColumnElement[bool]:
    return _is_closed() | (increments.c.action != Action.LOAD.value)


def _is_queued_by_run() -> ColumnElement[bool]:
    return increments.c.cause.is_not(None)
