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
from etlmanage.ledger.findings import Finding, Kind, accept_command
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
            self._check_last_id(source)
            self._check_last_row(source)

    def before_claim(self, source: Source, piece: Piece, record: IncrementRecord | None) -> None:
        # Once this window is loaded, only its own last row is watched.
        if is_offsets(source) and source.reuses_ids:
            self._check_last_row(source)

    # Ids that have gone back.

    def _check_last_id(self, source: OffsetWindows) -> None:
        """Stop if the source's ids have gone back below the mark."""
        if source.last_ids is None:
            return
        end = source.last_ids.back_to  # None unless it lies below the mark
        mark = source.last_ids.mark
        if not source.shows_its_end:
            # No finding is kept, since the script's `end=` may be right again next time.
            if end is not None:
                raise SourceError(
                    f"Source {source.name!r} ends at {end}, below the mark {mark}, and new rows "
                    "under old ids would be skipped. If end= is wrong, correct it. "
                    + self._advice_to_start_over(source, mark)
                )
            return
        known = self.findings.get(self.finding(source.record))
        if end is not None:
            if known and _covers(known, end, mark):
                self.findings.stop(known, SourceError)
            else:
                self.findings.stop(self._went_back(source, end, mark), SourceError)
        elif known:  # the ids had gone back, and have reached the mark again
            if known.accepted_at or self._has_skipped_nothing(source, known):
                self.findings.close(known)
            else:
                self.findings.stop(known, SourceError)

    def _has_skipped_nothing(self, source: OffsetWindows, known: Finding) -> bool:
        """Whether ids that had gone back have reached the mark without hiding a new row."""
        end, mark, was_standby = json.loads(known.seen)
        if source.database is None:
            return False
        first_id = source.first_id_from(end)
        if first_id is None or first_id >= mark:
            return True
        may_have_caught_up = was_standby and source.is_counted and source.is_standby()
        return may_have_caught_up and Recount(self.run, source).matches_from(end)

    def _went_back(self, source: OffsetWindows, end: int, mark: int) -> Finding:
        """The finding that the source's ids have gone back."""
        move = self._advice_to_start_over(source, mark)
        if source.database:
            accept = accept_command(self.ledger.job, source.name, kind=self.kind)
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

    def _advice_to_start_over(self, source: OffsetWindows, mark: int) -> str:
        job = self.ledger.job
        newest = self.ledger.read(increments.window_before, source.record.id, mark, _is_closed())
        loaded_ids = [newest.id] if newest else []

        def reset_command(options: str) -> str:
            reset = f"etlmanage reset {job.arguments_with_source(source.name)} {options}"
            return self.ledger.read(advice.with_consumers, reset, loaded_ids, is_reset=True)

        if self.ledger.read(consumers.has_followers, loaded_ids):
            keep_rows = reset_command("--keep-rows --allow-shrink")
            keep_rows += ". Consumers then drop what they have made of the old rows"
        else:
            keep_rows = reset_command("--keep-rows")
        move = f"If every row in it is new, load them beside the old ones: {keep_rows}."
        move += _about_keys(job)
        if job.clearing in (Clearing.TABLES, Clearing.CLEANUP):
            move += " To load it anew, and drop for good the rows that it has lost: "
            move += reset_command("--allow-shrink")
        return move

    # Ids that SQLite may have used again.

    def _check_last_row(self, source: OffsetWindows) -> None:
        """Stop if the last loaded row has changed, since SQLite may have used its id again."""
        about_source = self.findings.of_kind(self.kind, source.record.id)
        known = next((finding for finding in about_source if finding.increment_id), None)
        if known and known.accepted_at:
            self._take_as_baseline(source, known)
            self.findings.close(known)
            known = None
        finding = self._find_changed_row(source, known) if source.reuses_ids else None
        if known and (finding is None or finding.key != known.key):
            self.findings.close(known)
        if finding:
            self.findings.stop(finding, SourceError)

    def _find_changed_row(self, source: OffsetWindows, known: Finding | None) -> Finding | None:
        """Compare the newest window's last row with the source, and give a finding if it differs.

        An id is used again only after all higher ones were deleted, so that one row is enough.
        """
        window = self._newest_window(source, _was_loaded())
        if window and not window.is_closed and window.cause is None:
            # A person has asked for its replay. That takes care of it, but not of those before.
            is_unchanged = _changed_columns(source, window) == []
            if is_unchanged:
                return None
            window = self._newest_window(source, _was_loaded(), _is_closed() | _is_queued_by_run())
            if known and window and _start_of(known) >= window.end:
                known = None  # the replay covers all that it was about
        if window is None:
            return None
        columns = _changed_columns(source, window)
        if columns or _has_other_fingerprint(source, window):
            start = self._start_of_changes(source, window)
            return self._id_used_again(source, window, start, changed_columns=columns or [])
        if known and columns is None:  # nothing shows that it is over
            return self._id_used_again(source, window, _start_of(known), changed_columns=[])
        if window.progress.evidence.last_row is None and window.is_closed:
            self._remember(window.id, source.last_row(window.end))
        return None

    def _newest_window(
        self, source: OffsetWindows, *conditions: ColumnElement[bool]
    ) -> IncrementRecord | None:
        return self.ledger.read(increments.window_before, source.record.id, None, *conditions)

    def _start_of_changes(self, source: OffsetWindows, window: IncrementRecord) -> int:
        """Where the windows begin that may hold new rows, up to this one."""
        start: int = window.start
        while True:
            previous = self.ledger.read(increments.window_before, source.record.id, start)
            if previous is None or not _may_hold_new_rows(source, previous):
                return start
            start = previous.start

    def _id_used_again(
        self,
        source: OffsetWindows,
        window: IncrementRecord,
        start: int,
        *,
        changed_columns: list[str],
    ) -> Finding:
        """The finding that the window's last row has changed, in these columns if they are known.

        Its `seen` has what an `accept` makes the baseline: the row as it is now, and the columns
        that are no longer compared.
        """
        stored = window.progress.evidence.last_row
        what_changed = f"The last row of {window.label} of source {source.name!r} has changed"
        row_now = None
        still_compared = []
        if not stored:
            row_now = source.last_row(window.end)
        elif changed_columns:
            loaded_row = LastRow.parse(stored)
            row_now = source.last_row(loaded_row.id + 1) or loaded_row
            what_changed += f" in {', '.join(changed_columns)}"
            compared = _compared_columns(source, loaded_row, row_now)
            still_compared = [name for name in compared if name not in changed_columns]
        # Some column must stay compared, or no new row would ever be noticed again.
        uncompared = changed_columns if still_compared else []
        return self.finding(
            source.record,
            increment_id=window.id,
            seen=json.dumps({"start": start, "row": row_now, "uncompared": uncompared}),
            message=f"{what_changed}. Either it was updated, or it was deleted and SQLite gave its "
            "id to a new row, which is not loaded.",
            move=self._advice_on_used_id(source, window, start, still_compared),
        )

    def _advice_on_used_id(
        self, source: OffsetWindows, window: IncrementRecord, start: int, still_compared: list[str]
    ) -> str:
        job = self.ledger.job
        if still_compared:
            effect = f"From then on, a new row is noticed only by {', '.join(still_compared)}."
        else:
            effect = "That covers this one change."
        arguments = job.arguments_with_source(source.name)
        replay = f"etlmanage replay {arguments} --from {start} --to {window.end}"
        keep_rows = self.ledger.read(advice.with_consumers, f"{replay} --keep-rows", [window.id])
        shrink = self.ledger.read(advice.with_consumers, f"{replay} --allow-shrink", [window.id])
        accept = accept_command(job, source.name, kind=self.kind)
        move = (
            f"If it was only updated: {accept}. {effect} If every row with "
            f"an id from {start} to {window.end - 1} is new, load them beside the old ones: "
            f"{keep_rows}.{_about_keys(job)} "
        )
        if job.clearing is not Clearing.NONE:
            move += (
                "To load those ids anew, and drop for good the rows that the source has deleted: "
                f"{shrink}. "
            )
        return f"{move}With AUTOINCREMENT on the table's key, no id is used twice."

    def _take_as_baseline(self, source: OffsetWindows, accepted: Finding) -> None:
        """Store the row and the uncompared columns of an accepted finding."""
        baseline = json.loads(accepted.seen)
        uncompared = sorted({*_uncompared_columns(source), *baseline["uncompared"]})
        source.change_if_different(self.run, uncompared=json.dumps(uncompared))
        if baseline["row"] and accepted.increment_id:
            self._remember(accepted.increment_id, LastRow(*baseline["row"]))

    def _remember(self, increment_id: int, row: LastRow | None) -> None:
        if row:
            self.ledger.write_if_alive(increments.set_last_row, increment_id, str(row))


