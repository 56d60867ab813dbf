"""One attempt's hold on a file, which must not change while it is read."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from etlmanage.errors import ReplayRefused, SourceError, UsageError
from etlmanage.model.records import Action, Cause, IncrementRecord
from etlmanage.sources.base import Reading
from etlmanage.sources.files.facts import Listed, Stamp, restored
from etlmanage.sources.files.stores.base import FileSystem, OpenFile, hash_if_there
from etlmanage.targets.base import RowCounts


class FileReading(Reading):
    """`job` is how a command names the job."""

    def __init__(self, record: IncrementRecord, system: FileSystem, job: str) -> None:
        self._record, self._system, self._job = record, system, job
        self._location = restored(record.piece.file_path)
        self._stamp = Stamp.parse(record.piece.file_stamp)
        self._followed: OpenFile | None = OpenFile()
        """Shows the file after the script has archived it. None once the attempt is over."""
        self._was_opened = False
        if record.action is not Action.RETRACT:
            with suppress(FileNotFoundError), system.reading(self._location):
                self._followed = system.follow(self._location)

    @property
    def path(self) -> Path | str:
        return self._system.for_script(self._location)

    def open(self, mode: str = "rb", **options: Any) -> IO[Any]:
        if set(mode) - set("rbt"):
            raise UsageError(f"A source file is opened for reading, not with mode {mode!r}.")
        if "b" not in mode:
            options.setdefault("encoding", "utf-8-sig")
        opened = self._system.open(self._location, mode, **options)
        try:
            self._was_opened = False
            self.verify(final=False)
        except BaseException:
            opened.close()
            raise
        self._was_opened = True
        return opened

    def verify_replay(self, before: RowCounts, after: RowCounts) -> None:
        record = self._record
        if record.cause is Cause.REPLACED and any(before.values()) and not any(after.values()):
            raise ReplayRefused(
                f"The replay of {record.label} was rolled back: its file was replaced by one that "
                f"gives no rows, where it had {sum(before.values()):,}. "
                + way_to_empty(record, self._job)
            )

    def require_replayable(self, others: list[IncrementRecord]) -> None:
        record = self._record
        for one in (one for one in others if one.source_id == record.source_id):
            if hash_if_there(self._system, restored(one.piece.file_path)) != one.piece.content_hash:
                raise ReplayRefused(
                    f"The {record.action} of {record.label} was rolled back: it would delete rows "
                    f"whose keys {one.label} may have too, and that file is gone or has changed. "
                    f"Put it back, retract it first, or keep the rows: etlmanage {record.action} "
                    f"{self._job} --increment {record.id} --keep-rows"
                )

    def verify(self, *, final: bool) -> None:
        if self._followed is None:
            return
        found = self._system.look(self._location)
        # If the script has opened this very file, another may take its name once it is archived.
        if found is None or (self._was_opened and not found.stamp.has_inode_of(self._stamp)):
            with self._system.reading(self._location):
                moved = (found is None or self._followed.is_kept()) and self._followed.look()
                if moved:
                    self._compare(moved, self._followed.content_hash, final, is_moved=True)
                    return
        if found is None:
            raise self._gone()
        self._compare(found, partial(hash_if_there, self._system, self._location), final)

    def _compare(
        self,
        found: Listed,
        content_hash: Callable[[], str | None],
        final: bool,
        *,
        is_moved: bool = False,
    ) -> None:
        piece, stamp = self._record.piece, found.stamp
        if stamp.has_version_of(self._stamp):
            return
        looks_alike = (found.size, stamp.time) == (piece.file_size, self._stamp.time)
        if not final and stamp.version is None and looks_alike:
            return  # else a file without an ETag would be fetched again for each checkpoint
        if (content := content_hash()) is None:
            raise self._gone()
        if content != piece.content_hash:
            move = "Put it back for a later run" if is_moved else "It is left for a later run"
            raise SourceError(
                f"{self.path} changed while it was read{', and was moved' * is_moved}. {move}. "
                "Have its writer rename it into place when it is complete, or raise settle=."
            )
        self._stamp = stamp

    def _gone(self) -> SourceError:
        return SourceError(
            f"{self.path} was moved or removed while it was read, and cannot be followed there, so "
            "nothing shows whether a writer had added to it. Put it back for a later run, and "
            "have the script archive a file after its block, not inside it."
        )

    def close(self) -> None:
        followed, self._followed = self._followed, None
        if followed:
            followed.close()


def way_to_empty(record: IncrementRecord, job: str) -> str:
    return (
        "Deliver the file again. If it is right that nothing is left, run: etlmanage replay "
        f"{job} --increment {record.id} --allow-shrink"
    )
