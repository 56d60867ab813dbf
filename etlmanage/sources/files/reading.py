"""One attempt's access to a file, which must not change while it is read."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from etlmanage.errors import ReplayRefused, SourceError, UsageError
from etlmanage.model.records import Action, Cause, IncrementRecord
from etlmanage.sources.base import Reading
from etlmanage.sources.files.facts import FileInfo, Stamp, decode_path
from etlmanage.sources.files.stores.base import FileStore, FollowedFile, hash_if_there
from etlmanage.targets.base_write import RowCounts


class FileReading(Reading):
    def __init__(self, record: IncrementRecord, store: FileStore, job_arguments: str) -> None:
        self._record = record
        self._store = store
        self._job_arguments = job_arguments
        """How a command names the job."""
        self._location = decode_path(record.piece.file_path)
        self._stamp = Stamp.parse(record.piece.file_stamp)
        self._followed: FollowedFile | None = FollowedFile()
        """Shows the file after the script has archived it. None once the attempt is over."""
        self._was_opened = False
        if record.action is not Action.RETRACT:
            with suppress(FileNotFoundError), store.reading_errors(self._location):
                self._followed = store.follow(self._location)

    @property
    def path(self) -> Path | str:
        return self._store.for_script(self._location)

    def open(self, mode: str = "rb", **options: Any) -> IO[Any]:
        if set(mode) - set("rbt"):
            raise UsageError(f"A source file is opened for reading, not with mode {mode!r}.")
        if "b" not in mode:
            options.setdefault("encoding", "utf-8-sig")
        opened = self._store.open(self._location, mode, **options)
        try:
            self._was_opened = False  # so that it is the file under this name that is verified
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
                + advice_for_empty_file(record, self._job_arguments)
            )

    def require_replayable(self, others: list[IncrementRecord]) -> None:
        record = self._record
        for other in others:
            if other.source_id != record.source_id:
                continue
            present_hash = hash_if_there(self._store, decode_path(other.piece.file_path))
            if present_hash != other.piece.content_hash:
                raise ReplayRefused(
                    f"The {record.action} of {record.label} was rolled back: it would delete rows "
                    f"whose keys {other.label} may have too, and that file is gone or has changed. "
                    f"Put it back, retract it first, or keep the rows: etlmanage {record.action} "
                    f"{self._job_arguments} --increment {record.id} --keep-rows"
                )

    def verify(self, *, final: bool) -> None:
        followed = self._followed
        if followed is None:
            return
        file = self._store.file_at(self._location)
        # If the script has opened this very file, another may take its name once it is archived.
        may_have_moved = file is None or (
            self._was_opened and not file.stamp.has_inode_of(self._stamp)
        )
        if may_have_moved:
            with self._store.reading_errors(self._location):
                moved = followed.stat() if file is None or followed.has_name() else None
                if moved:
                    self._compare(moved, followed.content_hash, final=final, is_moved=True)
                    return
        if file is None:
            raise self._gone()
        content_hash = partial(hash_if_there, self._store, self._location)
        self._compare(file, content_hash, final=final, is_moved=False)

    def _compare(
        self, file: FileInfo, content_hash: Callable[[], str | None], *, final: bool, is_moved: bool
    ) -> None:
        """Raise SourceError unless the file still has the content that was claimed."""
        piece = self._record.piece
        if file.stamp.has_version_of(self._stamp):
            return
        looks_alike = file.size == piece.file_size and file.stamp.time == self._stamp.time
        if not final and file.stamp.version is None and looks_alike:
            return  # else a file without an ETag would be fetched again for each checkpoint
        present_hash = content_hash()
        if present_hash is None:
            raise self._gone()
        if present_hash != piece.content_hash:
            raise self._changed(is_moved=is_moved)
        self._stamp = file.stamp

    def _changed(self, *, is_moved: bool) -> SourceError:
        if is_moved:
            problem = "changed while it was read, and was moved. Put it back for a later run."
        else:
            problem = "changed while it was read. It is left for a later run."
        return SourceError(
            f"{self.path} {problem} "
            "Have its writer rename it into place when it is complete, or raise settle=."
        )

    def _gone(self) -> SourceError:
        return SourceError(
            f"{self.path} was moved or removed while it was read, and cannot be followed there, so "
            "nothing shows whether a writer had added to it. Put it back for a later run, and "
            "have the script archive a file after its block, not inside it."
        )

    def close(self) -> None:
        followed = self._followed
        self._followed = None
        if followed:
            followed.close()


def advice_for_empty_file(record: IncrementRecord, job_arguments: str) -> str:
    return (
        "Deliver the file again. If it is right that nothing is left, run: etlmanage replay "
        f"{job_arguments} --increment {record.id} --allow-shrink"
    )