def _about_keys(job: JobRecord) -> str:
    return " A new row overwrites an old one that has its key." if job.keyed_tables else ""


def _covers(known: Finding, end: int, mark: int) -> bool:
    """Whether the source has gone no further back than the finding says."""
    known_end, known_mark, _ = json.loads(known.seen)
    return bool(known_mark == mark and end >= known_end)


def _changed_columns(source: OffsetWindows, window: IncrementRecord) -> list[str] | None:
    """The compared columns in which its last row has changed. None if there is no such row."""
    stored = window.progress.evidence.last_row
    if stored is None:
        return None
    loaded_row = LastRow.parse(stored)
    row_now = source.last_row(loaded_row.id + 1)
    if row_now is None or row_now.id != loaded_row.id:
        return None
    compared = _compared_columns(source, loaded_row, row_now)
    return [name for name in compared if loaded_row.digests[name] != row_now.digests[name]]


def _may_hold_new_rows(source: OffsetWindows, window: IncrementRecord) -> bool:
    """Whether its last row has changed, or a row has come after that."""
    stored = window.progress.evidence.last_row
    row_now = source.last_row(window.end)
    has_filled_gap = stored and row_now and row_now.id > LastRow.parse(stored).id
    has_changed = _changed_columns(source, window) or _has_other_fingerprint(source, window)
    return bool(has_filled_gap or has_changed)


def _has_other_fingerprint(source: OffsetWindows, window: IncrementRecord) -> bool:
    """Whether the last row of a window that 0.2.0 loaded has changed.

    Such a window has only a fingerprint, until its last row is put on record.
    """
    fingerprint = window.piece.content_hash
    if fingerprint is None or window.progress.evidence.last_row:
        return False
    return differs_from_fingerprint(fingerprint, window.end, source.raw_last_row(window.end))


def _start_of(known: Finding) -> int:
    """Where the windows begin that a finding about a changed row is about."""
    return int(json.loads(known.seen)["start"])


def _uncompared_columns(source: OffsetWindows) -> list[str]:
    return list(json.loads(source.record.uncompared or "[]"))


def _compared_columns(source: OffsetWindows, loaded_row: LastRow, row_now: LastRow) -> list[str]:
    """The columns to compare. Those that were added, dropped or renamed in between are not."""
    uncompared = _uncompared_columns(source)
    return [
        name for name in loaded_row.digests if name in row_now.digests and name not in uncompared
    ]


def _is_closed() -> ColumnElement[bool]:
    return increments.c.status.in_(Move.CONFIRM.from_statuses)


def _was_loaded() -> ColumnElement[bool]:
    return _is_closed() | (increments.c.action != Action.LOAD.value)


def _is_queued_by_run() -> ColumnElement[bool]:
    return increments.c.cause.is_not(None)
